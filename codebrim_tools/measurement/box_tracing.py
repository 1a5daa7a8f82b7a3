"""The dark line that runs along a box or a drawn polyline, for a crack that has no mask."""

from collections.abc import Sequence

import numpy as np

from codebrim_tools.measurement.centerlines import Branch, compute_normals, smooth_curve
from codebrim_tools.measurement.crack_evidence import find_dark_line
from codebrim_tools.measurement.crack_tracks import Track, track_crack
from codebrim_tools.measurement.dark_paths import (
    compute_darkness,
    estimate_noise,
    find_darkest_path,
    find_max_sum_interval,
)
from codebrim_tools.measurement.profiles import WidthModel
from codebrim_tools.measurement.sampling import sample_profiles
from codebrim_tools.structures.boxes import Array

_MARGIN_PX = 48
_MAX_SLOPE = 2
_POLYLINE_TOLERANCE_PX = 20  # between a drawn polyline and its crack
_BOX_PATH_TOLERANCE_PX = 9
_MIN_LENGTH_PX = 20
_MIN_SPAN_FRACTION = 0.6  # of the box's longer side
_MIN_CONTRAST = 0.05
_MIN_CONTRAST_TO_NOISE = 3.5


def _is_dark_line(image: Array, track: Track) -> bool:
    """Whether most of `track` is darker than both its sides, by more than their texture."""
    width = float(np.median(track.widths))
    flank_offsets = width / 2 + 4 + 2 * np.arange(8)
    offsets = np.concatenate([[0], -flank_offsets, flank_offsets])
    profiles = sample_profiles(image, track.points, compute_normals(track.points), offsets)
    flanks = profiles[:, 1:].reshape(-1, 2, 8)
    backgrounds = np.median(flanks, axis=2)
    noise = 1.4826 * np.median(np.abs(flanks - backgrounds[..., None]))
    depth = np.median(backgrounds.min(1) - profiles[:, 0])
    return bool(width > 0 and depth > max(_MIN_CONTRAST_TO_NOISE * noise, _MIN_CONTRAST * np.median(backgrounds)))


def _track_course(image: Array, points: Array, tolerance: float) -> Track | None:
    """The dark line within `tolerance` of the curve `points`. The second search follows the first one's bends."""
    for radius in (tolerance, tolerance / 3):
        points = find_dark_line(image, Branch(points, np.full(len(points), radius))).branch.points
    track = track_crack(image, Branch(points, np.full(len(points), 2)), WidthModel())
    return track if _is_dark_line(image, track) else None


def trace_polyline_crack(image: Array, vertices: Array) -> Track | None:
    """The dark line along the polyline `vertices` (N, 2) in the RGB `image`; None if there is none."""
    return _track_course(image, smooth_curve(np.asarray(vertices, float), 8), _POLYLINE_TOLERANCE_PX)


def trace_box_crack(image: Array, xyxy: Sequence[float]) -> Track | None:
    """The darkest line along the longer side of `xyxy` in the RGB `image`, without branches; None if there is none."""
    import cv2

    start, stop = np.floor(xyxy[:2]).astype(int).clip(0), np.ceil(xyxy[2:]).astype(int)
    (left, top), (right, bottom) = np.maximum(start - _MARGIN_PX, 0), stop + _MARGIN_PX
    if (stop - start).max() < _MIN_LENGTH_PX or (stop - start).min() < 1:
        return None
    gray = cv2.cvtColor(image[top:bottom, left:right], cv2.COLOR_RGB2GRAY).astype(np.float32)
    darkness = compute_darkness(cv2.GaussianBlur(gray, (0, 0), 0.8))
    noise = estimate_noise(darkness)
    darkness = darkness[start[1] - top : stop[1] - top, start[0] - left : stop[0] - left]
    is_vertical = darkness.shape[0] > darkness.shape[1]
    darkness = darkness if is_vertical else darkness.T
    rows, columns = np.arange(len(darkness)), find_darkest_path(darkness, noise, _MAX_SLOPE)
    points, values = np.stack([columns, rows] if is_vertical else [rows, columns], 1), darkness[rows, columns]
    points = points[find_max_sum_interval(values - np.median(values) / 3)] + start + 0.5
    if len(points) < _MIN_SPAN_FRACTION * len(rows):
        return None
    return _track_course(image, smooth_curve(points, 6), _BOX_PATH_TOLERANCE_PX)
