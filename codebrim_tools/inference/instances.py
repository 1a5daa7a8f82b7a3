"""From a class's probability map, which is smaller than its image, to instances with masks in pixels of the image."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from codebrim_tools.structures.boxes import Array, Size, rescale_boxes
from codebrim_tools.structures.masks import BitmapMask

_THIN_MASK_THRESHOLD, _AREA_MASK_THRESHOLD = 0.2, 0.25
_MIN_SCORE = 0.02
_MAX_MAP_AREA = 2048**2  # that of a 16-megapixel image; a larger one needs no longer crack
_LINK_RADIUS = 4  # map pixels; pieces of a crack that are at most twice as far apart are one instance
_AREA_HALF_SCORE_MASS = 30  # the sum of probabilities at which an area scores half its mean probability
_THIN_HALF_SCORE_MASS = 60  # the sum of squared probabilities at which a crack scores 0.5, in a map of 256 x 256


class Instance(NamedTuple):
    score: float
    mask: BitmapMask


class _Components(NamedTuple):
    """Row 0 is the background."""

    indices: Array  # (H, W)
    xyxy: Array  # (K, 4) in map pixels
    scores: Array  # (K,); they grow with confidence and with size


def get_mask_threshold(is_thin: bool) -> float:
    return _THIN_MASK_THRESHOLD if is_thin else _AREA_MASK_THRESHOLD


def _find_components(probabilities: Array, is_thin: bool) -> _Components:
    is_foreground = probabilities > get_mask_threshold(is_thin)
    linked = cv2.dilate(is_foreground.view(np.uint8), np.ones((2 * _LINK_RADIUS * is_thin + 1,) * 2, np.uint8))
    count, indices, stats, _ = cv2.connectedComponentsWithStats(linked)
    foreground_indices, values = indices[is_foreground], probabilities[is_foreground]
    if is_thin:  # a larger image has more chances of a false crack, and room for a longer real one
        masses = np.bincount(foreground_indices, values**2, count)
        scores = masses / (masses + _THIN_HALF_SCORE_MASS * (min(probabilities.size, _MAX_MAP_AREA) / 256**2) ** 0.375)
    else:
        masses = np.bincount(foreground_indices, values, count)
        scores = masses / np.maximum(stats[:, cv2.CC_STAT_AREA], 1) * masses / (masses + _AREA_HALF_SCORE_MASS)
    return _Components(indices, np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]), scores)


def extract_mask(
    probabilities: Array, xyxy: Array, size: Size, threshold: float, indices: Array | None = None, index: int = 0
) -> BitmapMask:
    """The pixels over `threshold` in the box `xyxy` of an image of `size`; with `indices`, of component `index` only.

    If there is none, the mask is the most probable part of the box.
    """
    scale = np.tile(np.divide(size, probabilities.shape[::-1]), 2)
    left, top, right, bottom = np.clip(xyxy / scale + (-1, -1, 2, 2), 0, probabilities.shape[::-1] * 2).astype(int)
    values = probabilities[top:bottom, left:right]
    if indices is not None:
        values = np.where((indices[top:bottom, left:right] == index) | (values <= threshold), values, 0)
    window = np.rint((left, top, right, bottom) * scale).astype(int)
    levels = cv2.resize((255 * values).astype(np.uint8), np.maximum(window[2:] - window[:2], 1))
    x1, y1, x2, y2 = (
        np.concatenate([np.floor(xyxy[:2]), np.ceil(xyxy[2:])]).astype(int) - np.tile(window[:2], 2)
    ).clip(0)
    levels = levels[y1:y2, x1:x2]
    is_mask = levels >= min(255 * threshold, 0.8 * levels.max(initial=0))
    return BitmapMask.from_array(is_mask, int(window[0] + x1), int(window[1] + y1))


def extract_instances(probabilities: Array, size: Size, is_thin: bool) -> Iterator[Instance]:
    """An instance is a connected component; a crack is one along its whole length, across short gaps."""
    threshold = get_mask_threshold(is_thin)
    components = _find_components(probabilities, is_thin)
    for index in np.flatnonzero(components.scores >= _MIN_SCORE).tolist():
        xyxy = rescale_boxes(components.xyxy[index] + (-1, -1, 1, 1), probabilities.shape[::-1], size)
        mask = extract_mask(probabilities, xyxy, size, threshold, components.indices, index)
        yield Instance(float(components.scores[index]), mask)
