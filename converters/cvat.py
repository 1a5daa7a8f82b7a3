"""CVAT for images 1.1: one XML file for many images, in continuous pixels."""

import re

from lxml import etree

from codebrim_tools.converters import shapes
from codebrim_tools.converters.pairing import ImageIndex
from codebrim_tools.converters.record import ParseContext, ParsedBox, ParsedDataset, ParsedImage
from codebrim_tools.converters.split_names import get_file_split, parse_split_alias
from codebrim_tools.storage.sources import split_name
from codebrim_tools.structures.masks import BitmapMask

MAX_CVAT_BYTES = 200_000_000
_DEFAULTS = {"rotation": "0", "width": "0", "height": "0"}


def find_label_files(context: ParseContext, index: ImageIndex) -> list[str]:
    def has_cvat_root(name: str) -> bool:
        with context.source.open_checked(name) as file:
            return bool(re.search(rb"^(?:[^<]|<[?!])*<annotations[\s>]", file.read(1024).replace(b"\0", b"")))

    names = context.source.list_by_suffix(".xml")
    return [name for name in names if not index.has_stem(split_name(name)[1]) and has_cvat_root(name)]


def _parse_attributes(context: ParseContext, name: str, element: etree._Element, *keys: str) -> list[float]:
    try:
        values = list(map(float, map(element.get, keys, map(_DEFAULTS.get, keys))))
        if sum(map(abs, values)) < shapes.MAX_COORDINATE:
            return values
    except (TypeError, ValueError):
        pass
    raise context.make_error(name, f"<{element.tag}> needs numbers in {', '.join(keys)}", element.sourceline)


def _parse_shape(context: ParseContext, name: str, element: etree._Element) -> ParsedBox | None:
    labels = [element.get("label", "").strip()]
    if element.tag == "box":
        *corners, rotation = _parse_attributes(context, name, element, "xtl", "ytl", "xbr", "ybr", "rotation")
        return ParsedBox(shapes.rotate_box(context.order_corners(name, *corners), rotation), labels)
    if element.tag in ("polygon", "polyline"):
        points = shapes.parse_points(context, name, re.split("[,;]", element.get("points", "")))
        return (shapes.build_polygon_box if element.tag == "polygon" else shapes.build_line_box)(points, labels)
    if element.tag == "ellipse":
        x, y, *radii, rotation = _parse_attributes(context, name, element, "cx", "cy", "rx", "ry", "rotation")
        return shapes.build_polygon_box(shapes.build_ellipse((x, y), radii, rotation), labels)
    if element.tag == "mask":
        left, top, width, height = map(int, _parse_attributes(context, name, element, "left", "top", "width", "height"))
        counts = list(map(int, re.findall(r"-?\d{1,12}", element.get("rle", ""))))
        mask = BitmapMask.from_array(shapes.expand_runs(context, name, counts, (height, width)), left, top)
        return ParsedBox(mask.xyxy, labels, mask=mask)
    context.issues["unsupported_shape"].append(name)
    return None


def read_labels(context: ParseContext, files: list[str], index: ImageIndex) -> ParsedDataset:
    classes, records = [], []
    for name in files:
        root = context.parse_xml(name, context.source.read(name, MAX_CVAT_BYTES))
        if root.find("track") is not None:
            raise context.make_error(name, "holds video tracks; export the task as `CVAT for images`")
        classes += [(element.text or "").strip() for element in root.iterfind("meta//labels/label/name")]
        matches = index.match_listed_images(context, name, [image.get("name", "") for image in root.iterfind("image")])
        for image in root.iterfind("image"):
            context.limit_boxes(name, len(image))
            boxes = [box for element in image.iterchildren("*") if (box := _parse_shape(context, name, element))]
            size = shapes.parse_size(*_parse_attributes(context, name, image, "width", "height"))
            filename, split = image.get("name", ""), parse_split_alias(image.get("subset", "")) or get_file_split(name)
            records.append(ParsedImage(name, boxes, "tagged", filename, size, matches[filename], split, is_listed=True))
    return ParsedDataset.from_records("cvat", classes, records)
