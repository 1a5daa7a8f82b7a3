"""Measures of an image's exposure, focus, noise and color."""

from functools import reduce

import cv2
import numpy as np
from msgspec import Struct

from codebrim_tools.imaging.image_io import get_image_size, resize_image, shrink_image
from codebrim_tools.structures.boxes import Array

FOCUS_SIZE = 1024  # blur is measured at this size: at full size every large image looks soft
_CENTER_SIZE = 384  # of the central crop in which noise and blur are measured
_BLOCK_SIZE = 16
_MIN_DETAIL_RATIO = 0.55  # finest detail, as a fraction of coarser detail, under which an image may be blurred
_MIN_CAST, _MAX_CAST = 0.24, 0.8  # log ratios; a stronger color is paint
_MIN_RED_DEFICIT = 0.45  # the fraction of a cast that must be a lack of red
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
QUALITY_MEASURES = ("exposure", "contrast", "blur", "noise", "cast")  # the fields that tables show


class ImageQuality(Struct, frozen=True):
    """Levels are in 0..255."""

    exposure: float  # the median level
    highlights: float  # the level that 2% of the image exceed
    contrast: float  # from the darkest 2% to the brightest 2%
    blur: float  # as a Gaussian's deviation, in pixels of the image at no more than 1024; 0 if it is sharp
    noise: float  # the standard deviation of the grain
    cast: float  # how far the grayest tenth of the image is from gray, as a log ratio of colors
    red: float  # log(red / green) of its brighter half
    blue: float  # log(blue / green)


def _crop_center(pixels: Array, crop_size: int = _CENTER_SIZE) -> Array:
    top, left = (max(0, (length - crop_size) // 2) for length in pixels.shape[:2])
    return pixels[top : top + crop_size, left : left + crop_size]


def _compute_block_means(values: Array) -> Array:
    height, width = (length // _BLOCK_SIZE for length in values.shape[:2])
    return cv2.resize(
        values[: height * _BLOCK_SIZE, : width * _BLOCK_SIZE], (width, height), interpolation=cv2.INTER_AREA
    )


def _find_unclipped_blocks(gray: Array) -> Array:
    """A mask of the blocks that are neither black nor white."""
    return np.abs(_compute_block_means(gray) - 127.5) < 116


def _estimate_noise(pixels: Array) -> float:
    """The deviation of the grain in the smoothest blocks. Rough concrete is grainy too, but unevenly, and in gray."""
    gray, kernel = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.array([1, -2, 1], np.float32) / 6**0.5
    usable = _find_unclipped_blocks(gray)
    if usable.sum() < 4:
        return 0.0
    power = _compute_block_means(cv2.sepFilter2D(gray, cv2.CV_32F, kernel, kernel) ** 2)[usable]
    low, high = np.sqrt(np.quantile(power, (0.1, 0.75))).tolist()
    if low < 3 or low > 0.77 * high:
        return low
    half = resize_image(pixels, (gray.shape[1] // 2, gray.shape[0] // 2)).astype(np.float32)  # as JPEG stores color
    chroma = cv2.sepFilter2D(half[..., 0] - half[..., 2], -1, kernel, kernel)
    return min(low, 4 * float(np.median(np.abs(chroma))))


def _estimate_blur_sigma(gray: Array) -> float:
    """The Gaussian that explains how much faster than 1/f² the power spectrum falls."""
    crop_size = min(256, *gray.shape)
    gray, window = _crop_center(gray, crop_size), np.hanning(crop_size)
    power = np.abs(np.fft.rfft2((gray - gray.mean()) * window * window[:, None])) ** 2
    rings = (64 * np.hypot(np.fft.fftfreq(crop_size)[:, None], np.fft.rfftfreq(crop_size))).astype(int).ravel()
    spectrum = np.exp(np.bincount(rings, np.log(power.ravel() + 1e-9)) / np.maximum(np.bincount(rings), 1))[1:32]
    frequency, floor = (np.arange(1, 32) + 0.5) / 64, np.median(spectrum[19:])
    is_above_floor = np.cumsum(spectrum < 4 * floor) == 0
    if is_above_floor.sum() < 3:
        return 0.0  # too few frequencies to fit a slope
    slope = np.polyfit(
        frequency[is_above_floor] ** 2, np.log((spectrum - floor)[is_above_floor] * frequency[is_above_floor] ** 2), 1
    )[0]
    return float(np.sqrt(max(-slope, 0)) / (2 * np.pi))


def _estimate_blur(pixels: Array) -> float:
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    usable = _find_unclipped_blocks(gray)
    if usable.sum() < 16:
        return 0.0
    blurred = [cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in (0.8, 1.6, 3.2)]
    fine, coarse = (_compute_block_means(values**2)[usable] for values in (gray - blurred[0], blurred[1] - blurred[2]))
    ratios = (fine / (coarse + 0.01))[coarse >= np.median(coarse)]
    return _estimate_blur_sigma(gray) if np.quantile(ratios, 0.75) < _MIN_DETAIL_RATIO**2 else 0.0


def measure_image_quality(pixels: Array) -> ImageQuality:
    resized = shrink_image(pixels, FOCUS_SIZE)
    small = shrink_image(resized, 96).reshape(-1, 3).astype(np.float32)
    # NumPy reduces and masks rows of three values slowly, hence `reduce` over the channels, and `compress`.
    visible = small.compress(reduce(np.maximum, small.T) > 3, 0)  # excludes the black borders of a rotated image
    visible = visible if len(visible) > len(small) // 10 else small
    low, median, high = np.quantile(visible @ _LUMA, (0.02, 0.5, 0.98)).tolist()
    unclipped = visible.compress((reduce(np.minimum, visible.T) > 15) & (reduce(np.maximum, visible.T) < 252), 0)
    unclipped = unclipped if len(unclipped) > 20 else np.ones((1, 3), np.float32)
    ratios, luma = np.log([unclipped[:, channel] / unclipped[:, 1] for channel in (0, 2)]), unclipped @ _LUMA
    red, blue = np.median(ratios.compress(luma >= np.median(luma), 1), 1).tolist()  # rust is dark, so it is excluded
    is_measurable = min(get_image_size(resized)) >= 4 * _BLOCK_SIZE
    blur, noise = (
        (_estimate_blur(_crop_center(resized)), _estimate_noise(_crop_center(pixels))) if is_measurable else (0.0, 0.0)
    )
    cast = float(np.quantile(np.hypot(*ratios), 0.1))
    return ImageQuality(*(round(value, 3) for value in (median, high, high - low, blur, noise, cast, red, blue)))


def _has_illuminant_cast(quality: ImageQuality) -> bool:
    """Whether the entire image has a cast in a hue that no defect of concrete has: green to blue.

    A warm cast never qualifies. A rust stain that fills the frame and gray concrete in lamplight give the same pixels,
    and so do yellow-green algae and yellow-green light.
    """
    strength = np.hypot(quality.red, quality.blue)
    return bool(quality.cast > _MIN_CAST and strength < _MAX_CAST and quality.red < -_MIN_RED_DEFICIT * strength)


def list_quality_issues(quality: ImageQuality) -> list[str]:
    """The names of the issues for which the image should be retaken."""
    conditions = {
        "dark": quality.exposure < 50 or (quality.exposure < 80 and quality.highlights < 115),
        "overexposed": quality.exposure > 242,
        "flat": quality.contrast < 5,
        "blurred": quality.blur > 1.35,
        "noisy": quality.noise > 6,
        "tinted": _has_illuminant_cast(quality),
    }
    return [name for name, is_present in conditions.items() if is_present]
