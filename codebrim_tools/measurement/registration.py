"""Homographies between overlapping images of a planar surface."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from codebrim_tools.measurement.candidate_pairs import Position, find_candidate_pairs, find_cross_survey_pairs
from codebrim_tools.measurement.features import ImageFeatures, compute_grid_cells
from codebrim_tools.measurement.homography import compute_jacobians, normalize_homography, transform_points
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.system.parallel import map_in_threads

_MAX_DISTANCE_RATIO = 0.8
_MIN_INLIER_COUNT = 15
_MIN_INLIER_THRESHOLD_PX = 2.0
_INLIER_THRESHOLD_FRACTION = 0.0035  # of the image's longer side
_MAX_ANISOTROPY = 3
# Of the grid cells in the overlap. A marker sheet or a caption that recurs in unrelated images covers fewer.
_MIN_SUPPORTED_FRACTION = 0.4


@dataclass(frozen=True, slots=True)
class Registration:
    first: int  # image indices
    second: int
    matrix: Array  # (3, 3), from pixels of the first image to pixels of the second
    first_size: Size
    second_size: Size
    error_px: float  # root mean square residual of the inliers, in the second image
    inlier_count: int


def is_inside_image(points: Array, size: Size, margin: float = 0) -> Array:
    """Bool (N,); False for NaN."""
    return np.asarray(((points >= margin) & (points <= np.subtract(size, margin))).all(1))


def _match_descriptors(first: Array, second: Array) -> tuple[Array, Array]:
    """The row indices of the mutual nearest neighbors that pass Lowe's ratio test."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    first /= np.maximum(np.linalg.norm(first, axis=1, keepdims=True), 1)
    second /= np.maximum(np.linalg.norm(second, axis=1, keepdims=True), 1)
    similarities = first @ second.T  # 1 - squared distance / 2
    rows, nearest = np.arange(len(first)), similarities.argmax(1)
    best_similarities = similarities[rows, nearest]
    is_mutual = best_similarities >= similarities.max(0)[nearest]
    similarities[rows, nearest] = 0
    is_match = is_mutual & (1 - best_similarities < _MAX_DISTANCE_RATIO**2 * (1 - similarities.max(1)))
    return rows[is_match], nearest[is_match]


def _compute_support(features: ImageFeatures, inliers: Array, matrix: Array, other_size: Size) -> float:
    """The fraction of the grid cells with features in the overlap that have an inlier."""
    cells = compute_grid_cells(features.points, features.size)
    is_shared = is_inside_image(transform_points(matrix, features.points), other_size)
    return len(np.unique(cells[inliers])) / max(len(np.unique(cells[is_shared])), 1)


def register_pair(features: Sequence[ImageFeatures], first: int, second: int) -> Registration | None:
    """None if the images `first` and `second` do not verifiably overlap."""
    import cv2

    source, target = features[first], features[second]
    if min(len(source.points), len(target.points)) < _MIN_INLIER_COUNT:
        return None
    source_rows, target_rows = _match_descriptors(source.descriptors, target.descriptors)
    if len(source_rows) < _MIN_INLIER_COUNT:
        return None
    threshold = max(_INLIER_THRESHOLD_FRACTION * max(target.size), _MIN_INLIER_THRESHOLD_PX)
    matrix, is_inlier = cv2.findHomography(
        source.points[source_rows], target.points[target_rows], cv2.USAC_ACCURATE, threshold, maxIters=1000
    )
    if matrix is None or is_inlier.sum() < _MIN_INLIER_COUNT:
        return None
    source_rows, target_rows = source_rows[is_inlier.ravel() > 0], target_rows[is_inlier.ravel() > 0]
    points = source.points[source_rows]
    matrix = normalize_homography(matrix, points.mean(0))
    jacobian = compute_jacobians(matrix, points.mean(0))[0]
    if not (np.linalg.det(jacobian) > 0 and np.linalg.cond(jacobian) < _MAX_ANISOTROPY):
        return None
    support = max(
        _compute_support(source, source_rows, matrix, target.size),
        _compute_support(target, target_rows, np.linalg.inv(matrix), source.size),
    )
    error = float(np.sqrt(((transform_points(matrix, points) - target.points[target_rows]) ** 2).sum(1).mean()))
    if not (support >= _MIN_SUPPORTED_FRACTION and error <= threshold):
        return None
    return Registration(first, second, matrix, source.size, target.size, error, len(points))


def _register_pairs(features: Sequence[ImageFeatures], pairs: Sequence[tuple[int, int]]) -> list[Registration]:
    return list(filter(None, map_in_threads(lambda pair: register_pair(features, *pair), pairs, "registering")))


def register_images(
    features: Sequence[ImageFeatures], positions: Sequence[Position | None] | None = None
) -> list[Registration]:
    """The overlaps within one survey, whose `features` are in capture order."""
    return _register_pairs(features, find_candidate_pairs(features, positions))


def register_surveys(
    previous_features: Sequence[ImageFeatures],
    current_features: Sequence[ImageFeatures],
    previous_positions: Sequence[Position | None] | None = None,
    current_positions: Sequence[Position | None] | None = None,
) -> list[Registration]:
    """The overlaps between two surveys: `first` indexes `previous_features`, and `second` `current_features`."""
    features, previous_count = [*previous_features, *current_features], len(previous_features)
    positions = [*previous_positions, *current_positions] if previous_positions and current_positions else None
    registrations = _register_pairs(features, find_cross_survey_pairs(features, previous_count, positions))
    return [replace(registration, second=registration.second - previous_count) for registration in registrations]
