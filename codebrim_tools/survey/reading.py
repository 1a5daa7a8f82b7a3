"""Reading a whole survey from its store, with the measurements of its findings."""

from dataclasses import replace

import msgspec

from codebrim_tools import __version__
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.survey.drawn_cracks import trace_drawn_cracks
from codebrim_tools.survey.measurements import measure_finding
from codebrim_tools.survey.records import FindingMeasurement
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.store import SurveyStore


def read_survey(store: SurveyStore) -> Survey:
    """Measures the findings whose mask, box or scale has changed, and caches the results in `store`."""
    proposals = store.get_setting("merge_proposals", [])
    survey = Survey(store.read_record(), store.read_review(), store.read_masks(), merge_proposals=proposals)
    cached, current, measurements = store.read_cache("measurement", FindingMeasurement), {}, {}
    drawn_tracks = trace_drawn_cracks(store, survey)
    for image in survey.record.photos:
        scale = survey.get_scale(image)
        for item in survey.items[image.name]:
            box, tracks = item.box, drawn_tracks.get(item.number, b"")
            is_edited = bool(box and box.xyxy != item.xyxy)
            mask_inputs = (box.mask, list(box.labels)) if box and box.mask in survey.masks else None
            shape_id = item.shape_decision.shape_mask_id if item.shape_decision else ""
            for label in item.labels:
                inputs = __version__, image.digest, item.xyxy, mask_inputs, is_thin_class(label), is_edited, scale
                key = compute_digest(
                    msgspec.msgpack.encode((inputs, item.cuts, tracks, shape_id, shape_id in survey.masks))
                )
                current[key] = measurements[item.number, label] = cached.get(key) or measure_finding(
                    item, survey.get_mask(image, item, label), is_thin_class(label), scale, tracks
                )
    if current.keys() != cached.keys():
        store.replace_cache("measurement", current)
    return replace(survey, measurements=measurements)
