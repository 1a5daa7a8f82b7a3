"""The findings that result from cutting one."""

from typing import Any

import numpy as np

from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.survey.cuts import cut_box, cut_mask
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.records import Decision, FindingPart, Line
from codebrim_tools.survey.results import Survey
from codebrim_tools.system.errors import CodebrimError

_CRACK_MARGIN_PX = 3  # around the mask of a part, since a centerline may lie beside its mask


def _get_key_prefix(item: ReviewItem) -> str:
    return f"{item.id} part "


def list_parts(survey: Survey, number: int) -> list[ReviewItem]:
    """The findings that were cut from finding `number`, or from its parts."""
    image, item = survey.items_by_number[number]
    return [other for other in survey.items[image.name] if other.id.startswith(_get_key_prefix(item))]


def _compute_part_box(survey: Survey, number: int, line: Line) -> tuple[float, ...] | None:
    """The box of the finding's part on the first side of `line`; None if that is empty."""
    image, item = survey.items_by_number[number]
    masks = [survey.get_mask(image, item, label) for label in item.labels]
    if not (masks[0] and all(masks)):
        if line[0] != line[2] and line[1] != line[3] and not all(map(is_thin_class, item.labels)):
            raise CodebrimError(f"finding {number} has a box and no mask; cut it with --x or --y")
        return cut_box(item.xyxy, line)
    bounds = cut_mask(masks[0].bitmap, [line]).xyxy
    if bounds[0] == bounds[2]:
        return None
    margin = _CRACK_MARGIN_PX * any(map(is_thin_class, item.labels))
    limits = (0, 0, *image.size) if item.box and item.box.xyxy == item.xyxy else item.xyxy
    padded = np.add(bounds, np.array([-1, -1, 1, 1]) * margin).reshape(2, 2)
    return cut_box(np.clip(padded, limits[:2], limits[2:]).ravel().tolist(), line)


def build_parts(survey: Survey, number: int, line: Line, signature: dict[str, Any]) -> dict[str, Decision]:
    """The decisions, by key, that accept both parts. They keep the state, element and note, and not the quantity."""
    image, item = survey.items_by_number[number]
    source = item.decision.part.source if item.decision and item.decision.part else item.id
    fields = {name: getattr(item.decision, name) for name in ("note", "condition", "element") if item.decision}
    fields |= {"image": image.name, "digest": image.digest, "status": "accepted", "labels": item.labels} | signature
    decisions = {}
    for index, side in enumerate((line, (*line[2:], *line[:2])), len(list_parts(survey, number))):
        if not (xyxy := _compute_part_box(survey, number, side)):
            bounds = "x {:g} to {:g}, y {:g} to {:g}".format(*item.xyxy[::2], *item.xyxy[1::2])
            raise CodebrimError(f"the cut misses finding {number}; give a line through it, within {bounds}")
        x1, y1, x2, y2 = xyxy
        decisions[f"{_get_key_prefix(item)}{index}"] = Decision(
            xyxy=(x1, y1, x2, y2), part=FindingPart(source, [*item.cuts, side]), **fields
        )
    return decisions
