"""Image corrections, each applied only if its quality issue is measured."""

from collections.abc import Collection

import cv2
import numpy as np

from codebrim_tools.imaging.image_io import get_image_size, shrink_image
from codebrim_tools.imaging.quality import FOCUS_SIZE, ImageQuality, list_quality_issues, measure_image_quality
from codebrim_tools.structures.boxes import Array

_HIGHLIGHTS, _EXPOSURE, _TINT = 205, 145, (0.015, -0.035)  # of a typical image of concrete
_LEVELS = np.arange(256)


def _apply_lookup_table(pixels: Array, table: Array) -> Array:
    return cv2.LUT(pixels, table.round().clip(0, 255).astype(np.uint8).reshape(256, 1, -1))


def _correct_illumination(pixels: Array, quality: ImageQuality) -> Array:
    """One gain for all colors, which keeps hues. Highlights are compressed, not clipped: white deposits survive."""
    gain = np.clip(min(_HIGHLIGHTS / max(quality.highlights, 1), _EXPOSURE / max(quality.exposure, 1)), 1, 8)
    gamma = np.clip(np.log(_EXPOSURE / 255) / np.log(max(quality.exposure, 1) * gain / 255), 0.7, 1)
    levels = np.interp(_LEVELS, [0, _HIGHLIGHTS / gain, 255], [0, _HIGHLIGHTS, 255])
    return _apply_lookup_table(pixels, 255 * (levels / 255) ** gamma)


def _correct_color(pixels: Array, quality: ImageQuality) -> Array:
    """The same gains everywhere, so that rust stays as much redder than the concrete as it was."""
    return _apply_lookup_table(pixels, _LEVELS[:, None] * np.exp([_TINT[0] - quality.red, 0, _TINT[1] - quality.blue]))


def _remove_noise(pixels: Array, quality: ImageQuality) -> Array:
    """Filter chroma strongly and luma weakly, since luma holds hairline cracks and the concrete's texture."""
    planes = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)
    result = cv2.GaussianBlur(planes, (0, 0), 2)
    result[..., 0] = cv2.bilateralFilter(np.ascontiguousarray(planes[..., 0]), 5, 1.6 * quality.noise, 1.5)
    return cv2.cvtColor(result, cv2.COLOR_YCrCb2RGB)


def _sharpen_image(pixels: Array, quality: ImageQuality) -> Array:
    """A Wiener filter for the measured blur, on luma only, at the size where the blur was measured."""
    width, damping = min(quality.blur, 3.5), max(0.001, (quality.noise / 12) ** 2)
    frequency = np.fft.fftfreq(2 * int(6 * width) + 1)
    response = np.exp(-2 * (np.pi * width) ** 2 * (frequency[:, None] ** 2 + frequency**2))
    kernel = np.fft.fftshift(np.fft.ifft2(response * (1 + damping) / (response**2 + damping)).real)
    gray = cv2.cvtColor(shrink_image(pixels, FOCUS_SIZE), cv2.COLOR_RGB2GRAY).astype(np.float32)
    residual = cv2.resize(cv2.filter2D(gray, -1, kernel) - gray, get_image_size(pixels), interpolation=cv2.INTER_CUBIC)
    return cv2.add(pixels, cv2.merge([residual.round().astype(np.int16)] * 3), dtype=cv2.CV_8U)


# In the order in which they are applied, each with the quality issue that triggers it.
CORRECTIONS = {
    "illumination": ("dark", _correct_illumination),
    "colour": ("tinted", _correct_color),
    "denoising": ("noisy", _remove_noise),
    "sharpening": ("blurred", _sharpen_image),
}


def apply_corrections(
    pixels: Array, quality: ImageQuality, allowed: Collection[str] = CORRECTIONS
) -> tuple[Array, list[str]]:
    """The image with those `allowed` corrections that it needs, and their names."""
    applied: list[str] = []
    for name, (issue, correct) in CORRECTIONS.items():
        would_amplify_noise = name == "sharpening" and "denoising" in applied
        if name in allowed and issue in list_quality_issues(quality) and not would_amplify_noise:
            pixels = correct(pixels, quality)
            quality = measure_image_quality(pixels)  # for example, brightening amplifies noise
            applied.append(name)
    return pixels, applied
