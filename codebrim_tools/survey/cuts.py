"""Cutting one finding in two along a straight line."""

from collections.abc import Sequence

import numpy as np

from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.masks import BitmapMask
from codebrim_tools.survey.records import Line
from codebrim_tools.system.errors import CodebrimError


def parse_line(x: float | None, y: float | None, points: Sequence[float] | None) -> Line | None:
    """The line at `x`, at `y` or through two `points`, directed so that its first side is the left or upper one."""
    if sum(value is not None for value in (x, y, points)) > 1:
        raise CodebrimError("a cut has one line; give only one of --x, --y and --points")
    values = (x, 0, x, 1) if x is not None else (0, y, 1, y) if y is not None else points
    if values is None:
        return None
    if len(values) != 4 or not np.isfinite(values).all() or tuple(values[:2]) == tuple(values[2:]):
        raise CodebrimError("the cut is not a line; give a finite --x or --y, or two different --points X1 Y1 X2 Y2")
    x1, y1, x2, y2 = map(float, values)
    is_reversed = y2 < y1 if abs(y2 - y1) >= abs(x2 - x1) else x2 > x1
    return (x2, y2, x1, y1) if is_reversed else (x1, y1, x2, y2)


def compute_side_distances(line: Line, x: Array, y: Array) -> Array:
    """Proportional to the distance from `line`; positive on its first side. `x` and `y` are broadcast."""
    x1, y1, x2, y2 = line
    return (x2 - x1) * (y - y1) - (y2 - y1) * (x - x1)


def is_inside_cuts(cuts: Sequence[Line], x: Array, y: Array) -> Array:
    """Whether each point is on the first side of all `cuts`. A point on a line belongs to one of its two directions."""
    is_inside = np.ones(np.broadcast_shapes(x.shape, y.shape), bool)
    for line in cuts:
        distances = compute_side_distances(line, x, y)
        is_inside &= distances >= 0 if line[:2] < line[2:] else distances > 0
    return is_inside


def cut_mask(bitmap: BitmapMask, cuts: Sequence[Line]) -> BitmapMask:
    x1, y1, x2, y2 = bitmap.xyxy
    is_inside = is_inside_cuts(cuts, np.arange(x1, x2) + 0.5, np.arange(y1, y2)[:, None] + 0.5)
    return BitmapMask.from_array(bitmap.to_array() & is_inside, x1, y1)


def cut_box(xyxy: Sequence[float], line: Line) -> tuple[float, ...] | None:
    """The bounds of the part of `xyxy` on the first side of `line`; None if there is no such part."""
    corners = np.array(xyxy, float)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    distances = compute_side_distances(line, *corners.T)
    if distances.max() <= 0:
        return None
    points = list(corners[distances >= 0])
    for index in np.flatnonzero(distances * np.roll(distances, 1) < 0):
        fraction = distances[index] / (distances[index] - distances[index - 1])
        points.append(corners[index] + fraction * (corners[index - 1] - corners[index]))
    return tuple(np.concatenate([np.min(points, 0), np.max(points, 0)]).round(2).tolist())
