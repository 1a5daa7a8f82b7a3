"""The defects of a survey: its listed findings, with those that are merged counted once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from codebrim_tools.measurement.registration import Registration
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.survey.defects import Defect, DefectView
from codebrim_tools.survey.elements import Element, assign_images
from codebrim_tools.survey.merged_sizes import MeasuredView, MergedSize, Transforms, merge_sizes
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.units import UNITS
from codebrim_tools.system.errors import CodebrimError, format_name_list

_MAX_SCALE_RATIO = 1.25


def assign_survey_images(survey: Survey) -> dict[str, str]:
    """The element id of each assessed image that has one."""
    table = survey.review.element_table
    return assign_images([image.name for image in survey.assessed_images], table.elements, table.assignments)


def _get_latest_value(survey: Survey, numbers: Collection[int], field: str) -> Any:
    """The value of a `Decision` field that was given last for any of `numbers`, or None."""
    decisions = filter(None, (survey.items_by_number[number][1].decision for number in sorted(numbers)))
    values = (getattr(decision, field) for decision in sorted(decisions, key=lambda decision: -decision.time))
    return next((value for value in values if value is not None), None)


def find_group_element(survey: Survey, numbers: Collection[int], image_elements: Mapping[str, str]) -> Element | None:
    """The inspector's choice for merged findings, else the element of the first one's image that has one."""
    image_ids = filter(None, (image_elements.get(survey.items_by_number[number][0].name) for number in sorted(numbers)))
    element_id = _get_latest_value(survey, numbers, "element") or next(image_ids, None)
    element = next((element for element in survey.review.element_table.elements if element.id == element_id), None)
    if element_id and not element:
        fix = f"add it, or change it with `codebrim assess DIR {min(numbers)} --element`"
        raise CodebrimError(f"finding {min(numbers)}: element {element_id!r} is not in the element table; {fix}")
    return element


def _get_quantity(survey: Survey, numbers: Collection[int], element: Element | None) -> float | None:
    """The inspector's quantity, converted to the unit that `element` has now."""
    if not element or not (entry := _get_latest_value(survey, numbers, "quantity")):
        return None
    quantity, unit = entry
    if UNITS[unit].dimension != UNITS[element.unit].dimension:
        raise CodebrimError(
            f"finding {min(numbers)}: its quantity is in {unit}, and {element.id} is in {element.unit}; "
            f"give it again with `codebrim assess DIR {min(numbers)} --quantity`"
        )
    return float(quantity * (UNITS[unit].factor / UNITS[element.unit].factor))


def build_view(survey: Survey, number: int) -> DefectView:
    image, item = survey.items_by_number[number]
    masks = [survey.get_mask(image, item, label) for label in item.labels]
    measurements, scale = [survey.measurements[number, label] for label in item.labels], survey.get_scale(image)
    crack = next((entry for entry in measurements if entry.centerlines), measurements[0])
    return DefectView(
        image.name,
        item.xyxy,
        [np.reshape(contour, (-1, 2)) + 0.5 for contour in masks[0].outline] if masks[0] and all(masks) else [],
        [np.reshape(line, (-1, 2)) for line in crack.centerlines],
        scale.matrix if scale and all(entry.millimeters for entry in measurements) else None,
        crack.max_width_position,
        crack.orientation_degrees,
    )


def _measure_defect(survey: Survey, views: Mapping[int, DefectView], transforms: Transforms) -> MergedSize:
    """`views` are by finding number. A crack and a region are measured separately."""
    groups: dict[bool, dict[int, MeasuredView]] = {True: {}, False: {}}
    for number, view in views.items():
        image, item = survey.items_by_number[number]
        for label in item.labels:
            is_thin = is_thin_class(label)
            groups[is_thin][number] = MeasuredView(view, image.size, survey.measurements[number, label], is_thin)
    crack, *others = (merge_sizes(list(group.values()), transforms) for group in groups.values() if group)
    if not others:
        return crack
    area = others[0]
    if crack.size.unit != area.size.unit:
        return crack if crack.size.unit == "mm" else area
    widths = {name: getattr(crack.size, name) for name in ("length", "width", "median_width", "width_uncertainty")}
    frame_views = max(crack.frame_views, area.frame_views, key=len)
    is_complete, scale_ratio = crack.is_complete and area.is_complete, max(crack.scale_ratio, area.scale_ratio)
    return MergedSize(replace(area.size, **widths), frame_views, is_complete, scale_ratio)


def build_defects(
    survey: Survey, registrations: Sequence[Registration], image_elements: Mapping[str, str]
) -> list[Defect]:
    """A defect has the lowest number of its findings. `registrations` index `survey.assessed_images`."""
    transforms: dict[str, dict[str, Array]] = {image.name: {} for image in survey.assessed_images}
    for registration in registrations:
        first, second = (survey.assessed_images[index].name for index in (registration.first, registration.second))
        transforms[first][second], transforms[second][first] = registration.matrix, np.linalg.inv(registration.matrix)
    defects = []
    for numbers in sorted(map(sorted, set(survey.groups.values()))):
        items = [survey.items_by_number[number][1] for number in numbers]
        element = find_group_element(survey, numbers, image_elements)
        notes = [item.decision.note for item in items if item.decision and item.decision.note]
        if numbers[1:]:
            status = "" if survey.is_merge_confirmed(numbers[0]) else " (proposed, not confirmed)"
            notes.append(f"merged with no. {format_name_list(list(map(str, numbers[1:])), 20)}{status}")
        views = {number: build_view(survey, number) for number in numbers}
        merged = _measure_defect(survey, views, transforms)
        if not merged.is_complete:
            notes.append("its photos could not all be registered, so its size is a lower bound")
        if merged.scale_ratio > _MAX_SCALE_RATIO:
            notes.append(f"the scales of its photos disagree by a factor of {merged.scale_ratio:.2g}: check them")
        defect = Defect(
            number=numbers[0],
            labels=list(dict.fromkeys(label for item in items for label in item.labels)),
            views=list(views.values()),
            frame_views=merged.frame_views,
            size=merged.size,
            element_id=element.id if element else None,
            inspector_state=_get_latest_value(survey, numbers, "condition"),
            inspector_quantity=_get_quantity(survey, numbers, element),
            is_reviewed=any(item.status == "accepted" for item in items),
            note="; ".join(dict.fromkeys(notes)),
        )
        defects.append(defect)
    return defects
