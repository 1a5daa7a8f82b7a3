"""Pictures in a PDF, with vector overlays and scale bars."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from codebrim_tools.report.condition_report import ReportImage
from codebrim_tools.report.pdf_layout import MUTED, PANEL_COLOR, Document, TextStyle, format_color
from codebrim_tools.survey.defects import DefectView
from codebrim_tools.survey.footprints import project_points
from codebrim_tools.survey.units import MM_PER_INCH, UnitSystem

# reportlab holds about three copies of all pictures while it saves.
_MAX_TOTAL_BYTES = 120_000_000
_MAX_PICTURE_BYTES = 400_000
_LABEL = TextStyle(6, "#000000", True)
_BAR_LENGTHS_MM = {
    "metric": {
        step * 10**power: f"{step * 10 ** (power % 3)} {'mm' if power < 3 else 'm'}"
        for power in range(6)
        for step in (1, 2, 5)
    },
    "us": {inches * MM_PER_INCH: f"{inches} in" for inches in (0.05, 0.1, 0.25, 0.5, 1, 2, 3, 6)}
    | {feet * 12 * MM_PER_INCH: f"{feet} ft" for feet in (1, 2, 5, 10, 20, 50, 100, 200, 500)},
}


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Overlay(NamedTuple):
    view: DefectView
    label: str
    color: str
    is_dashed: bool = False


def _compress_jpeg(content: bytes, max_bytes: int) -> bytes:
    while len(content) > max_bytes:
        picture, buffer = Image.open(io.BytesIO(content)), io.BytesIO()
        # At a half or a quarter, the decoder reduces the size itself, which is several times faster.
        factor = 2 if len(content) < 8 * max_bytes else 4
        picture.thumbnail((max(picture.size) // factor,) * 2, reducing_gap=1)
        picture.save(buffer, "JPEG", quality=75)
        content = buffer.getvalue()
    return content


class PictureRenderer:
    """Loads each picture once. reportlab embeds a JPEG without decoding it only if it is given as a file."""

    def __init__(self, document: Document, units: UnitSystem, temporary_directory: Path, picture_count: int) -> None:
        self._document, self._units, self._directory = document, units, temporary_directory
        self._max_bytes = min(max(_MAX_TOTAL_BYTES // max(picture_count, 1), 10_000), _MAX_PICTURE_BYTES)
        self._paths: dict[ReportImage, Path | None] = {}

    def _load_picture(self, image: ReportImage) -> Path | None:
        if image not in self._paths:
            path = self._directory / f"{len(self._paths)}.jpg"
            if content := image.load_jpeg():
                path.write_bytes(_compress_jpeg(content, self._max_bytes))
            self._paths[image] = path if content else None
        return self._paths[image]

    def draw_placeholder(self, frame: Rectangle, text: str) -> None:
        self._document.fill_rectangle(*frame, PANEL_COLOR)
        self._document.draw_text(frame.x + frame.width / 2, frame.y + frame.height / 2, text, MUTED, "center")

    def draw_picture(
        self, image: ReportImage, frame: Rectangle, overlays: Sequence[Overlay], window: Rectangle | None = None
    ) -> None:
        """Fit `window`, in pixels from the top left and by default the whole image, into `frame`."""
        path, canvas = self._load_picture(image), self._document.canvas
        self.draw_placeholder(frame, "" if path else "Picture not available")
        if path is None:
            return
        window = window or Rectangle(0, 0, *image.size)
        zoom = min(frame.width / window.width, frame.height / window.height)
        width, height = window.width * zoom, window.height * zoom
        area = Rectangle(frame.x + (frame.width - width) / 2, frame.y + (frame.height - height) / 2, width, height)
        left, top = area.x - window.x * zoom, area.y + height + window.y * zoom
        canvas.saveState()
        clip = canvas.beginPath()
        clip.rect(*area)
        canvas.clipPath(clip, stroke=0)
        canvas.drawImage(str(path), left, top - image.size[1] * zoom, image.size[0] * zoom, image.size[1] * zoom)
        canvas.setLineJoin(1)
        canvas.setLineWidth(0.8)
        for overlay in overlays:
            self._draw_outline(overlay, left, top, zoom)
        if image.homography is not None:
            self._draw_scale_bar(image, window, area)
        label_boxes: list[Rectangle] = []
        for overlay in overlays:
            if overlay.label:
                vertices = np.concatenate(overlay.view.list_outlines())
                x, y = (vertices[vertices[:, 1].argmin()] * (zoom, -zoom) + (left, top + 2)).tolist()
                label_boxes.append(self._draw_label(overlay, x, y, area, label_boxes))
        canvas.restoreState()

    def _draw_outline(self, overlay: Overlay, left: float, top: float, zoom: float) -> None:
        import cv2

        canvas, operators = self._document.canvas, []
        for outline in overlay.view.list_outlines():
            points = (outline * (zoom, -zoom) + (left, top)).astype(np.float32)
            vertices = cv2.approxPolyDP(points, 0.2, True)
            template = "%.1f %.1f m " + "%.1f %.1f l " * (len(vertices) - 1) + "s"
            operators.append(template % tuple(vertices.ravel().tolist()))
        dashes = "2.5 1.5" if overlay.is_dashed else ""
        canvas.addLiteral(f"{format_color(overlay.color)} RG [{dashes}] 0 d {' '.join(operators)}")
        if point := overlay.view.widest_point:
            x, y = left + point[0] * zoom, top - point[1] * zoom
            canvas.addLiteral(f"[] 0 d {x - 3:.1f} {y - 3:.1f} 6 6 re S")

    def _draw_label(self, overlay: Overlay, x: float, y: float, area: Rectangle, others: list[Rectangle]) -> Rectangle:
        """At (`x`, `y`), or to the right of those of `others` that it would cover."""
        width = self._document.fonts.measure_text(overlay.label, _LABEL.size, True) + 4
        y = max(min(y, area.y + area.height - 8.5), area.y + 14)  # above the scale bar
        for other in sorted(others):
            if abs(other.y - y) < 8.5 and other.x - width < x < other.x + other.width:
                x = other.x + other.width + 1
        x = max(min(x, area.x + area.width - width), area.x)
        self._document.fill_rectangle(x, y, width, 8.5, overlay.color)
        self._document.draw_text(x + 2, y + 2, overlay.label, _LABEL)
        return Rectangle(x, y, width, 8.5)

    def _draw_scale_bar(self, image: ReportImage, window: Rectangle, area: Rectangle) -> None:
        """Its length is true where it is drawn, also under perspective."""
        zoom, offsets = area.width / window.width, np.linspace(0, area.width * 0.35, 32)
        xs, y = window.x + (8 + offsets) / zoom, window.y + window.height - 8 / zoom
        points = project_points(np.column_stack([xs, np.full_like(xs, y)]), image.homography)
        distances = np.linalg.norm(points - points[0], axis=1)
        labels = _BAR_LENGTHS_MM[self._units]
        length_mm = max((length for length in labels if length <= distances[-1]), default=None)
        if length_mm is None or not (np.diff(distances) > 0).all():
            return
        width, document = float(np.interp(length_mm, distances, offsets)), self._document
        text_width = document.fonts.measure_text(labels[length_mm], _LABEL.size, True)
        document.fill_rectangle(area.x + 4, area.y + 3, width + text_width + 12, 10.5, "#FFFFFF")
        document.fill_rectangle(area.x + 8, area.y + 7, width, 2.5, "#000000")
        document.draw_text(area.x + 12 + width, area.y + 6, labels[length_mm], _LABEL)
