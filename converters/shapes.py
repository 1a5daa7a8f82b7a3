"""The geometry of polygons and masks that the formats share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from codebrim_tools.converters.record import ParseContext, ParsedBox
from codebrim_tools.imaging.image_io import MAX_PIXELS, ImageHeader, orient_pixels
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.masks import BitmapMask, Mask, PolygonMask

MAX_COORDINATE = 1e7
_MAX_OVERSHOOT = 1  # pixels by which a polygon's vertex is moved into its image; beyond it, the polygon is cut
_EDGE_INSET = 0.07  # keeps a traced vertex inside its pixel, whatever the rounding


def parse_points(context: ParseContext, name: str, values: Any) -> Array:
    """(K, 2) from pairs or from a flat sequence of coordinates."""
    try:
        points = np.array(values, float).reshape(-1, 2)
        if np.abs(points).max() < MAX_COORDINATE:
            return points
    except (TypeError, ValueError, OverflowError):
        pass
    raise context.make_error(name, f"`{str(values)[:60]}` is not a list of x, y coordinates; export it again")


def parse_size(width: float | None, height: float | None) -> Size | None:
    """None for a size that is missing or that no image has."""
    is_valid = width and height and 1 <= width < MAX_COORDINATE and 1 <= height < MAX_COORDINATE
    return (round(width or 0), round(height or 0)) if is_valid else None


def validate_mask_size(context: ParseContext, name: str, width: float, height: float) -> None:
    if not (width >= 1 and height >= 1 and width * height <= MAX_PIXELS):
        problem = f"a mask of {width}x{height} pixels is empty or over the limit of {MAX_PIXELS // 10**6} megapixels"
        raise context.make_error(name, f"{problem}; export it again")


def compute_bounds(points: Array) -> tuple[float, float, float, float]:
    (x1, y1), (x2, y2) = points.min(0).tolist(), points.max(0).tolist()
    return x1, y1, x2, y2


def build_polygon_box(points: Array, labels: list[str]) -> ParsedBox:
    return ParsedBox(compute_bounds(points), labels, mask=PolygonMask([points]) if len(points) > 2 else None)


def build_line_box(points: Array, labels: list[str]) -> ParsedBox:
    """A polyline, as a mask one pixel wide. Its box is the bounds of `points`, and at least a pixel wide and high."""
    x1, y1, x2, y2 = compute_bounds(points)
    if len(points) < 2:
        return ParsedBox((x1, y1, x2, y2), labels)
    tangents = np.gradient(points, axis=0)
    offsets = tangents[:, ::-1] * (0.5, -0.5) / np.maximum(np.hypot(*tangents.T), 1e-9)[:, None]
    outline = np.concatenate([points + offsets, (points - offsets)[::-1]])
    return ParsedBox((x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)), labels, mask=PolygonMask([outline]))


def list_corners(xyxy: Sequence[float]) -> Array:
    x1, y1, x2, y2 = xyxy
    return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], float)


def rotate_points(points: Array, degrees: float, pivot: Array) -> Array:
    """Rotate clockwise on the screen, where y points down."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return ((points - pivot) @ np.array([(cos, sin), (-sin, cos)]) + pivot).round(9)


def rotate_box(xyxy: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
    """The bounds of `xyxy` after a rotation about its center."""
    if not degrees:
        return xyxy[0], xyxy[1], xyxy[2], xyxy[3]
    corners = list_corners(xyxy)
    return compute_bounds(rotate_points(corners, degrees, corners.mean(0)))


def build_ellipse(center: Any, radii: Any, degrees: float = 0) -> Array:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    return rotate_points(np.column_stack([np.cos(angles), np.sin(angles)]) * radii + center, degrees, np.array(center))


def expand_runs(context: ParseContext, name: str, counts: Sequence[int], shape: tuple[int, int]) -> Array:
    """Bool `shape` from the lengths of alternating runs, the first of which is background."""
    validate_mask_size(context, name, *shape)
    if min(counts, default=-1) < 0 or sum(counts) != shape[0] * shape[1]:
        raise context.make_error(name, "a mask's run lengths do not add up to its size; export it again")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(shape)


def split_components(context: ParseContext, name: str, pixels: Array) -> list[BitmapMask]:
    """The 8-connected components of bool `pixels`."""
    import cv2

    left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
    if not width:
        return []
    window = pixels[top : top + height, left : left + width]
    count, indices, statistics, _ = cv2.connectedComponentsWithStats(window.view(np.uint8))
    context.limit_boxes(name, count - 1)
    return [
        BitmapMask.from_array(indices[y : y + height, x : x + width] == index, left + x, top + y)
        for index, (x, y, width, height, _) in enumerate(statistics[1:].tolist(), 1)
    ]


def crop_mask(mask: BitmapMask, window: Sequence[int]) -> BitmapMask:
    """The part of `mask` inside the xyxy `window`, relative to the window's corner."""
    x1, y1, x2, y2 = np.clip(mask.xyxy, [*window[:2]] * 2, [*window[2:]] * 2).tolist()
    left, top = mask.xyxy[:2]
    pixels = (
        mask.to_array()[y1 - top : y2 - top, x1 - left : x2 - left] if x1 < x2 and y1 < y2 else np.zeros((0, 0), bool)
    )
    return BitmapMask.from_array(pixels, x1 - window[0], y1 - window[1])


def clip_mask(mask: Mask, size: Size) -> Mask:
    if not isinstance(mask, PolygonMask):
        bitmap = mask.rasterize()
        is_inside = min(bitmap.xyxy) >= 0 and bitmap.xyxy[2] <= size[0] and bitmap.xyxy[3] <= size[1]
        return bitmap if is_inside else crop_mask(bitmap, (0, 0, *size))
    overshoot = max(max(-polygon.min(), (polygon - size).max()) for polygon in mask.polygons)
    if overshoot <= _MAX_OVERSHOOT:
        return mask if overshoot <= 0 else PolygonMask([np.clip(polygon, 0, size) for polygon in mask.polygons])
    import cv2

    pixels = np.zeros(size[::-1], np.uint8)
    for polygon in mask.polygons:
        vertices = np.clip(polygon - 0.5, -MAX_COORDINATE, MAX_COORDINATE)
        cv2.fillPoly(pixels, [np.rint(16 * vertices).astype(np.int32)], 1, shift=4)
    return BitmapMask.from_array(pixels)


def orient_mask(mask: Mask, header: ImageHeader) -> Mask:
    """Move `mask` from the stored pixels to the upright image."""
    if isinstance(mask, PolygonMask):
        return PolygonMask([header.orient_boxes(np.tile(polygon, 2))[:, :2] for polygon in mask.polygons])
    bitmap = mask.rasterize()
    if not (pixels := bitmap.to_array()).size:
        return bitmap
    left, top = header.orient_boxes(np.array([bitmap.xyxy]))[0, :2].tolist()
    return BitmapMask.from_array(orient_pixels(pixels.view(np.uint8), header.orientation), left, top)


def render_instance(annotations: Annotations, row: int) -> BitmapMask:
    """The mask of a row, or its whole box if the mask is absent or empty."""
    mask = annotations.get_mask(row)
    if mask and (bitmap := mask.rasterize()).xyxy[2] > bitmap.xyxy[0]:
        return bitmap
    x1, y1, x2, y2 = np.rint(annotations.xyxy[row]).astype(int).tolist()
    return BitmapMask.from_array(np.ones((max(y2 - y1, 1), max(x2 - x1, 1)), bool), x1, y1)


def trace_polygons(mask: Mask) -> Sequence[Array]:
    """A polygon for each connected part of `mask`. A hole is joined to its outline by a cut of zero width."""
    if isinstance(mask, PolygonMask):
        return mask.polygons
    import cv2

    bitmap = mask.rasterize()
    if not (pixels := bitmap.to_array()).size:
        return []
    # At twice the size, a contour follows the edges of the pixels, so that a line one pixel wide has an area.
    doubled = pixels.view(np.uint8).repeat(2, 0).repeat(2, 1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy.reshape(-1, 4)[:, 3].tolist()
    outlines = {index: contours[index].reshape(-1, 2) for index, parent in enumerate(parents) if parent < 0}
    for contour, parent in zip(contours, parents, strict=True):
        if parent >= 0:
            outline, hole = outlines[parent], contour.reshape(-1, 2)
            nearest = int(((outline - hole[0]).astype(float) ** 2).sum(1).argmin())
            outlines[parent] = np.concatenate([outline[: nearest + 1], hole, hole[:1], outline[nearest:]])
    return [
        outline // 2 + np.where(outline % 2, 1 - _EDGE_INSET, _EDGE_INSET) + bitmap.xyxy[:2]
        for outline in outlines.values()
    ]


def list_instance_polygons(annotations: Annotations, row: int) -> Sequence[Array]:
    """The polygons of a row, or the corners of its box if the mask is absent or empty."""
    mask = annotations.get_mask(row)
    return (mask and trace_polygons(mask)) or [list_corners(annotations.xyxy[row])]
