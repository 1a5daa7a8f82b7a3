"""Area and largest extent of spalls, exposed bars and stains."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from codebrim_tools.measurement.scale import Scale
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.masks import Mask

_BOUNDARY_UNCERTAINTY_PX = 1.0


@dataclass(frozen=True, slots=True)
class AreaMeasurement:
    """The millimeter fields are None without a scale that is valid at the region."""

    area_px: float
    extent_px: float  # the largest distance between two points; for a box, its longer side
    is_from_box: bool  # then the area is an upper bound
    area_mm2: float | None = None
    extent_mm: float | None = None
    area_uncertainty_mm2: float | None = None
    extent_uncertainty_mm: float | None = None


def _get_corners(x1: ArrayLike, y1: ArrayLike, x2: ArrayLike, y2: ArrayLike) -> Array:
    """(N, 4, 2), in order around each rectangle."""
    return np.array([x1, y1, x2, y1, x2, y2, x1, y2], float).T.reshape(-1, 4, 2)


def _list_runs(pixels: Array, left: int, top: int) -> Array:
    transitions = np.diff(pixels, axis=1, prepend=False, append=False)
    rows, columns = np.divmod(np.flatnonzero(transitions), transitions.shape[1])
    return _get_corners(columns[::2] + left, rows[::2] + top, columns[1::2] + left, rows[::2] + top + 1)


def _sum_areas(quadrilaterals: Array) -> float:
    diagonals = quadrilaterals[:, :2] - quadrilaterals[:, 2:]
    return float(np.abs(np.linalg.det(diagonals)).sum() / 2)


def _compute_extent(outline: Array, is_box: bool) -> float:
    others = outline[[3, 0, 1, 2]] if is_box else outline[:, None]
    return float(np.linalg.norm(outline - others, axis=-1).max())


def measure_area(xyxy: ArrayLike, mask: Mask | None = None, scale: Scale | None = None) -> AreaMeasurement:
    """Measure `mask`, or the box `xyxy` (4,) if `mask` is None or empty."""
    import cv2

    bitmap = mask.rasterize() if mask else None
    if bitmap is None or bitmap.xyxy[0] == bitmap.xyxy[2]:
        is_box, rectangles = True, _get_corners(*np.asarray(xyxy))
        outline = rectangles[0]
    else:  # one rectangle for each horizontal run of pixels
        is_box = False
        rectangles = np.concatenate([_list_runs(band, bitmap.xyxy[0], top) for top, band in bitmap.iterate_bands()])
        run_ends = (rectangles[:, :2] + rectangles[:, :1:-1]) / 2
        outline = cv2.convexHull(run_ends.reshape(-1, 2).astype(np.float32)).reshape(-1, 2).astype(float)
    measurement = AreaMeasurement(_sum_areas(rectangles), _compute_extent(outline, is_box), is_box)
    if scale is None or not scale.is_valid_at(outline):
        return measurement
    area = _sum_areas(scale.to_millimeters(rectangles).reshape(-1, 4, 2))
    surface_outline = scale.to_millimeters(outline)
    extent = _compute_extent(surface_outline, is_box)
    perimeter = np.linalg.norm(surface_outline - np.roll(surface_outline, 1, 0), axis=1).sum()
    boundary_uncertainty = _BOUNDARY_UNCERTAINTY_PX * scale.get_mm_per_pixel(outline.mean(0))
    relative_uncertainty = scale.get_relative_uncertainty(outline.mean(0))
    return replace(
        measurement,
        area_mm2=area,
        extent_mm=extent,
        area_uncertainty_mm2=float(np.hypot(perimeter * boundary_uncertainty, 2 * area * relative_uncertainty)),
        extent_uncertainty_mm=float(np.hypot(2 * boundary_uncertainty, extent * relative_uncertainty)),
    )
