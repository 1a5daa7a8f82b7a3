"""The size of each finding, from its stored mask and crack tracks. No original image is needed."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from codebrim_tools.measurement.areas import measure_area
from codebrim_tools.measurement.centerlines import smooth_curve
from codebrim_tools.measurement.crack_tracks import Track
from codebrim_tools.measurement.cracks import CrackMeasurement, summarize_tracks
from codebrim_tools.measurement.scale import Scale
from codebrim_tools.structures.boxes import Array
from codebrim_tools.survey.cuts import is_inside_cuts
from codebrim_tools.survey.defects import DefectSize
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.records import Corners, FindingMeasurement, Line, StoredMask

_MIN_TRACK_POINTS = 5
_CENTERLINE_TOLERANCE_PX = 1.0


def encode_tracks(tracks: Sequence[Track]) -> bytes:
    """Each track is float32 (4, N): x, y, width and its uncertainty."""
    arrays = (np.vstack([track.points.T, track.widths, track.width_uncertainties]) for track in tracks)
    return zlib.compress(msgspec.msgpack.encode([array.astype("<f4").tobytes() for array in arrays]), 1)


def clip_tracks(tracks: Iterable[Track], xyxy: Corners | None, cuts: Sequence[Line] = ()) -> Iterator[Track]:
    for track in tracks:
        is_inside = is_inside_cuts(cuts, track.points[:, 0], track.points[:, 1])
        if xyxy:
            is_inside &= ((track.points >= xyxy[:2]) & (track.points <= xyxy[2:])).all(1)
        for rows in np.split(np.arange(len(is_inside)), np.flatnonzero(np.diff(is_inside, prepend=False)))[1::2]:
            if len(rows) >= _MIN_TRACK_POINTS:
                yield Track(track.points[rows], track.widths[rows], track.width_uncertainties[rows])


def _decode_tracks(data: bytes, clip_box: Corners | None, cuts: Sequence[Line]) -> Iterator[Track]:
    contents = msgspec.msgpack.decode(zlib.decompress(data))
    arrays = (np.frombuffer(content, "<f4").reshape(4, -1).T.astype(float) for content in contents)
    tracks = (Track(rows[:, :2], rows[:, 2], rows[:, 3]) for rows in arrays)
    return clip_tracks(tracks, clip_box, cuts) if clip_box or cuts else tracks


def _simplify_centerline(points: Array) -> list[float]:
    import cv2

    vertices = cv2.approxPolyDP(points.astype(np.float32), _CENTERLINE_TOLERANCE_PX, False)
    return vertices.astype(float).round(1).ravel().tolist()


def _convert_crack(crack: CrackMeasurement, is_drawn: bool, has_width: bool = True) -> FindingMeasurement:
    pixels, millimeters = (
        DefectSize(
            unit=unit,
            length=getattr(crack, f"length_{unit}"),
            width=getattr(crack, f"max_width_{unit}") if has_width else None,
            median_width=getattr(crack, f"median_width_{unit}") if has_width else None,
            width_uncertainty=getattr(crack, f"max_width_uncertainty_{unit}") if has_width else 0,
            is_drawn=is_drawn,
        )
        for unit in ("px", "mm")
    )
    return FindingMeasurement(
        pixels,
        None if crack.length_mm is None else millimeters,
        crack.orientation_degrees,
        crack.max_width_position if has_width else None,
        crack.width_uncertainty_px,
        [_simplify_centerline(points) for points in crack.centerlines],
    )


def _convert_line(vertices: Sequence[tuple[float, float]]) -> Track:
    points = smooth_curve(np.array(vertices, float), 0.5)
    return Track(points, np.zeros(len(points)), np.zeros(len(points)))


def measure_finding(
    item: ReviewItem, mask: StoredMask | None, is_thin: bool, scale: Scale | None, drawn_tracks: bytes
) -> FindingMeasurement:
    """A crack without tracks has no width. `drawn_tracks` are those that were traced in the box of `item`."""
    content, shape = mask.tracks if mask else drawn_tracks, item.shape_decision.shape if item.shape_decision else None
    line = shape.points if shape and shape.kind == "line" else None
    clip_box = item.xyxy if mask and not shape and item.box and item.box.xyxy != item.xyxy else None
    if is_thin and content and (tracks := list(_decode_tracks(content, clip_box, item.cuts))):
        return _convert_crack(summarize_tracks(tracks, scale), is_drawn=bool(line) or not mask)
    if is_thin and line and (tracks := list(clip_tracks([_convert_line(line)], None, item.cuts))):
        return _convert_crack(summarize_tracks(tracks, scale), is_drawn=True, has_width=False)
    area = measure_area(item.xyxy, mask.bitmap if mask else None, scale)
    pixels = DefectSize(area=None if is_thin else area.area_px, extent=area.extent_px, is_from_box=area.is_from_box)
    if area.extent_mm is None:
        return FindingMeasurement(pixels)
    millimeters = DefectSize(
        unit="mm",
        area=None if is_thin else area.area_mm2,
        extent=area.extent_mm,
        extent_uncertainty=area.extent_uncertainty_mm or 0,
        is_from_box=area.is_from_box,
    )
    return FindingMeasurement(pixels, millimeters)
