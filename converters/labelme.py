"""LabelMe's JSON, one file for each image. dacl10k uses the same shapes."""

import io
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from codebrim_tools.converters import shapes
from codebrim_tools.converters.pairing import ImageIndex, pair_label_files
from codebrim_tools.converters.record import ParseContext, ParsedBox, ParsedDataset, ParsedImage
from codebrim_tools.converters.split_names import parse_split_alias
from codebrim_tools.storage.sources import split_name
from codebrim_tools.structures.masks import BitmapMask, PolygonMask

_BACKGROUND_LABELS = ("_background_", "__ignore__")


class _Shape(msgspec.Struct, gc=False):
    label: str | int
    points: list[Any]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: bytes | None = None  # a PNG, whose top left corner is the first point


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape] | None = None
    image_path: str | None = None
    image_name: str | None = None
    image_width: int | None = None
    image_height: int | None = None
    split: str | None = None


def find_label_files(context: ParseContext, index: ImageIndex) -> list[str]:
    """Once one file has `shapes`, every file named after an image counts, so that a damaged one is an error."""

    def has_shapes(name: str) -> bool:
        return '"shapes"' in context.source.read_text(name)

    names = context.source.list_by_suffix(".json")
    if not any(map(has_shapes, names)):
        return []
    return [name for name in names if index.has_stem(split_name(name)[1]) or has_shapes(name)]


def _decode_mask(context: ParseContext, name: str, data: bytes, left: int, top: int) -> BitmapMask:
    try:
        with Image.open(io.BytesIO(data)) as image:
            shapes.validate_mask_size(context, name, *image.size)
            return BitmapMask.from_array(np.asarray(image.convert("L")), left, top)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise context.make_error(name, "a shape's `mask` is not a PNG; save the file again") from error


def _parse_shape(context: ParseContext, name: str, shape: _Shape) -> ParsedBox:
    labels = [str(shape.label).strip()]
    match shape.shape_type, shape.points:  # the commonest shape, without NumPy's overhead
        case "rectangle", [[float(x1), float(y1)], [float(x2), float(y2)]]:
            return ParsedBox((min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), labels)
    points = shapes.parse_points(context, name, shape.points)
    if shape.shape_type in (None, "polygon"):
        return shapes.build_polygon_box(points, labels)
    if shape.shape_type in ("line", "linestrip"):
        return shapes.build_line_box(points, labels)
    if shape.shape_type == "circle":
        return shapes.build_polygon_box(shapes.build_ellipse(points[0], np.hypot(*(points[-1] - points[0]))), labels)
    if shape.shape_type == "mask" and shape.mask:
        mask = _decode_mask(context, name, shape.mask, *map(int, points.min(0)))
        return ParsedBox(mask.xyxy, labels, mask=mask)
    return ParsedBox(shapes.compute_bounds(points), labels)


def _read_file(context: ParseContext, name: str) -> ParsedImage | None:
    content = context.decode_json(name, context.source.read_text(name), _Document)
    if content.shapes is None:
        return None
    context.limit_boxes(name, len(content.shapes))
    boxes: dict[object, ParsedBox] = {}
    for position, shape in enumerate(content.shapes):
        if shape.label in _BACKGROUND_LABELS or shape.shape_type == "point":
            context.issues["unsupported_shape" if shape.shape_type == "point" else "background"].append(name)
            continue
        box, key = _parse_shape(context, name, shape), (shape.label, shape.group_id)
        if shape.group_id is None or not isinstance(box.mask, PolygonMask):
            boxes[position] = box
        else:  # the polygons of a group are parts of one instance
            previous = boxes[key].mask if key in boxes else None
            polygons = [*(previous.polygons if isinstance(previous, PolygonMask) else ()), *box.mask.polygons]
            boxes[key] = ParsedBox(
                shapes.compute_bounds(np.concatenate(polygons)), box.labels, mask=PolygonMask(polygons)
            )
    size = shapes.parse_size(content.image_width, content.image_height)
    filename, split = content.image_path or content.image_name or "", parse_split_alias(content.split or "")
    return ParsedImage(name, list(boxes.values()), "tagged", filename, size, split=split)


def read_labels(context: ParseContext, files: list[str], index: ImageIndex) -> ParsedDataset:
    records = context.parse_files(_read_file, files)
    pair_label_files(context, index, records)
    return ParsedDataset.from_records("labelme", context.read_listed_classes(), records)
