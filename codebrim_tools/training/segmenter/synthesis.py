"""Synthetic cracks, and crack-like patterns that are not cracks, drawn on square float32 RGB images in 0..255."""

import cv2
import numpy as np

from codebrim_tools.structures.boxes import Array

_SUBPIXEL_BITS = 4
_MIN_MASK_RADIUS = 2.0  # pixels; a thinner target would vanish at the networks' output stride


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _sample_noise(rng: np.random.Generator, size: int, columns: float, rows: float | None = None) -> Array:
    """Smooth unit noise (size, size) with the given number of features along each axis."""
    grid = rng.standard_normal((int(rows or columns) + 2, int(columns) + 2), np.float32)
    return cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)


def _sample_path(rng: np.random.Generator, center: Array, length: float, roughness: float, step: float) -> Array:
    """Points (N, 2) through `center`, whose heading varies on every scale from `step` pixels upward."""
    count = max(int(length / step), 4)
    heading = np.full(count, rng.uniform(0, 2 * np.pi))
    for period, weight in ((1, 0.55), (3, 0.5), (9, 0.4), (30, 0.35), (90, 0.3)):
        knots = rng.standard_normal(count // period + 2)
        heading += (
            roughness * weight * rng.uniform(0.5, 1.3) * np.interp(np.arange(count) / period, range(len(knots)), knots)
        )
    points = np.cumsum(step * np.column_stack([np.cos(heading), np.sin(heading)]), 0)
    return points - points[rng.integers(count)] + center


def _rasterize_paths(paths: list[Array], size: int, thickness: int = 1) -> Array:
    """Antialiased coverage (size, size) in 0..1."""
    canvas = np.zeros((size, size), np.uint8)
    fixed_point = [np.rint(path * (1 << _SUBPIXEL_BITS)).astype(np.int32) for path in paths]
    cv2.polylines(canvas, fixed_point, False, 255, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    return canvas.astype(np.float32) / 255


def _blur(values: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(values, (0, 0), sigma)


def _apply_gain(pixels: Array, gain: Array) -> None:
    pixels *= cv2.merge([gain.astype(np.float32)] * 3)


def _blend_color(pixels: Array, alpha: Array, color: Array) -> None:
    pixels += cv2.merge([alpha.astype(np.float32)] * 3) * (color.astype(np.float32) - pixels)


def draw_crack(pixels: Array, rng: np.random.Generator) -> Array:
    """Draw a branching crack 0.3 to 20 pixels wide, in place. Returns its mask (H, W)."""
    size = len(pixels)
    width = sample_log_uniform(rng, 0.5, 2.0) if rng.random() < 0.65 else sample_log_uniform(rng, 2.0, 16.0)
    step, roughness = rng.uniform(1.5, 3.5) * max(width, 1) ** 0.6, rng.uniform(0.3, 0.85)
    length = size * (rng.uniform(0.25, 1) if rng.random() < 0.3 else 3)
    paths = [_sample_path(rng, rng.uniform(0.1, 0.9, 2) * size, length, roughness, step)]
    visible = paths[0][((paths[0] >= 0) & (paths[0] < size)).all(1)]
    for _ in range(rng.choice(4, p=(0.55, 0.25, 0.12, 0.08))):
        branch = _sample_path(rng, np.zeros(2), size * rng.uniform(0.1, 1), roughness, step)
        paths.append(branch - branch[0] + rng.choice(visible))
    coverage = _rasterize_paths(paths, size)
    distance = cv2.distanceTransform((coverage < 0.4).astype(np.uint8), cv2.DIST_L2, 3)
    variation = 0.3 * _sample_noise(rng, size, 5) + rng.uniform(0.1, 0.45) * _sample_noise(rng, size, size / (3 * step))
    radius = width / 2 * np.exp(variation)
    opacity = np.maximum(coverage * np.minimum(2 * radius, 1), np.clip(radius - distance, 0, 1))
    is_defocused = rng.random() < 0.08
    if is_defocused:
        pixels[:] = _blur(pixels, sigma := rng.uniform(1.2, 3))
    opacity = _blur(opacity, sigma if is_defocused else rng.uniform(0.3, 0.9))
    if rng.random() < 0.3:  # a crack that is closed or filled over short distances
        opacity *= np.clip(0.9 + 0.6 * _sample_noise(rng, size, size / rng.uniform(8, 25)), 0, 1)

    # The crack must stay visible against the texture that it is drawn on.
    sample = pixels[::3, :, 1]
    texture = float(np.abs(np.diff(sample)).mean() / (sample.mean() + 1))
    min_contrast = min(0.06 + 3 * texture / min(width, 1.5), 0.6) + 0.1 * (width > 2 or is_defocused)
    contrast = min_contrast * (0.9 / min_contrast) ** rng.random() ** 1.5
    if rng.random() < 0.25:  # moisture, dirt or efflorescence along the crack
        halo = np.exp(-distance / (width + rng.uniform(2, 14))) * np.clip(1 + 0.6 * _sample_noise(rng, size, 14), 0, 2)
        _apply_gain(pixels, 1 + rng.uniform(-0.22, 0.25) * halo)
    gain = 1 - contrast * opacity * np.clip(1 + 0.2 * _sample_noise(rng, size, size / 8), 0.2, 1.1)
    if rng.random() < 0.35:  # the edge that faces the light
        shift = np.rint(rng.choice((-1, 1), 2) * (1 + 0.3 * width)).astype(int)
        gain += rng.uniform(0.1, 0.4) * contrast * np.maximum(np.roll(opacity, shift, (0, 1)) - opacity, 0)
    _apply_gain(pixels, gain)
    return distance <= np.maximum(radius + 1, _MIN_MASK_RADIUS)


def _draw_joints(pixels: Array, rng: np.random.Generator) -> None:
    """Parallel joints or formwork lines: straight, with uneven darkness and a step in brightness."""
    size = len(pixels)
    angle = rng.uniform(0, np.pi) if rng.random() < 0.5 else rng.integers(2) * np.pi / 2 + rng.normal(0, 0.04)
    direction, thickness = np.array([np.cos(angle), np.sin(angle)]), int(sample_log_uniform(rng, 1, 9))
    offsets = np.linspace(-1.5, 1.5, 40)[:, None] * size * direction
    jitter = rng.uniform(0, 0.5)
    paths = [
        rng.uniform(0, size, 2) + offsets + rng.normal(0, jitter, offsets.shape) for _ in range(rng.integers(1, 5))
    ]
    unevenness = rng.uniform(0, 0.6) * _sample_noise(rng, size, sample_log_uniform(rng, 4, size / 4))
    opacity = _blur(_rasterize_paths(paths, size, thickness), rng.uniform(0.3, 1.2)) * np.clip(0.8 + unevenness, 0, 1)
    gain = 1 - sample_log_uniform(rng, 0.1, 0.9) * opacity * (1 if rng.random() < 0.85 else -0.5)
    if rng.random() < 0.5:
        gain += rng.uniform(0, 0.25) * np.roll(opacity, (thickness + 1) * rng.choice((-1, 1), 2), (0, 1))
    if rng.random() < 0.4:
        side = np.zeros((size, size), np.uint8)
        corners = np.vstack([paths[0], paths[0][[-1, 0]] + rng.uniform(10, size) * direction[::-1] * (1, -1)])
        gain *= 1 + rng.uniform(-0.35, 0.15) * cv2.fillPoly(side, [corners.astype(np.int32)], 1)
    _apply_gain(pixels, gain)


def _draw_cables(pixels: Array, rng: np.random.Generator) -> None:
    """Smooth curves of even width: cables, their shadows, and paint or chalk marks."""
    size, paths = len(pixels), []
    for _ in range(rng.integers(1, 3)):
        curvature = rng.normal(0, 0.012) + rng.normal(0, 0.012) * np.linspace(-1, 1, 150)
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(curvature)
        points = np.cumsum(size / 80 * np.column_stack([np.cos(heading), np.sin(heading)]), 0)
        paths.append(points - points[75] + rng.uniform(0, size, 2))
    opacity = _blur(_rasterize_paths(paths, size, int(sample_log_uniform(rng, 1, 12))), rng.uniform(0.4, 1.5))
    color = rng.uniform(0, 255, 3) if rng.random() < 0.4 else np.full(3, rng.uniform(0, 70))
    _blend_color(pixels, rng.uniform(0.4, 1) * opacity, color)


def _draw_stains(pixels: Array, rng: np.random.Generator) -> None:
    """Shadows, damp patches and runoff streaks, with ragged edges."""
    size, count = len(pixels), sample_log_uniform(rng, 1, 12)
    is_streak = rng.random() < 0.35
    field = _sample_noise(rng, size, 6 * count if is_streak else count, 1 if is_streak else None)
    field += rng.uniform(0, 0.3) * _sample_noise(rng, size, 20) + rng.uniform(0, 0.12) * _sample_noise(
        rng, size, size / 4
    )
    opacity = np.clip((field - rng.uniform(0, 1.2)) * sample_log_uniform(rng, 1, 30), 0, 1)
    tint = np.array([1, 1, 1] if rng.random() < 0.7 else [0.4, 1, 1.6], np.float32)  # gray or rust
    pixels *= 1 - cv2.merge([opacity] * 3) * (np.float32(rng.uniform(-0.15, 0.5)) * tint)


def _draw_pits(pixels: Array, rng: np.random.Generator) -> None:
    """Air voids, tie holes and exposed aggregate."""
    size = len(pixels)
    field = _sample_noise(rng, size, size / sample_log_uniform(rng, 3, 30)) + 0.2 * _sample_noise(rng, size, size / 3)
    _apply_gain(pixels, 1 - rng.uniform(0.2, 0.85) * np.clip(5 * (field - rng.uniform(1.5, 2.6)), 0, 1))


def draw_distractors(pixels: Array, rng: np.random.Generator) -> None:
    """Draw, in place, a random choice of patterns that a crack detector must not report."""
    for draw, probability in ((_draw_stains, 0.25), (_draw_pits, 0.15), (_draw_joints, 0.35), (_draw_cables, 0.12)):
        if rng.random() < probability:
            draw(pixels, rng)
