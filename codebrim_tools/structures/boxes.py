"""Boxes. Inside the toolkit a box is `xyxy`: continuous pixels of the upright image, which spans (0, 0) to (w, h)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, int]  # width, height


def compute_area(xyxy: Array) -> Array:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_intersection(a: Array, b: Array) -> Array:
    """Intersection area of boxes (..., 4) that broadcast against each other."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(a: Array, b: Array, crowd: Array | None = None) -> Array:
    """IoU of boxes (..., 4) that broadcast: `compute_iou(a[:, None], b)` is the (N, M) matrix.

    Where the mask `crowd` marks a box of `b`, the denominator is the area of `a` instead of the union (COCO's rule).
    """
    intersection_area, area = compute_intersection(a, b), compute_area(a)
    union_area = area + compute_area(b) - intersection_area
    return intersection_area / np.maximum(union_area if crowd is None else np.where(crowd, area, union_area), 1e-30)


def has_same_aspect(a: Size, b: Size) -> bool:
    """Whether the aspect ratios are equal, up to the rounding of width and height to integers."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(*a, *b, 0.004 * a[0] * b[1])


def to_cxcywh(xyxy: Array) -> Array:
    return np.concatenate([(xyxy[..., :2] + xyxy[..., 2:]) / 2, xyxy[..., 2:] - xyxy[..., :2]], -1)


def from_cxcywh(cxcywh: Array) -> Array:
    half_size = cxcywh[..., 2:] / 2
    return np.concatenate([cxcywh[..., :2] - half_size, cxcywh[..., :2] + half_size], -1)


def clip_boxes(xyxy: Array, size: Size) -> Array:
    return np.clip(xyxy, 0, size * 2)


def rescale_boxes(xyxy: Array, old_size: Size, new_size: Size) -> Array:
    return xyxy * ((new_size[0] / old_size[0], new_size[1] / old_size[1]) * 2)
