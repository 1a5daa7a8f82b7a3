"""Homographies (3, 3) between planes. Their sign matters: the denominator is positive on the visible side."""

import numpy as np
from numpy.typing import ArrayLike

from codebrim_tools.structures.boxes import Array


def _project_points(matrix: Array, points: ArrayLike) -> tuple[Array, Array]:
    projected = np.asarray(points).reshape(-1, 2) @ matrix[:, :2].T + matrix[:, 2]
    denominators = np.where(projected[:, 2:] > 0, projected[:, 2:], np.nan)
    return projected[:, :2] / denominators, denominators


def transform_points(matrix: Array, points: ArrayLike) -> Array:
    """(N, 2), with NaN for points beyond the horizon."""
    return _project_points(matrix, points)[0]


def compute_jacobians(matrix: Array, points: ArrayLike) -> Array:
    """(N, 2, 2): the derivative of each output coordinate (row) by each input coordinate (column)."""
    transformed, denominators = _project_points(matrix, points)
    return (matrix[:2, :2] - transformed[:, :, None] * matrix[2, :2]) / denominators[:, :, None]


def normalize_homography(matrix: Array, visible_point: Array) -> Array:
    return matrix / (matrix[2] @ (*visible_point, 1))


def fit_homography(source_corners: Array, target_corners: Array) -> Array:
    """The exact homography between two quadrilaterals (4, 2)."""
    import cv2

    matrix = cv2.getPerspectiveTransform(source_corners.astype(np.float32), target_corners.astype(np.float32))
    return normalize_homography(matrix, source_corners.mean(0))
