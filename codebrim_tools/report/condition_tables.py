"""The tables of a condition report, in its unit system. The PDF and the workbook show the same ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

from codebrim_tools.report.condition_report import Change, ChangeSide, ChangeStatus, ConditionReport
from codebrim_tools.report.sizes import convert_size, format_length, format_size, list_size_headings
from codebrim_tools.survey.conditions import ConditionRule
from codebrim_tools.survey.elements import STATES
from codebrim_tools.survey.quantities import AssessedDefect
from codebrim_tools.survey.units import UnitSystem, convert_quantity, get_system_unit

Cell = str | int | float | None
STATE_NAMES = {1: "Good", 2: "Fair", 3: "Poor", 4: "Severe"}
STATE_COLORS = {1: "#5FA873", 2: "#F2C94C", 3: "#F08A3C", 4: "#E0524A", None: "#C3C9D0"}
ACCENT_COLOR = "#1D3A57"


class Column(NamedTuple):
    heading: str
    pdf_width: float = 0  # relative; 0 omits the column from the PDF
    is_numeric: bool = False
    is_state: bool = False
    in_workbook: bool = True


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    has_remarks: bool = False  # the last column, which the PDF prints on a line below its row


def _join_texts(*texts: str) -> str:
    return "; ".join(filter(None, texts))


def build_summary_table(report: ConditionReport) -> Table:
    groups: dict[str, list[AssessedDefect]] = {}
    for item in report.assessment.defects:
        groups.setdefault(", ".join(sorted(item.defect.labels)), []).append(item)
    rows: list[list[Cell]] = []
    for name, items in [*sorted(groups.items()), ("All defects", list(report.assessment.defects))]:
        counts, unreviewed = Counter(item.state for item in items), sum(not item.defect.is_reviewed for item in items)
        rows.append([name, *(counts[state] for state in (*STATES, None)), len(items), unreviewed])
    columns = [Column("Defect", 3), *(Column(f"CS {state}", 1, True) for state in STATES)]
    columns += [Column("No state", 1.2, True), Column("Total", 1, True), Column("Unreviewed", 1.5, True)]
    return Table("Summary", columns, rows)


def build_element_table(report: ConditionReport, decimals: int | None = None) -> Table:
    """With `decimals`, the largest quantity absorbs the rounding error, so that the printed row adds up."""
    columns = [Column("No.", 0.9), Column("Element", 2.4), Column("Material", 1.7), Column("Unit", 0.8)]
    columns += [Column(heading, 1.3, True) for heading in ("Total", "CS 1", "CS 2", "CS 3", "CS 4")]
    columns += [Column("Not determined", 1.7, True), Column("Photos"), Column("Defects"), Column("Remarks")]
    rows: list[list[Cell]] = []
    for condition in report.assessment.elements:
        element, unit = condition.element, get_system_unit(condition.element.unit, report.units)
        quantities = (element.total_quantity, *condition.quantities, condition.undetermined_quantity)
        total, *parts = (float(convert_quantity(quantity, element.unit, report.units) or 0) for quantity in quantities)
        if decimals is not None:
            largest = parts.index(max(parts))
            rounding_error = round(total, decimals) - sum(round(part, decimals) for part in parts)
            parts[largest] = round(parts[largest], decimals) + rounding_error
        row: list[Cell] = [element.number, element.name, element.material, unit]
        row += [int(value) if unit == "each" and value.is_integer() else value for value in (total, *parts)]
        if condition.undetermined_quantity:  # 0 in a state would claim that it was measured
            row[-5:] = [value or None for value in row[-5:]]
        else:
            row[-1] = None
        rows.append([*row, condition.image_count, condition.defect_count, _join_texts(*condition.remarks)])
    return Table("Elements", columns, rows, has_remarks=True)


def _describe_state(item: AssessedDefect) -> str:
    if item.defect.inspector_state:
        return ""
    remarks = item.suggestion.remarks
    if states := item.suggestion.possible_states:
        remarks = (f"the uncertainty does not separate CS {states[0]} from CS {states[1]}", *remarks)
    return _join_texts(*remarks)


def get_image_numbers(report: ConditionReport) -> dict[str, int]:
    return {image.name: number for number, image in enumerate(report.images, 1)}


def build_defect_table(report: ConditionReport) -> Table:
    columns = [Column("No.", 1, True), Column("Defect", 2.1), Column("Code", 0.9), Column("Element", 2.1)]
    columns += [Column("Photo", 1.05, in_workbook=False), Column("Images"), Column("Size", 3.5, in_workbook=False)]
    columns += [Column(heading) for heading in list_size_headings(report.units)]
    columns += [
        Column("Orientation (°)"),
        Column("Measured from"),
        Column("CS", 0.7, is_state=True),
        Column("State by", 1.55),
    ]
    columns += [
        Column("Suggested CS"),
        Column("Quantity"),
        Column("Counted quantity", 1.45, True),
        Column("Unit", 0.85),
    ]
    columns += [Column("Quantity by"), Column("Review", 1.9), Column("Remarks")]
    image_numbers = get_image_numbers(report)
    rows: list[list[Cell]] = []
    for item in report.assessment.defects:
        defect, element = item.defect, item.element
        images = list(dict.fromkeys(view.image for view in defect.views))
        row: list[Cell] = [defect.number, ", ".join(defect.labels), ", ".join(item.suggestion.codes)]
        row += [element.id if element else "unassigned"]
        row += [", ".join(str(image_numbers[name]) for name in images), "; ".join(images)]
        row += [format_size(defect.size, report.units), *convert_size(defect.size, report.units)]
        row += [defect.views[0].orientation_degrees, defect.size.measured_from, item.state]
        row += ["inspector" if defect.inspector_state else "suggested" if item.state else None, item.suggestion.state]
        if element and item.quantity is not None:
            row += [convert_quantity(q, element.unit, report.units) for q in (item.quantity, item.counted_quantity)]
            row += [get_system_unit(element.unit, report.units)]
            row += ["suggested" if defect.inspector_quantity is None else "inspector"]
        else:
            row += [None] * 4
        row += ["reviewed" if defect.is_reviewed else "UNREVIEWED", _join_texts(defect.note, _describe_state(item))]
        rows.append(row)
    return Table("Defects", columns, rows, has_remarks=True)


def sort_changes(changes: Sequence[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: get_args(ChangeStatus).index(change.status))


def build_change_table(changes: Sequence[Change], units: UnitSystem) -> Table:
    def list_cells(side: ChangeSide | None) -> list[Cell]:
        size = side.size if side else None
        cells: list[Cell] = [side.number, side.image.name] if side else [None, None]
        return [*cells, format_size(size, units) if size else None, *convert_size(size, units)]

    columns = [Column("Change", 1.6), Column("Defect", 1.8)]
    for survey in ("Previous", "Current"):
        columns += [Column(f"{survey} no.", 1.3, True), Column(f"{survey} image")]
        columns += [Column(f"{survey} size", 3, in_workbook=False)]
        columns += [Column(f"{survey} {heading.lower()}") for heading in list_size_headings(units)]
    rows: list[list[Cell]] = [
        [item.status, ", ".join(item.labels), *list_cells(item.previous), *list_cells(item.current), item.remark]
        for item in sort_changes(changes)
    ]
    return Table("Changes", [*columns, Column("Remarks")], rows, has_remarks=True)


def build_photo_table(report: ConditionReport) -> Table:
    numbers: dict[str, list[str]] = {}
    for item in report.assessment.defects:
        for name in {view.image for view in item.defect.views}:
            numbers.setdefault(name, []).append(str(item.defect.number))
    columns = [Column("Photo", 0.8, True), Column("Image", 4), Column("Element", 2.5), Column("Taken", 2)]
    columns += [Column("Scale source", 1.7), Column("Defects", 1.7), Column("Quality issues")]
    rows: list[list[Cell]] = []
    for number, image in enumerate(report.images, 1):
        scale = "no scale" if image.homography is None else image.scale_source
        row: list[Cell] = [number, image.name, report.assessment.image_elements.get(image.name), image.taken, scale]
        rows.append([*row, ", ".join(numbers.get(image.name, [])), ", ".join(image.quality_issues)])
    return Table("Photos", columns, rows, has_remarks=True)


def build_not_inspected_table(report: ConditionReport) -> Table:
    elements = [item for item in report.assessment.elements if not item.image_count and not item.defect_count]
    rows = [*((f"Element {item.element.id}", "not photographed") for item in elements), *report.not_inspected]
    return Table("Not inspected", [Column("Item", 1), Column("Cause", 1)], rows)


def _describe_rule(rule: ConditionRule, units: UnitSystem) -> str:
    texts = [f"at least CS {rule.min_state}" if rule.min_state > 1 else ""]
    for text, limit in (("CS 2 from", rule.state_2_from_mm), ("CS 3 above", rule.state_3_above_mm)):
        texts.append(f"{text} {format_length(limit, units)} {rule.measure}" if limit else "")
    return _join_texts(*texts)


def build_limit_table(report: ConditionReport) -> Table:
    columns = [Column("Code", 0.7), Column("Defect", 2), Column("Material", 2), Column("Suggested state", 4.6)]
    rows = [
        [rule.code, rule.name, ", ".join(rule.materials) or "all", _describe_rule(rule, report.units)]
        for rule in report.assessment.limits.rules
    ]
    return Table("Limits", columns, rows)


def list_report_facts(report: ConditionReport) -> list[tuple[str, str]]:
    facts = [("Structure", report.structure), ("Inspection date", report.date), ("Inspector", report.inspector)]
    facts += [("Firm", report.firm), ("Compared with", report.comparison.previous_name if report.comparison else "")]
    return [(name, value) for name, value in facts if value] + [("Units", "US" if report.units == "us" else "Metric")]


def list_method_paragraphs(report: ConditionReport) -> list[str]:
    limits = report.assessment.limits
    return [
        *report.method,
        "Only surfaces that are visible in the photos were assessed. A photo shows neither depth, section loss nor "
        "delamination, so a suggested condition state (CS) is a lower bound. Crack spacing is not assessed. Only the "
        "inspector gives CS 4, and the inspector's state and quantity replace the suggestions.",
        "Sizes assume a flat surface at the photo's scale. Without a scale they are in pixels (px), and no state is "
        "suggested from size. The width of a crack is its robust maximum. A size marked (box) is that of the bounding "
        "box, which can exceed the defect's.",
        "A defect that was merged across photos counts once. Where defects overlap in a photo, the overlap counts "
        "once, at the worst state. On an element measured by area, a crack counts as a strip "
        f"{format_length(limits.crack_strip_width_mm, report.units)} wide. On one measured by length, a defect counts "
        f"for the length of element that it spans, and at least {format_length(limits.min_length_mm, report.units)}. "
        "The remainder of a photographed element is in CS 1, including parts that no photo shows. It is not determined "
        "if one of the element's defects lacks a state or a quantity. Unreviewed findings are included.",
        f"Source of the limits: {limits.source}.",
    ]
