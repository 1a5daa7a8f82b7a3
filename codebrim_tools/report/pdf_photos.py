"""The sections of a PDF that show pictures: the photo log, and the comparison with the previous survey."""

from collections import Counter
from dataclasses import replace
from typing import get_args

from codebrim_tools.report import condition_tables as tables
from codebrim_tools.report.condition_report import Change, ChangeSide, ChangeStatus, Comparison, ConditionReport
from codebrim_tools.report.condition_tables import ACCENT_COLOR, STATE_COLORS
from codebrim_tools.report.pdf_layout import MARGIN, MUTED, SMALL, Document, TextStyle
from codebrim_tools.report.pdf_pictures import Overlay, PictureRenderer, Rectangle
from codebrim_tools.report.sizes import format_size
from codebrim_tools.survey.defects import DefectView
from codebrim_tools.survey.units import UnitSystem

_GAP = 14.0
_PICTURE_HEIGHT = 174.0
_CRACK_MARGIN = 6.0
_CAPTION = TextStyle(7.5, ACCENT_COLOR, True)
_CHANGE_COLOR = "#35D0F0"


def _get_frame(document: Document, column_index: int) -> Rectangle:
    width = (document.width - _GAP) / 2
    return Rectangle(MARGIN + column_index * (width + _GAP), document.y - _PICTURE_HEIGHT, width, _PICTURE_HEIGHT)


def _draw_caption(document: Document, frame: Rectangle, title: str, details: str, image_name: str) -> None:
    top = document.draw_lines(frame.x, frame.y - 3, document.wrap_text(title, frame.width, _CAPTION, 1), _CAPTION)
    top = document.draw_lines(frame.x, top, document.wrap_text(details, frame.width, SMALL, 2), SMALL)
    short_name = image_name if len(image_name) < 50 else "…" + image_name[-48:]
    document.draw_lines(frame.x, top, document.wrap_text(short_name, frame.width, MUTED, 1), MUTED)


def collect_overlays(report: ConditionReport) -> dict[str, list[Overlay]]:
    """By image name."""
    overlays: dict[str, list[Overlay]] = {}
    for item in report.assessment.defects:
        for view in item.defect.views:
            overlay = Overlay(view, str(item.defect.number), STATE_COLORS[item.state], not item.defect.is_reviewed)
            overlays.setdefault(view.image, []).append(overlay)
    return overlays


def add_photo_log(document: Document, pictures: PictureRenderer, report: ConditionReport) -> None:
    overlays, row_height = collect_overlays(report), (document.page_height - 124) / 3
    photos = [(number, image) for number, image in enumerate(report.images, 1) if image.name in overlays]
    document.add_section("Photo log", row_height + 90 if photos else 130)
    if photos:
        document.add_paragraph(
            "Each outline has its defect's number and the color of its condition state. A dashed outline is unreviewed."
            " A square marks where a crack is widest. Under perspective, a scale bar is true only where it is drawn.",
            MUTED,
        )
    for start in range(0, len(photos), 2):
        document.reserve_height(row_height)
        for column_index, (number, image) in enumerate(photos[start : start + 2]):
            frame, element = _get_frame(document, column_index), report.assessment.image_elements.get(image.name)
            pictures.draw_picture(image, frame, overlays[image.name])
            scale = "No scale" if image.homography is None else f"Scale: {image.scale_source or 'given'}"
            details = [scale]
            for name, is_dashed in (("Reviewed", False), ("Unreviewed", True)):
                if labels := [item.label for item in overlays[image.name] if item.is_dashed == is_dashed]:
                    details.append(f"{name}: {', '.join(labels)}")
            title = f"Photo {number}" + (f" · {element}" if element else "")
            _draw_caption(document, frame, title, ". ".join(details), image.name)
        document.y -= row_height
    document.add_subheading("Index of all photos", 100)
    document.add_table(tables.build_photo_table(report))


def _compute_width_fraction(side: ChangeSide, aspect_ratio: float) -> float:
    """The fraction of the image's width that shows the defect with its surroundings."""
    x1, y1, x2, y2 = side.view.xyxy
    return max(1.4 * max(x2 - x1, (y2 - y1) * aspect_ratio) / side.image.size[0], 1 / 3)


def _compute_window(side: ChangeSide, change: Change, aspect_ratio: float) -> Rectangle:
    """Centered on the defect and inside the image. Both sides of `change` are magnified equally."""
    (x1, y1, x2, y2), (image_width, image_height) = side.view.xyxy, side.image.size
    sides = filter(None, (change.previous, change.current))
    width = image_width * max(_compute_width_fraction(other, aspect_ratio) for other in sides)
    width, height = min(width, image_width), min(width / aspect_ratio, image_height)
    x = min(max((x1 + x2 - width) / 2, 0), image_width - width)
    return Rectangle(x, min(max((y1 + y2 - height) / 2, 0), image_height - height), width, height)


def _widen_outline(view: DefectView, margin_px: float) -> DefectView:
    """A crack's outline at a distance from it, so that the line does not hide the crack."""
    import shapely

    if not (lines := [line for line in view.centerlines if len(line) > 1]):
        return view
    polygons = shapely.get_parts(shapely.MultiLineString(lines).buffer(margin_px))
    return replace(view, outlines=list(map(shapely.get_coordinates, shapely.get_exterior_ring(polygons))))


def format_change_counts(comparison: Comparison) -> str:
    counts = Counter(change.status for change in comparison.changes)
    text = ", ".join(f"{counts[status]:,} {status}" for status in get_args(ChangeStatus))
    return f"Compared with the previous survey ({comparison.previous_name}): {text}."


def add_comparison(document: Document, pictures: PictureRenderer, comparison: Comparison, units: UnitSystem) -> None:
    document.add_section("Changes since the previous survey", 170)
    document.add_paragraph(format_change_counts(comparison))
    document.add_paragraph("A defect has grown if its size increased by more than the uncertainty.", MUTED)
    document.add_table(tables.build_change_table(comparison.changes, units))
    for change in tables.sort_changes(comparison.changes):
        if change.status in ("unchanged", "not photographed"):
            continue
        title = f"{change.status.capitalize()}: {', '.join(change.labels)}"
        document.add_subheading(title, _PICTURE_HEIGHT + 65)
        for column_index, (survey, side) in enumerate((("Previous", change.previous), ("Current", change.current))):
            frame = _get_frame(document, column_index)
            if side is None:
                pictures.draw_placeholder(frame, f"{survey} survey: no photo of this location")
                continue
            window = _compute_window(side, change, frame.width / frame.height)
            view = _widen_outline(side.view, _CRACK_MARGIN * window.width / frame.width)
            overlay = Overlay(view, str(side.number or ""), _CHANGE_COLOR, side.number is None)
            pictures.draw_picture(side.image, frame, [overlay], window)
            title = f"{survey} survey · " + (f"defect {side.number}" if side.number else "no finding")
            _draw_caption(document, frame, title, format_size(side.size, units) if side.size else "", side.image.name)
        document.y -= _PICTURE_HEIGHT + 40
