"""Tracing the cracks that an inspector has drawn as boxes. The tracks are stored, so an original is read once."""

from dataclasses import replace

import msgspec
import numpy as np

from codebrim_tools.measurement.box_tracing import trace_box_crack
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.measurements import encode_tracks
from codebrim_tools.survey.records import Corners, ImageResult
from codebrim_tools.survey.regions import RegionReader
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_readable_images

_CACHE_KIND = "drawn_crack_tracks"
_MARGIN_PX = 128  # of surface around a box, for the background of its crack


def _is_drawn_crack(survey: Survey, image: ImageResult, item: ReviewItem) -> bool:
    """Whether an inspector has drawn, resized or relabelled `item` as a crack, and no mask or shape describes it."""
    if not (item.decision and item.listed and (label := next(filter(is_thin_class, item.labels), None))):
        return False
    if item.shape_decision:
        return False
    is_detected = item.box and item.box.xyxy == item.xyxy and any(map(is_thin_class, item.box.labels))
    return not is_detected and not survey.get_mask(image, item, label)


def _format_key(image: ImageResult, item: ReviewItem) -> str:
    return msgspec.json.encode((image.digest, item.xyxy)).decode()


def _trace_box(reader: RegionReader, image: ImageResult, xyxy: Corners) -> bytes:
    """The encoded track; empty if the box holds no dark line."""
    left, top = origin = np.maximum(np.subtract(xyxy[:2], _MARGIN_PX), 0).astype(int).tolist()
    right, bottom = np.minimum(np.add(xyxy[2:], _MARGIN_PX), image.size).astype(int).tolist()
    pixels = np.ascontiguousarray(reader.read_region(image, (left, top, right, bottom)))
    track = trace_box_crack(pixels, np.subtract(xyxy, origin * 2).tolist())
    return encode_tracks([replace(track, points=track.points + origin)]) if track else b""


def trace_drawn_cracks(store: SurveyStore, survey: Survey) -> dict[int, bytes]:
    """The encoded tracks of each drawn crack whose box holds a dark line, by finding number."""
    drawn = [(image, item) for image, item in survey.items_by_number.values() if _is_drawn_crack(survey, image, item)]
    tracks, issues = store.read_cache(_CACHE_KIND, bytes), IssueLog()
    pending: dict[str, list[tuple[ImageResult, ReviewItem]]] = {}
    for image, item in drawn:
        if _format_key(image, item) not in tracks:
            pending.setdefault(image.digest, []).append((image, item))

    def trace_image(entries: list[tuple[ImageResult, ReviewItem]]) -> dict[str, bytes]:
        reader = RegionReader(store.directory)
        return {_format_key(image, item): _trace_box(reader, image, item.xyxy) for image, item in entries}

    if pending:
        for _, traced in map_readable_images(trace_image, list(pending.values()), "tracing cracks", issues):
            tracks |= traced
        store.replace_cache(_CACHE_KIND, tracks)
    for message in issues["unreadable"]:
        logger.warning("A drawn crack is not measured in %s", message)
    return {item.number: content for image, item in drawn if (content := tracks.get(_format_key(image, item)))}
