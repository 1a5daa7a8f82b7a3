"""Which findings of two registered images cover the same part of the surface."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from codebrim_tools.measurement.centerlines import list_mask_points, pool_points
from codebrim_tools.measurement.homography import compute_jacobians, transform_points
from codebrim_tools.measurement.registration import Registration, is_inside_image
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.masks import Mask

_MAX_POINT_COUNT = 1000
_MASK_TOLERANCE_PX = 4  # how far a mask may be off-center
_MIN_MASK_COVERAGE = 0.5  # of the better covered mask, since the other image may show one defect in fragments
_MIN_BOX_COVERAGE = 0.4  # of both, since a box also contains unrelated smaller findings
_MIN_VISIBLE_FRACTION = 0.1


@dataclass(frozen=True)
class Footprint:
    """Points that sample a finding evenly."""

    points: Array  # (N, 2)
    spacing: float
    is_box: bool


@dataclass(frozen=True)
class Observation:
    """One finding in one image."""

    id: int
    image_index: int  # as in the registrations
    label: str
    xyxy: tuple[float, float, float, float]
    mask: Mask | None = None
    defect_id: int | None = None  # shared by merged findings; None stands for `id`
    width_px: float | None = None  # of a crack: `CrackMeasurement.median_width_px`
    width_uncertainty_px: float = 0.0

    @cached_property
    def footprint(self) -> Footprint:
        bitmap = self.mask.rasterize() if self.mask else None
        if bitmap and bitmap.xyxy[0] < bitmap.xyxy[2]:
            points = np.vstack([list_mask_points(band, (bitmap.xyxy[0], top)) for top, band in bitmap.iterate_bands()])
            spacing = max(
                3.0, np.sqrt(len(points) / _MAX_POINT_COUNT), max(np.subtract(bitmap.xyxy[2:], bitmap.xyxy[:2])) / 400
            )
            return Footprint(pool_points(points, spacing)[0], spacing, is_box=False)
        corner, size = np.array(self.xyxy[:2]), np.maximum(np.subtract(self.xyxy[2:], self.xyxy[:2]), 1)
        counts = np.ceil(size / max(np.sqrt(size.prod() / _MAX_POINT_COUNT), 2)).astype(int)
        points = corner + list_mask_points(np.ones(counts[::-1], bool)) * size / counts
        return Footprint(points, float((size / counts).max()), is_box=True)


@dataclass(frozen=True)
class Projection:
    """A finding's footprint in the pixels of a registration's second image."""

    index: int  # in the sequence of observations
    observation: Observation
    points: Array  # (N, 2)
    is_visible: Array  # (N,) bool: inside both images
    magnification: float  # pixels of the second image for each pixel of the finding's image

    @cached_property
    def bounds(self) -> Array:
        return np.array([np.fmin.reduce(self.points), np.fmax.reduce(self.points)])

    @property
    def tolerance(self) -> float:
        return self.magnification * max(_MASK_TOLERANCE_PX, self.observation.footprint.spacing)


@dataclass(frozen=True)
class Correspondence:
    first: Projection
    second: Projection
    is_first_covered: Array  # (N,) bool: the point is near the other finding
    is_second_covered: Array
    tolerance_px: float  # in the second image
    score: float  # the mean covered fraction of the visible points


def group_by_image(observations: Sequence[Observation]) -> dict[int, list[tuple[int, Observation]]]:
    groups = defaultdict(list)
    for index, observation in enumerate(observations):
        groups[observation.image_index].append((index, observation))
    return groups


def project_observations(
    registration: Registration, observations: list[tuple[int, Observation]], is_first: bool
) -> list[Projection]:
    """The (index, observation) pairs of the first or second image that are at least partly visible in the other."""
    matrix = registration.matrix if is_first else np.linalg.inv(registration.matrix)
    other_size = registration.second_size if is_first else registration.first_size
    projections = []
    boxes = np.reshape([observation.xyxy for _, observation in observations], (-1, 4))
    corners = transform_points(matrix, boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]]).reshape(-1, 4, 2)
    is_outside = np.asarray((corners < 0).all(1) | (corners > other_size).all(1)).any(1)
    for index, observation in compress(observations, np.asarray(~is_outside)):
        points = observation.footprint.points
        transformed = transform_points(matrix, points)
        is_visible = is_inside_image(transformed, other_size)
        if not is_visible.any():
            continue
        if is_first:
            magnification = np.sqrt(abs(np.linalg.det(compute_jacobians(matrix, points[is_visible].mean(0))[0])))
            projections.append(Projection(index, observation, transformed, is_visible, float(magnification)))
        else:
            projections.append(Projection(index, observation, points, is_visible, 1.0))
    return projections


def _find_covered_points(points: Array, other_points: Array, tolerance: float) -> Array:
    from scipy.spatial import KDTree

    tree = KDTree(other_points[np.isfinite(other_points[:, 0])], 32, compact_nodes=False, balanced_tree=False)
    return tree.query(np.fmax(points, -1e9), distance_upper_bound=tolerance)[0] <= tolerance


def _compare_projections(first: Projection, second: Projection, error_px: float) -> Correspondence | None:
    tolerance = float(np.hypot(first.tolerance, second.tolerance)) + 2 * error_px
    if (first.bounds[0] > second.bounds[1] + tolerance).any() or (second.bounds[0] > first.bounds[1] + tolerance).any():
        return None
    is_first_covered = _find_covered_points(first.points, second.points, tolerance)
    is_second_covered = _find_covered_points(second.points, first.points, tolerance)
    coverages = [is_first_covered[first.is_visible].mean(), is_second_covered[second.is_visible].mean()]
    box_count = first.observation.footprint.is_box + second.observation.footprint.is_box
    if box_count == 2:
        is_match = min(coverages) >= _MIN_BOX_COVERAGE
    elif box_count == 1:  # a thin mask covers little of its own box, so their extents are compared
        sizes = [np.linalg.norm(np.ptp(view.points[view.is_visible], axis=0)) for view in (first, second)]
        is_match = max(coverages) >= _MIN_MASK_COVERAGE and min(sizes) >= _MIN_BOX_COVERAGE * max(sizes)
    else:
        is_match = max(coverages) >= _MIN_MASK_COVERAGE
    if not is_match or max(first.is_visible.mean(), second.is_visible.mean()) < _MIN_VISIBLE_FRACTION:
        return None
    return Correspondence(first, second, is_first_covered, is_second_covered, tolerance, float(np.mean(coverages)))


def iter_correspondences(
    first: list[Projection], second: list[Projection], error_px: float
) -> Iterator[Correspondence]:
    for first_projection in first:
        for second_projection in second:
            if first_projection.observation.label == second_projection.observation.label and (
                correspondence := _compare_projections(first_projection, second_projection, error_px)
            ):
                yield correspondence
