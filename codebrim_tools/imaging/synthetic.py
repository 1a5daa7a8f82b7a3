"""Synthetic concrete images with CODEBRIM's five defects, for the demo."""

import cv2
import numpy as np

from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Array, Size, compute_intersection

CRACK, SPALL, EFFLORESCENCE, BARS, STAIN = range(5)
_SINGLE_LABELS = ((CRACK,), (CRACK,), (SPALL,), (EFFLORESCENCE,), (STAIN,))
_LABEL_SETS = (*_SINGLE_LABELS, (SPALL, BARS), (SPALL, BARS, STAIN), (CRACK, EFFLORESCENCE))
_RUST = (150, 82, 38)


class _WallCanvas:
    def __init__(self, size: Size, rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        shade = (
            rng.uniform(115, 175) + 9 * self.sample_noise(90) + 5 * self.sample_noise(14) + 5 * self.sample_noise(1.5)
        )
        self.pixels = shade[..., None] * (1 + rng.normal(0, 0.015, 3)).astype(np.float32)
        distractors = self.create_mask()
        for _ in range(rng.integers(10, 50)):  # air holes and formwork joints, which are not defects
            cv2.circle(distractors, rng.integers(0, size).tolist(), int(rng.integers(1, 3)), 0.5, -1)
        if rng.random() < 0.5:
            y = int(rng.integers(size[1]))
            cv2.line(distractors, (0, y), (size[0], y + int(rng.integers(-9, 10))), 0.3, 2)
        self.blend_color(distractors, (60, 60, 60))

    def create_mask(self) -> Array:
        return np.zeros(self.size[::-1], np.float32)

    def sample_noise(self, grain: float) -> Array:
        coarse = self.rng.standard_normal((int(self.size[1] / grain) + 2, int(self.size[0] / grain) + 2), np.float32)
        return cv2.resize(coarse, self.size, interpolation=cv2.INTER_CUBIC)

    def blend_color(self, alpha: Array, color: tuple[int, int, int] | Array, blur: float = 0.7) -> None:
        alpha = cv2.GaussianBlur(np.clip(alpha, 0, 1), (0, 0), blur)[..., None]
        self.pixels += alpha * (np.asarray(color, np.float32) - self.pixels)

    def draw_region(self, box: Array) -> Array:
        angles = np.linspace(0, 2 * np.pi, 18, endpoint=False)
        outline = np.stack([np.cos(angles), np.sin(angles)], 1) * self.rng.uniform(0.75, 1, (18, 1))
        return cv2.fillPoly(self.create_mask(), [_fit_points_to_box(outline, box)], 1.0)

    def draw_defect(self, label_set: tuple[int, ...], box: Array) -> None:
        rng, shape = self.rng, self.draw_region(box)
        if SPALL in label_set:
            self.blend_color(shape, (55, 52, 50))
            rubble = 108 + 24 * self.sample_noise(3) + 12 * self.sample_noise(9)
            rubble_color = rubble[..., None] * np.array([1.04, 1, 0.92], np.float32)
            self.blend_color(shape * np.roll(shape, (3, 2), (0, 1)), rubble_color)
        if EFFLORESCENCE in label_set:
            self.blend_color(shape * (0.8 + 0.2 * self.sample_noise(4)), (240, 240, 234), 2)
        if STAIN in label_set:
            self.blend_color(shape * (0.6 + 0.15 * self.sample_noise(7)), _RUST, 2.5)
        if BARS in label_set:
            bars, is_vertical = self.create_mask(), rng.random() < 0.5
            for fraction in np.linspace(0, 1, rng.integers(4, 6))[1:-1]:
                ends = np.array([[fraction, 0], [fraction, 1]])[:, :: 1 if is_vertical else -1]
                cv2.polylines(bars, [(box[:2] + ends * (box[2:] - box[:2])).astype(np.int32)], False, 1.0, 4)
            self.blend_color(bars * shape, (58, 36, 28))
        if CRACK in label_set:
            path = np.stack([np.arange(24.0), rng.normal(rng.choice([-0.6, 0.6]), 1, 24).cumsum()], 1)
            path = path[:, ::-1] if box[3] - box[1] > box[2] - box[0] else path
            line = cv2.polylines(
                self.create_mask(), [_fit_points_to_box(path, box)], False, 0.95, int(rng.integers(2, 4))
            )
            self.blend_color(line, (35, 33, 32))


def _fit_points_to_box(points: Array, box: Array) -> Array:
    """`points`, stretched to touch all four sides of `box`."""
    fractions = (points - points.min(0)) / np.ptp(points, axis=0)
    return (box[:2] + fractions * (box[2:] - box[:2] - 1)).round().astype(np.int32)


def draw_synthetic_image(size: Size, rng: np.random.Generator) -> tuple[Array, Annotations]:
    """Pixels, and boxes whose labels are in CODEBRIM's order. About one image in twelve is defect-free."""
    wall = _WallCanvas(size, rng)
    xyxy, labels = np.zeros((0, 4)), []
    for _ in range(0 if rng.random() < 0.08 else rng.integers(2, 7)):
        box_size = (rng.uniform(0.16, 0.42, 2) * min(size)).round()
        corner = (rng.random(2) * (size - box_size)).round()
        box = np.concatenate([corner, corner + box_size])
        if not compute_intersection(box, xyxy).any():
            label_set = _LABEL_SETS[rng.integers(len(_LABEL_SETS))]
            wall.draw_defect(label_set, box)
            xyxy = np.vstack([xyxy, box])
            labels.append([label in label_set for label in range(5)])
    return np.clip(wall.pixels, 0, 255).astype(np.uint8), Annotations.from_boxes(xyxy, np.reshape(labels, (-1, 5)))
