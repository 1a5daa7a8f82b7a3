"""Pixel IoU, the centerline score of thin defects, and the score of labelled cells."""

import numpy as np

from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.detections import Detections

CENTERLINE_TOLERANCE = 4  # pixels
CELL_MARGIN = 8  # pixels; a mask that stays nearer to a cell's edge does not flag the cell


def count_centerline_matches(predicted: Array, expected: Array) -> Array:
    """For bool masks (H, W): matched and all pixels of the predicted skeleton, then the same of the expected one."""
    from scipy.spatial import KDTree
    from skimage.morphology import skeletonize

    skeletons = [np.argwhere(skeletonize(mask) if mask.any() else mask) for mask in (predicted, expected)]
    counts = []
    for points, others in (skeletons, skeletons[::-1]):
        distances = KDTree(others).query(points, distance_upper_bound=CENTERLINE_TOLERANCE + 1)[0]
        counts += [np.count_nonzero(distances <= CENTERLINE_TOLERANCE), len(points)]
    return np.array(counts)


def compute_cell_scores(detections: Detections, label: int, cells: Array) -> Array:
    """For each of `cells` (K, 4), the highest score of a detection of `label` that flags it, or 0.

    A detection without a mask flags the cells that its box reaches.
    """
    interiors = np.rint(cells + CELL_MARGIN * np.array([1, 1, -1, -1])).astype(int)
    scores = np.zeros(len(cells))
    for row in np.flatnonzero(detections.scores[:, label]):
        mask = None if detections.masks is None else detections.masks[row]
        bitmap = mask.rasterize() if mask else None
        x1, y1, x2, y2 = bitmap.xyxy if bitmap else detections.xyxy[row].round().astype(int)
        windows = np.clip(interiors - (x1, y1, x1, y1), 0, (x2 - x1, y2 - y1) * 2)
        indices = np.flatnonzero((windows[:, 2:] > windows[:, :2]).all(1))
        if bitmap:
            pixels = bitmap.to_array()
            indices = indices[[pixels[top:bottom, left:right].any() for left, top, right, bottom in windows[indices]]]
        scores[indices] = np.maximum(scores[indices], detections.scores[row, label])
    return scores
