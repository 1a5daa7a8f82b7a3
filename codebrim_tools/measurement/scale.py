"""The mapping from an image's pixels to millimeters on a planar surface."""

from typing import Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from codebrim_tools.measurement.homography import compute_jacobians, fit_homography, transform_points
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError

ScaleSource = Literal["mm_per_pixel", "two_points", "four_corners", "marker", "distance", "laser", "geotiff"]

MIN_MM_PER_PIXEL, MAX_MM_PER_PIXEL = 1e-4, 1e3
_MIN_REFERENCE_PX = 10
_CLICK_UNCERTAINTY_PX = 1.0
_MAX_RELATIVE_UNCERTAINTY = 0.5


class Scale(msgspec.Struct, frozen=True):
    """Stored in surveys: the field names are stored keys. Build it with one of the `build_*_scale` functions."""

    source: ScaleSource
    homography: tuple[float, ...]  # row-major 3x3, from continuous pixels of the upright image to millimeters
    relative_uncertainty: float = 0.0  # of a length, apart from the effect of `corner_uncertainty_px`
    corners: tuple[tuple[float, float], ...] = ()  # of the reference rectangle, if perspective is corrected
    corner_uncertainty_px: float = 0.0

    @property
    def matrix(self) -> Array:
        return np.reshape(self.homography, (3, 3))

    def to_millimeters(self, points: ArrayLike) -> Array:
        """Points (N, 2) on the surface; NaN beyond its horizon."""
        return transform_points(self.matrix, points)

    def get_mm_per_pixel(self, point: ArrayLike) -> float:
        """The geometric mean over directions at `point` (x, y); NaN beyond the horizon."""
        (a, b), (c, d) = compute_jacobians(self.matrix, point)[0]
        return float(np.sqrt(abs(a * d - b * c)))

    def get_relative_uncertainty(self, point: ArrayLike) -> float:
        """Of a length at `point` (x, y). It increases with the distance from a reference rectangle."""
        if not self.corners:
            return self.relative_uncertainty
        corners = np.array(self.corners)
        surface_corners = self.to_millimeters(corners)
        perturbations = np.eye(8).reshape(8, 4, 2) * self.corner_uncertainty_px
        matrices = [self.matrix, *(fit_homography(corners + delta, surface_corners) for delta in perturbations)]
        lengths = np.array([np.linalg.norm(compute_jacobians(matrix, point)[0], axis=0) for matrix in matrices])
        return float(np.hypot(self.relative_uncertainty, np.linalg.norm(lengths[1:] / lengths[0] - 1, axis=0).max()))

    def is_valid_at(self, points: Array) -> bool:
        """False if any of `points` (N, 2) is beyond the horizon, or too far from the reference to extrapolate."""
        is_finite = bool(np.isfinite(self.to_millimeters(points)).all())
        return is_finite and self.get_relative_uncertainty(points.mean(0)) < _MAX_RELATIVE_UNCERTAINTY


def validate_length(name: str, millimeters: float) -> None:
    if not 0 < millimeters < float("inf"):
        raise CodebrimError(f"{name} of {millimeters:g} mm is impossible; give a positive number")


def _validate_resolution(mm_per_pixel: float) -> None:
    if not MIN_MM_PER_PIXEL <= mm_per_pixel <= MAX_MM_PER_PIXEL:
        raise CodebrimError(
            f"a scale of {mm_per_pixel:g} mm per pixel is impossible; "
            f"check the values and units, which must give {MIN_MM_PER_PIXEL:g} to {MAX_MM_PER_PIXEL:g}"
        )


def _parse_points(points: ArrayLike, count: int) -> Array:
    coordinates = np.asarray(points, float)
    if coordinates.size != 2 * count or not np.isfinite(coordinates).all():
        raise CodebrimError(f"this scale needs {count} points; give a finite x and y for each")
    return coordinates.reshape(count, 2)


def build_uniform_scale(
    mm_per_pixel: float,
    source: ScaleSource = "mm_per_pixel",
    relative_uncertainty: float = 0.0,
    vertical_mm_per_pixel: float | None = None,
) -> Scale:
    vertical = mm_per_pixel if vertical_mm_per_pixel is None else vertical_mm_per_pixel
    _validate_resolution(mm_per_pixel)
    _validate_resolution(vertical)
    return Scale(source, tuple(np.diag([mm_per_pixel, vertical, 1.0]).ravel().tolist()), relative_uncertainty)


def build_two_point_scale(points: ArrayLike, distance_mm: float) -> Scale:
    """`points` (2, 2) are `distance_mm` apart on a surface that faces the camera."""
    validate_length("a distance", distance_mm)
    distance_px = float(np.linalg.norm(np.diff(_parse_points(points, 2), axis=0)))
    if distance_px < _MIN_REFERENCE_PX:
        raise CodebrimError(
            f"the two points are {distance_px:.1f} pixels apart; choose points at least {_MIN_REFERENCE_PX} apart"
        )
    return build_uniform_scale(distance_mm / distance_px, "two_points", 2**0.5 * _CLICK_UNCERTAINTY_PX / distance_px)


def build_rectangle_scale(
    corners: ArrayLike,
    width_mm: float,
    height_mm: float,
    source: ScaleSource = "four_corners",
    corner_uncertainty_px: float = _CLICK_UNCERTAINTY_PX,
) -> Scale:
    """`corners` (4, 2) are in order around a rectangle, and the edge from the first to the second is `width_mm`."""
    validate_length("a width", width_mm)
    validate_length("a height", height_mm)
    points = _parse_points(corners, 4)
    edges = np.roll(points, -1, 0) - points
    lengths = np.linalg.norm(edges, axis=1)
    if lengths.min() < _MIN_REFERENCE_PX:
        raise CodebrimError(f"two corners are under {_MIN_REFERENCE_PX} pixels apart; choose a larger rectangle")
    sines = np.linalg.det(np.stack([edges, np.roll(edges, -1, 0)], 1)) / (lengths * np.roll(lengths, -1))
    if not ((sines > 0.1).all() or (sines < -0.1).all()):
        raise CodebrimError("the four corners are collinear or cross over; give them in order around the rectangle")
    matrix = fit_homography(points, np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (width_mm, height_mm))
    stored_corners = tuple((x, y) for x, y in points.tolist())
    scale = Scale(source, tuple(matrix.ravel().tolist()), 0.0, stored_corners, corner_uncertainty_px)
    _validate_resolution(scale.get_mm_per_pixel(points.mean(0)))
    return scale
