"""Local features of an image, from which it is registered to others."""

from dataclasses import dataclass

import numpy as np

from codebrim_tools.imaging.image_io import get_image_size, shrink_image
from codebrim_tools.structures.boxes import Array, Size

MIN_SOURCE_SIZE = 320  # the side of a square that a downscaled copy for `extract_features` must fill
GRID_SIZE = 8
_DETECTION_AREA = 256 * 192  # SIFT doubles each side
_CONTRAST_WINDOW = (31, 31)
_MAX_FEATURE_COUNT = 600


@dataclass(frozen=True, slots=True)
class ImageFeatures:
    """About 80 kB. Every prefix of the rows is spread evenly over the image."""

    size: Size  # of the upright original
    points: Array  # (N, 2) float32, in its pixels
    descriptors: Array  # (N, 128) uint8


def compute_grid_cells(points: Array, size: Size) -> Array:
    """The index (N,) of each point's cell in a grid of GRID_SIZE x GRID_SIZE over the image."""
    return np.clip(points / size * GRID_SIZE, 0, GRID_SIZE - 1).astype(int) @ (1, GRID_SIZE)


def _normalize_contrast(gray: Array) -> Array:
    """With equal local contrast, the strongest features are spread over the image, and not all on a marker."""
    import cv2

    def average(values: Array) -> Array:
        return cv2.blur(cv2.blur(values, _CONTRAST_WINDOW), _CONTRAST_WINDOW)

    detail = gray - average(gray.astype(np.float32))
    return np.asarray(np.clip(128 + 40 * detail / np.sqrt(average(detail**2) + 0.5), 0, 255).astype(np.uint8))


def extract_features(image: Array, size: Size | None = None) -> ImageFeatures:
    """SIFT features of the RGB or gray `image`, which may be a copy that is downscaled from `size`."""
    import cv2

    size = size or get_image_size(image)
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image
    gray = shrink_image(gray, round(np.sqrt(_DETECTION_AREA * max(size) / min(size))))
    sift = cv2.SIFT.create(_MAX_FEATURE_COUNT, contrastThreshold=0.004, sigma=1.3, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(_normalize_contrast(gray), None)
    if not keypoints:
        return ImageFeatures(size, np.zeros((0, 2), np.float32), np.zeros((0, 128), np.uint8))
    # Weighting by size prefers the features that survive blur and a change of distance.
    strengths = np.array([keypoint.response * keypoint.size**0.5 for keypoint in keypoints])
    points = (np.asarray(cv2.KeyPoint.convert(keypoints)) + 0.5) * np.divide(size, get_image_size(gray))
    cells = compute_grid_cells(points, size)
    order = np.lexsort((-strengths, cells))
    ranks_in_cell = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    order = order[ranks_in_cell.argsort(kind="stable")]
    return ImageFeatures(size, points[order].astype(np.float32), descriptors[order].astype(np.uint8))
