"""The cover and the summary of a PDF."""

from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageOps
from reportlab.lib.utils import ImageReader

from codebrim_tools.report import condition_tables as tables
from codebrim_tools.report.condition_report import ConditionReport
from codebrim_tools.report.condition_tables import ACCENT_COLOR, STATE_COLORS, STATE_NAMES
from codebrim_tools.report.pdf_layout import BODY, MARGIN, MUTED, PANEL_COLOR, SMALL, SUBHEADING, Document, TextStyle
from codebrim_tools.report.pdf_photos import format_change_counts
from codebrim_tools.system.errors import CodebrimError

_MAX_PRIORITY_COUNT = 8
_CONTENTS_TOP = 250.0


def read_logo(path: Path) -> ImageReader:
    try:
        with Image.open(path) as file:
            logo = ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise CodebrimError(f"{path}: the logo cannot be read; use a PNG or JPEG file") from error
    logo.thumbnail((900, 900))
    return ImageReader(logo)


def draw_cover(document: Document, report: ConditionReport) -> None:
    top = document.page_height - 52
    if report.logo:
        logo = read_logo(report.logo)
        x = document.page_width - MARGIN - 150
        document.canvas.drawImage(logo, x, top - 56, 150, 56, mask="auto", preserveAspectRatio=True, anchor="e")
    firm_style, title_style = TextStyle(13, ACCENT_COLOR, True), TextStyle(24, "#FFFFFF", True)
    document.draw_lines(
        MARGIN, top - 18, document.wrap_text(report.firm, document.width - 165, firm_style, 3), firm_style
    )
    document.fill_rectangle(0, top - 270, document.page_width, 180, ACCENT_COLOR)
    lines = document.wrap_text(report.structure or "Visual inspection", document.width, title_style, 3)
    y = top - 162 + len(lines) * title_style.line_height / 2
    y = document.draw_lines(MARGIN, y, ["CONDITION REPORT"], TextStyle(11, "#B9CCE0", True))
    document.draw_lines(MARGIN, y - 10, lines, title_style)
    y = top - 296
    for name, value in tables.list_report_facts(report):
        if name not in ("Structure", "Firm"):
            document.draw_lines(MARGIN, y, [name], BODY._replace(color=MUTED.color))
            y = document.draw_lines(MARGIN + 120, y, document.wrap_text(value, document.width - 120, BODY, 2), BODY) - 5
            document.draw_rule(y)
            y -= 7
    if unreviewed_count := sum(not item.defect.is_reviewed for item in report.assessment.defects):
        text = f"Not reviewed by an inspector: {unreviewed_count:,} of {len(report.assessment.defects):,} findings."
        document.fill_rectangle(MARGIN, y - 36, document.width, 28, "#FDF3D7")
        document.draw_text(MARGIN + 10, y - 25, text, BODY._replace(is_bold=True))
    document.canvas.doForm("contents")


def define_contents(document: Document) -> None:
    """Call it after the last section."""
    with document.define_form("contents"):
        y = document.draw_lines(MARGIN, _CONTENTS_TOP, ["Contents"], SUBHEADING) - 16
        for heading, page_number in document.sections:
            document.draw_text(MARGIN, y, heading)
            document.draw_text(document.page_width - MARGIN, y, str(page_number), align="right")
            document.draw_rule(y - 6)
            y -= 20


def _add_counts(document: Document, counts: dict[str, int]) -> None:
    pitch = (document.width + 8) / len(counts)
    for index, (name, count) in enumerate(counts.items()):
        x = MARGIN + index * pitch
        document.fill_rectangle(x, document.y - 52, pitch - 8, 52, PANEL_COLOR)
        document.draw_text(x + 9, document.y - 26, f"{count:,}", TextStyle(18, ACCENT_COLOR, True))
        document.draw_text(x + 9, document.y - 42, name, MUTED)
    document.y -= 64


def add_summary(document: Document, report: ConditionReport) -> None:
    defects = report.assessment.defects
    priority_indices = [index for index, item in enumerate(defects) if (item.state or 0) >= 3]
    document.add_section("Summary")
    counts = {"Elements": len(report.assessment.elements), "Photos": len(report.images), "Defects": len(defects)}
    counts["In CS 3 or CS 4"] = len(priority_indices)
    counts["Unreviewed"] = sum(not item.defect.is_reviewed for item in defects)
    _add_counts(document, counts)
    omissions = {
        "Defects in CS 4, which need a structural review": sum(item.state == 4 for item in defects),
        "Defects without a condition state": sum(item.state is None for item in defects),
        "Defects without an element, which are in no quantity": sum(item.element is None for item in defects),
        "Photos without a scale": sum(image.homography is None for image in report.images),
        "Items not inspected": len(tables.build_not_inspected_table(report).rows),
    }
    if text := " ".join(f"{name}:\u00a0{count:,}." for name, count in omissions.items() if count):
        document.add_paragraph(text)
    if report.comparison:
        document.add_paragraph(format_change_counts(report.comparison))
    document.add_subheading("Number of defects by condition state")
    document.add_table(tables.build_summary_table(report))
    if priority_indices:
        worst = sorted((defects[index] for index in priority_indices), key=lambda item: -(item.state or 0))
        suffix = f" (first {_MAX_PRIORITY_COUNT})" if len(worst) > _MAX_PRIORITY_COUNT else ""
        document.add_subheading("Defects in CS 3 or CS 4" + suffix, 100)
        assessment = replace(report.assessment, defects=worst[:_MAX_PRIORITY_COUNT])
        document.add_table(tables.build_defect_table(replace(report, assessment=assessment)))


def add_condition_bars(document: Document, report: ConditionReport) -> None:
    """For each element, a bar of the fraction of its quantity in each state."""
    document.add_subheading(
        "Fraction of each element by condition state", 45 + 15 * min(len(report.assessment.elements), 20)
    )
    left, width = MARGIN + 150, document.width - 150
    for index, (state, color) in enumerate(STATE_COLORS.items()):
        x = left + index * (width - 70) / 4
        document.fill_rectangle(x, document.y - 7, 7, 7, color)
        document.draw_text(
            x + 10, document.y - 6, f"CS {state} {STATE_NAMES[state]}" if state else "Not determined", MUTED
        )
    document.y -= 16
    for condition in report.assessment.elements:
        document.reserve_height(15)
        document.draw_lines(MARGIN, document.y - 1, document.wrap_text(condition.element.id, 142, SMALL, 1), SMALL)
        x = left
        for quantity, color in zip(
            (*condition.quantities, condition.undetermined_quantity), STATE_COLORS.values(), strict=True
        ):
            segment_width = width * quantity / condition.element.total_quantity
            if segment_width:
                document.fill_rectangle(x, document.y - 11, segment_width, 11, color)
            x += segment_width
        document.y -= 15
