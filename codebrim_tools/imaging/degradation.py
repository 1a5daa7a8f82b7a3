"""Synthetic image degradations, used to measure the gain of each correction."""

import cv2
import numpy as np

from codebrim_tools.imaging.image_io import encode_jpeg
from codebrim_tools.structures.boxes import Array

_CASTS = ((1.25, 1.0, 0.7), (0.72, 1.0, 1.25), (0.8, 1.1, 0.8))  # lamplight, shade, and light through leaves


def degrade_image(pixels: Array, correction: str, rng: np.random.Generator) -> Array:
    """Apply the degradation that `correction` reverses, at a random strength, then JPEG compression."""
    values: Array = pixels.astype(np.float32)
    match correction:
        case "illumination":
            values = 255 * (values / 255) ** rng.uniform(1, 1.5) * rng.uniform(0.2, 0.4)
        case "denoising":
            values += rng.standard_normal(values.shape, np.float32) * rng.uniform(12, 28)
        case "sharpening":
            values = cv2.GaussianBlur(values, (0, 0), rng.uniform(1.2, 2.8))
        case "colour":
            values *= np.array(_CASTS[rng.integers(3)], np.float32) ** rng.uniform(0.8, 1.3)
    data = np.frombuffer(encode_jpeg(values.round().clip(0, 255).astype(np.uint8)), np.uint8)
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB))
