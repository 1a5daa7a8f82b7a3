"""ArUco markers: the scale that one gives, and the printable sheet."""

import io

import numpy as np

from codebrim_tools.imaging.image_io import get_image_size, shrink_image
from codebrim_tools.measurement.sampling import sample_profiles
from codebrim_tools.measurement.scale import Scale, build_rectangle_scale, validate_length
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.errors import CodebrimError

DEFAULT_MARKER_SIZE_MM = 150.0
_MIN_SHEET_MARKER_MM, _MAX_SHEET_MARKER_MM = 20, 160  # with its white margin, it fits both A4 and US Letter
_MODULE_COUNT = 6  # along one side of a DICT_4X4_50 marker, with its black border
_DETECTION_SIZE = 1600
_MIN_EDGE_PX = 24
_CORNER_UNCERTAINTY_PX = 0.2


def _refine_corners(image: Array, corners: Array) -> Array:
    """Intersect lines that are fitted to the four outer edges of a marker with clockwise `corners` (4, 2)."""
    edges = np.roll(corners, -1, 0) - corners
    radius = np.clip(0.6 * np.linalg.norm(edges, axis=1).min() / _MODULE_COUNT, 2, 10)
    offsets = np.linspace(-radius, radius, 41)
    fractions = np.linspace(0.1, 0.9, 128)
    lines = []
    for corner, edge in zip(corners, edges, strict=True):
        normal = np.array([edge[1], -edge[0]]) / np.linalg.norm(edge)
        profiles = sample_profiles(image, corner + fractions[:, None] * edge, np.tile(normal, (128, 1)), offsets)
        slopes = np.maximum(np.diff(profiles), 0) ** 2 + 1e-9
        shifts = slopes @ (offsets[1:] + offsets[:-1]) / 2 / slopes.sum(1)
        start_shift, end_shift = np.polyval(np.polyfit(fractions, shifts, 1), [0, 1])
        lines.append(np.cross([*(corner + start_shift * normal), 1], [*(corner + edge + end_shift * normal), 1]))
    intersections = np.cross(np.roll(lines, 1, 0), lines)
    return intersections[:, :2] / intersections[:, 2:]


def detect_marker_scale(image: Array, marker_size_mm: float = DEFAULT_MARKER_SIZE_MM) -> Scale | None:
    """From the largest DICT_4X4_50 marker in the full-size RGB `image`, whose black square is `marker_size_mm` wide."""
    import cv2

    validate_length("a marker size", marker_size_mm)
    gray = cv2.cvtColor(shrink_image(image, _DETECTION_SIZE), cv2.COLOR_RGB2GRAY)
    parameters = cv2.aruco.DetectorParameters()
    parameters.adaptiveThreshWinSizeMin = parameters.adaptiveThreshWinSizeMax = 23
    parameters.adaptiveThreshConstant = 15  # above the contrast of concrete's texture, whose contours are slow to trace
    parameters.maxErroneousBitsInBorderRate = 0.1
    detector = cv2.aruco.ArucoDetector(cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50), parameters)
    candidates = detector.detectMarkers(gray)[0]
    if not len(candidates):
        return None
    corners = max(candidates, key=cv2.contourArea).reshape(4, 2) + 0.5
    corners = corners * np.divide(get_image_size(image), get_image_size(gray))
    if np.linalg.norm(corners - np.roll(corners, 1, 0), axis=1).min() < _MIN_EDGE_PX:
        return None
    corners = _refine_corners(image, _refine_corners(image, corners))
    return build_rectangle_scale(corners, marker_size_mm, marker_size_mm, "marker", _CORNER_UNCERTAINTY_PX)


def render_marker_sheet(marker_size_mm: float = DEFAULT_MARKER_SIZE_MM) -> bytes:
    """A one-page PDF with a marker at true size. The page is the intersection of A4 and US Letter."""
    import cv2
    from reportlab.lib.units import mm
    from reportlab.pdfgen.canvas import Canvas

    if not _MIN_SHEET_MARKER_MM <= marker_size_mm <= _MAX_SHEET_MARKER_MM:
        raise CodebrimError(
            f"a marker of {marker_size_mm:g} mm does not suit the sheet; "
            f"choose {_MIN_SHEET_MARKER_MM} to {_MAX_SHEET_MARKER_MM} mm"
        )
    modules = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50).generateImageMarker(0, _MODULE_COUNT)
    buffer = io.BytesIO()
    canvas = Canvas(buffer, pagesize=(210 * mm, 279 * mm), invariant=True)
    canvas.setTitle(f"Scale marker, {marker_size_mm:g} mm")
    canvas.setViewerPreference("PrintScaling", "None")
    module_size = marker_size_mm / _MODULE_COUNT * mm
    left, top = (105 - marker_size_mm / 2) * mm, (165 + marker_size_mm / 2) * mm
    path = canvas.beginPath()  # a single path has no seams between modules
    for row, column in np.argwhere(modules == 0).tolist():
        path.rect(left + column * module_size, top - (row + 1) * module_size, module_size, module_size)
    canvas.drawPath(path, stroke=0, fill=1)
    canvas.setFont("Helvetica", 11)
    for y, text in (
        (50, f"Scale marker: the black square is {marker_size_mm:g} mm wide (ArUco 4x4, id 0)."),
        (44, "Print at 100%, and check that the ruler below is 100 mm long."),
        (38, "Fix the sheet flat on the surface, next to the defect."),
    ):
        canvas.drawCentredString(105 * mm, y * mm, text)
    ticks = [(x * mm, 25 * mm, x * mm, 29 * mm) for x in range(55, 156, 10)]
    canvas.lines([(55 * mm, 25 * mm, 155 * mm, 25 * mm), *ticks])
    canvas.save()
    return buffer.getvalue()
