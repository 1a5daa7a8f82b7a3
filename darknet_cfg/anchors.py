"""Anchors fitted to a dataset's boxes."""

import numpy as np

from codebrim_tools.darknet_cfg.architectures import Anchors
from codebrim_tools.structures.boxes import Array, compute_iou


def _compute_size_iou(sizes: Array, anchors: Array) -> Array:
    """The (N, K) IoU of concentric boxes with the `sizes` (N, 2) and `anchors` (K, 2)."""
    return compute_iou(np.hstack([0 * sizes, sizes])[:, None], np.hstack([0 * anchors, anchors]))


def fit_anchors(sizes: Array, defaults: Anchors) -> Anchors:
    """k-means on box `sizes` (N, 2) in network pixels, by IoU; `defaults` unless that fits clearly better."""
    if len(sizes) < 5 * len(defaults):
        return defaults
    sizes = np.maximum(sizes[:: max(1, len(sizes) // 20_000)], 2)
    by_area = sizes[np.argsort(sizes.prod(1), kind="stable")]
    anchors = np.array([np.median(chunk, 0) for chunk in np.array_split(by_area, len(defaults))])
    for _ in range(50):
        nearest = _compute_size_iou(sizes, anchors).argmax(1)
        for index in np.unique(nearest):
            anchors[index] = np.median(sizes[nearest == index], 0)
    fitted = anchors[np.argsort(anchors.prod(1))].round()
    fitted_iou, default_iou = (_compute_size_iou(sizes, np.array(value)).max(1).mean() for value in (fitted, defaults))
    return [(int(w), int(h)) for w, h in fitted] if fitted_iou - default_iou > 0.02 else defaults
