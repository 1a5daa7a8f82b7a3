"""The quantity of each element in each condition state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.survey.conditions import ConditionLimits, Suggestion, suggest_state
from codebrim_tools.survey.defects import Defect
from codebrim_tools.survey.elements import STATES, Element
from codebrim_tools.survey.units import UNITS
from codebrim_tools.system.errors import CodebrimError, format_name_list


@dataclass(frozen=True)
class AssessedDefect:
    defect: Defect
    element: Element | None
    suggestion: Suggestion
    quantity: float | None = None  # in its element's unit; None if it is unknown
    counted_quantity: float | None = None  # `quantity` without overlaps, and within the element's total

    @property
    def state(self) -> int | None:
        return self.defect.inspector_state or self.suggestion.state


@dataclass(frozen=True)
class ElementCondition:
    """`quantities` and `undetermined_quantity` add up to the element's total, and are in its unit."""

    element: Element
    quantities: tuple[float, ...]  # in states 1 to 4
    undetermined_quantity: float  # the remainder, if it cannot be attributed to state 1
    image_count: int
    defect_count: int
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Assessment:
    elements: Sequence[ElementCondition]
    defects: Sequence[AssessedDefect]  # by number
    limits: ConditionLimits
    image_elements: Mapping[str, str]


def _compute_area(defect: Defect, limits: ConditionLimits) -> float | None:
    """In mm²."""
    size = defect.size
    length = size.extent if size.length is None else size.length
    strip_area = None if length is None else length * limits.crack_strip_width_mm
    areas = [strip_area if is_thin_class(label) else size.area for label in defect.labels]
    return max((area for area in areas if area is not None), default=None) if size.unit == "mm" else None


def _measure_quantities(
    element: Element, defects: list[AssessedDefect], limits: ConditionLimits
) -> list[tuple[float | None, float]]:
    """For each of `defects`, which are in order of precedence: its quantity, and the fraction counted before it."""
    from codebrim_tools.survey.footprints import Coverage

    unit, coverage = UNITS[element.unit], Coverage(element, limits)
    results: list[tuple[float | None, float]] = []
    for index, defect in enumerate(item.defect for item in defects):
        quantity: float | None = 1.0
        overlap = float(index > 0)
        if unit.dimension != "each":
            footprints = coverage.build_footprints(defect)
            if unit.dimension == "area":
                quantity = _compute_area(defect, limits)
            else:
                lengths = [footprints[view.image].area for view in defect.views if view.homography is not None]
                if defect.frame_views:
                    lengths.append(coverage.build_frame_footprint(defect).area)
                quantity = max(lengths, default=None)
            is_known = quantity is not None or defect.inspector_quantity is not None
            overlap = coverage.add_footprints(defect, footprints) if is_known else 0
        if defect.inspector_quantity is not None:
            results.append((defect.inspector_quantity, 0))
        else:
            results.append((None if quantity is None else quantity / unit.factor, overlap))
    return results


def _assess_element(
    element: Element, defects: list[AssessedDefect], image_count: int, limits: ConditionLimits
) -> tuple[ElementCondition, list[AssessedDefect]]:
    defects = sorted(
        defects, key=lambda item: (-(item.state or 0), item.defect.inspector_quantity is None, item.defect.number)
    )
    quantities, remainder, excess = dict.fromkeys(STATES, 0.0), element.total_quantity, 0.0
    assessed, incomplete, remarks = [], [], []
    reserved = sum(item.defect.inspector_quantity or 0 for item in defects if item.state)
    for item, (quantity, overlap) in zip(defects, _measure_quantities(element, defects, limits), strict=True):
        counted = None
        if item.state and quantity is not None:
            reserved -= item.defect.inspector_quantity or 0
            available = max(remainder - reserved, 0) if item.defect.inspector_quantity is None else remainder
            counted = min(quantity * (1 - overlap), available)
            excess += (quantity * (1 - overlap) - counted) * (item.state > 1)
            quantities[item.state] += counted
            remainder -= counted
        elif item.state != 1:
            incomplete.append(item.defect.number)
        assessed.append(replace(item, quantity=quantity, counted_quantity=counted))

    undetermined = 0.0
    if not image_count and not defects:
        undetermined, remarks = remainder, ["not photographed"]
    elif incomplete:
        undetermined = remainder
        remarks.append(f"no state or no quantity for defects {format_name_list(list(map(str, sorted(incomplete))))}")
    elif UNITS[element.unit].dimension == "each":
        # A defect in another image may be on another of the element's members.
        damaged = [item for item in assessed if item.state != 1]
        images = {item.defect.views[0].image for item in damaged if not item.counted_quantity}
        images -= {view.image for item in damaged if item.counted_quantity for view in item.defect.views}
        if undetermined := min(remainder, len(images)):
            remarks.append("the defects may be on different members: list each member as an element")
    if excess > 1e-9 * element.total_quantity:
        remarks.append("the defects exceed the total quantity: check the scale and the merges")
    quantities[1] += remainder - undetermined
    totals = tuple(quantities.values())
    if element.inspector_quantities:
        totals, undetermined, remarks = element.inspector_quantities, 0, ["quantities given by the inspector"]
    return ElementCondition(element, totals, undetermined, image_count, len(defects), tuple(remarks)), assessed


def _validate_defect(defect: Defect, elements: Mapping[str, Element]) -> None:
    if defect.element_id and defect.element_id not in elements:
        raise CodebrimError(
            f"finding {defect.number}: element {defect.element_id!r} is not in the element table; add it"
        )
    if defect.inspector_state not in (None, *STATES):
        raise CodebrimError(f"finding {defect.number}: state {defect.inspector_state} is unknown; use 1 to 4")
    if not 0 <= (defect.inspector_quantity or 0) < float("inf"):
        raise CodebrimError(f"finding {defect.number}: quantity {defect.inspector_quantity:g} must be 0 or more")


def assess_conditions(
    elements: Sequence[Element], defects: Sequence[Defect], image_elements: Mapping[str, str], limits: ConditionLimits
) -> Assessment:
    """`image_elements` is the result of `assign_images` for the inspected images.

    A defect without an `element_id` belongs to the element of its first assigned image.
    """
    elements_by_id = {element.id: element for element in elements}
    groups: dict[str, list[AssessedDefect]] = {}
    for defect in defects:
        _validate_defect(defect, elements_by_id)
        image_ids = (image_elements[view.image] for view in defect.views if view.image in image_elements)
        element_id = defect.element_id or next(image_ids, "")
        element = elements_by_id[element_id] if element_id else None
        suggestion = suggest_state(defect, element.material if element else None, limits)
        groups.setdefault(element_id, []).append(AssessedDefect(defect, element, suggestion))
    conditions, assessed, image_counts = [], groups.get("", []), Counter(image_elements.values())
    for element in elements:
        condition, items = _assess_element(element, groups.get(element.id, []), image_counts[element.id], limits)
        conditions.append(condition)
        assessed += items
    return Assessment(conditions, sorted(assessed, key=lambda item: item.defect.number), limits, image_elements)
