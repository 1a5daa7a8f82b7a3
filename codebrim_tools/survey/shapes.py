"""The masks of the polygons and crack lines that an inspector draws. They are stored, so an original is read once."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from codebrim_tools.measurement.box_tracing import trace_polyline_crack
from codebrim_tools.measurement.crack_tracks import Track
from codebrim_tools.measurement.cracks import track_crack_finding
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.masks import BitmapMask, PolygonMask
from codebrim_tools.survey.masks import build_stored_mask
from codebrim_tools.survey.measurements import encode_tracks
from codebrim_tools.survey.records import Decision, ImageResult, Shape, StoredMask
from codebrim_tools.survey.regions import RegionReader
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.errors import UnreadableImageError
from codebrim_tools.system.logging import logger

_MARGIN_PX = 128  # of surface around a shape, for the background of a crack
_MIN_MASK_WIDTH_PX = 3


def _draw_line(points: Array, width: float, image_size: tuple[int, ...]) -> BitmapMask:
    import cv2

    start = np.maximum(points.min(0) - width, 0).astype(int)
    stop = np.minimum(points.max(0) + width + 1, image_size).astype(int)
    pixels = np.zeros((stop - start)[::-1], np.uint8)
    cv2.polylines(pixels, [(points - start).astype(np.int32)], False, 1, max(round(width), _MIN_MASK_WIDTH_PX))
    return BitmapMask.from_array(pixels, *start.tolist())


def _rasterize_shape(shape: Shape, image_size: tuple[int, ...]) -> BitmapMask:
    points = np.array(shape.points)
    return PolygonMask([points]).rasterize() if shape.kind == "polygon" else _draw_line(points, 0, image_size)


def _trace_shape(shape: Shape, image: ImageResult, reader: RegionReader) -> list[Track]:
    """The cracks in a polygon, or the dark line along a polyline; none if the image shows none."""
    points = np.array(shape.points)
    left, top = origin = np.maximum(points.min(0) - _MARGIN_PX, 0).astype(int).tolist()
    right, bottom = np.minimum(points.max(0) + _MARGIN_PX, image.size).astype(int).tolist()
    pixels = np.ascontiguousarray(reader.read_region(image, (left, top, right, bottom)))
    if shape.kind == "line":
        tracks = list(filter(None, [trace_polyline_crack(pixels, points - origin)]))
    else:
        tracks = track_crack_finding(pixels, PolygonMask([points - origin]))
    return [replace(track, points=track.points + origin) for track in tracks]


def _build_shape_mask(decision: Decision, shape: Shape, image: ImageResult, reader: RegionReader) -> StoredMask:
    tracks = _trace_shape(shape, image, reader) if any(map(is_thin_class, decision.labels)) else []
    if tracks and shape.kind == "line":
        bitmap = _draw_line(tracks[0].points, float(np.median(tracks[0].widths)), image.size)
    else:
        bitmap = _rasterize_shape(shape, image.size)
    return build_stored_mask(bitmap, image.size, encode_tracks(tracks) if tracks else b"")


def store_shape_masks(store: SurveyStore, reader: RegionReader, digests: Collection[str] | None = None) -> None:
    """Store the missing masks of the shapes on the images `digests`, by default on all."""
    drawn = {decision.shape_mask_id: decision for decision in store.read_review(digests).decisions.values()}
    missing_ids = drawn.keys() - {""} - store.read_masks(drawn.keys()).keys()
    pending = sorted((drawn[mask_id] for mask_id in missing_ids), key=lambda decision: decision.digest)
    images = {image.result.digest: image.result for image in store.list_images({entry.digest for entry in pending})}
    for decision in pending:
        if decision.shape and (image := images.get(decision.digest)):
            try:
                store.save_masks({decision.shape_mask_id: _build_shape_mask(decision, decision.shape, image, reader)})
            except UnreadableImageError as error:
                logger.warning("A drawn crack is not measured in %s", error)
