"""Pascal VOC XML, and CODEBRIM's form of it, whose classes are flags under <Defect>. Corners are 1-based, inclusive."""

import math
from collections.abc import Iterable, Iterator
from itertools import compress

from lxml import etree

from codebrim_tools.converters import shapes
from codebrim_tools.converters.record import (
    MAX_BOXES,
    MAX_XML_BYTES,
    ParseContext,
    ParsedBox,
    ParsedDataset,
    ParsedImage,
)
from codebrim_tools.storage.sources import split_name
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, SPLITS, Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import PolygonMask

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"0": False, "1": True, "false": False, "true": True, "0.0": False, "1.0": True, "": False}
_HEADER_XML = """<?xml version='1.0' encoding='utf-8'?>
<annotation>
  <folder>%s</folder>
  <filename>%s</filename>
  <size>
    <width>%d</width>
    <height>%d</height>
    <depth>3</depth>
  </size>
"""
_OBJECT_XML = """  <object>
    <name>%s</name>
    <pose>Unspecified</pose>
    <truncated>0</truncated>
    <difficult>%d</difficult>
    <bndbox>
      <xmin>%s</xmin>
      <ymin>%s</ymin>
      <xmax>%s</xmax>
      <ymax>%s</ymax>
    </bndbox>
%s  </object>
"""


def _get_text(element: etree._Element) -> str:
    return (element.text or "").strip()


def _parse_numbers(
    context: ParseContext, name: str, parent: etree._Element, texts: dict[str, str], tags: tuple[str, ...]
) -> list[float]:
    try:
        values = list(map(float, map(texts.__getitem__, tags)))
        if math.isfinite(sum(values)):
            return values
    except (KeyError, TypeError, ValueError):
        pass
    actual = ", ".join(f"{tag}={texts.get(tag) or 'nothing'}" for tag in tags)
    raise context.make_error(name, f"<{parent.tag}> must hold numbers, not {actual}", parent.sourceline)


def _parse_defect_flags(context: ParseContext, name: str, defect: etree._Element, flags: set[str]) -> list[str]:
    labels = []
    for flag in defect:
        flags.add(tag := flag.tag)
        if (text := flag.text) != "0":
            if (value := _FLAGS.get(_get_text(flag).lower())) is None:
                raise context.make_error(name, f"<{tag}> must be 0 or 1, not {text}", flag.sourceline)
            if value:
                labels.append(tag)
    if "Background" in labels or not labels:
        context.issues["background" if labels else "no_class"].append(name)
        return []
    return labels


def _parse_children(context: ParseContext, name: str, parent: etree._Element, tags: tuple[str, ...]) -> list[float]:
    return _parse_numbers(context, name, parent, {child.tag: child.text for child in parent}, tags)


def _parse_geometry(
    context: ParseContext, name: str, children: dict[str, etree._Element]
) -> tuple[tuple[float, float, float, float], PolygonMask | None]:
    """The box of an <object>, with roLabelImg's or CVAT's rotation applied, and Roboflow's polygon."""
    if "bndbox" not in children:
        x, y, width, height, angle = _parse_children(
            context, name, children["robndbox"], ("cx", "cy", "w", "h", "angle")
        )
        return shapes.rotate_box(
            (x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle % math.tau)
        ), None
    x1, y1, x2, y2 = context.order_corners(name, *_parse_children(context, name, children["bndbox"], _CORNERS))
    xyxy, mask = (x1 - 1, y1 - 1, x2, y2), None
    for attribute in children.get("attributes", ()):
        if attribute.findtext("name") == "rotation":
            xyxy = shapes.rotate_box(xyxy, *_parse_children(context, name, attribute, ("value",)))
    if "polygon" in children and children["polygon"].find("x3") is not None:
        mask = PolygonMask([shapes.parse_points(context, name, [child.text for child in children["polygon"]])])
    return xyxy, mask


def _validate_box_parents(context: ParseContext, name: str, root: etree._Element) -> None:
    """A box that the reader would skip must not turn its defect into background. VOC's <part> is no defect."""
    for box in root.xpath("//bndbox[not(ancestor::part)][not(parent::object/parent::annotation) or position() > 1]"):
        raise context.make_error(name, "each <bndbox> needs its own <object> inside <annotation>", box.sourceline)


def _read_file(context: ParseContext, name: str) -> tuple[ParsedImage, set[str]] | None:
    """The record, and the names of its CODEBRIM flags."""
    data = context.source.read(name, MAX_XML_BYTES)
    if len(data) > MAX_BOXES:
        context.limit_boxes(name, max(data.count(b"<object"), data.count("<object".encode("utf-16-le"))))
    root = context.parse_xml(name, data)
    if root.tag != "annotation":
        return None
    record, flags = ParsedImage(name, [], "tagged"), set[str]()
    object_count = 0
    for element in root:
        if (tag := element.tag) == "filename":
            record.filename = _get_text(element)
        elif tag == "size":
            texts = {"width": "0", "height": "0"} | {child.tag: _get_text(child) or "0" for child in element}
            width, height = map(round, _parse_numbers(context, name, element, texts, ("width", "height")))
            record.size = (width, height) if width > 0 and height > 0 else None
        elif tag == "object":
            children, object_count = {child.tag: child for child in element}, object_count + 1
            if "bndbox" not in children and "robndbox" not in children:
                raise context.make_error(name, "<object> has no <bndbox>", element.sourceline)
            if "Defect" in children:
                labels = _parse_defect_flags(context, name, children["Defect"], flags)
            elif "name" in children and (label := _get_text(children["name"])):
                labels = [label]
            else:
                raise context.make_error(name, "<object> has no <name>", element.sourceline)
            xyxy, mask = _parse_geometry(context, name, children)
            if labels:
                difficult = "difficult" in children and _FLAGS.get(_get_text(children["difficult"]).lower(), False)
                record.boxes.append(ParsedBox(xyxy, labels, difficult, mask=mask))
    if data.count(b"<bndbox") > object_count:
        _validate_box_parents(context, name, root)
    return record, flags


def read_labels(context: ParseContext, files: list[str]) -> ParsedDataset:
    results = context.parse_files(_read_file, files)
    records, flags = [record for record, _ in results], set[str]().union(*(flags for _, flags in results))
    if not flags:
        return ParsedDataset.from_records("voc", context.read_listed_classes(), records)
    used = {label for record in records for box in record.boxes for label in box.labels}
    for record in records:
        record.frame = "stored"
        context.issues["no_class"] += [record.origin for box in record.boxes if box.labels[0] == "defect"]
        record.boxes = [box for box in record.boxes if box.labels[0] != "defect"]
    extra = (used - {"defect"} | flags) - {*CODEBRIM_CLASSES, "Background"}
    return ParsedDataset("codebrim", [*CODEBRIM_CLASSES, *sorted(extra)], records)


def get_image_path(sample: Sample) -> str:
    return f"JPEGImages/{sample.name}"


def _escape_text(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def format_annotation_xml(sample: Sample, classes: tuple[str, ...], as_codebrim: bool = False) -> bytes:
    """From text templates, which are five times as fast as building an element tree."""
    parts = [_HEADER_XML % ("images" if as_codebrim else "JPEGImages", _escape_text(sample.name), *sample.size)]
    annotations = sample.annotations
    columns = annotations.xyxy, annotations.labels, annotations.difficult | annotations.crowd
    for (x1, y1, x2, y2), labels, difficult in zip(*(column.tolist() for column in columns), strict=True):
        corners = [f"{value:.3f}".rstrip("0").rstrip(".") for value in (min(x1 + 1, x2), min(y1 + 1, y2), x2, y2)]
        if as_codebrim:
            flags = {"Background": False} | dict(zip(classes, labels, strict=True))
            lines = "".join(f"      <{name}>{flag:d}</{name}>\n" for name, flag in flags.items())
            parts.append(_OBJECT_XML % ("defect", difficult, *corners, f"    <Defect>\n{lines}    </Defect>\n"))
        else:
            parts += [_OBJECT_XML % (_escape_text(name), difficult, *corners, "") for name in compress(classes, labels)]
    return "".join([*parts, "</annotation>\n"]).encode()


def generate_sample_files(dataset: Dataset, samples: Iterable[Sample]) -> Iterator[tuple[str, str | bytes]]:
    for sample in samples:
        yield f"Annotations/{split_name(sample.name)[1]}.xml", format_annotation_xml(sample, dataset.classes)


def generate_dataset_files(dataset: Dataset, issues: IssueLog) -> Iterator[tuple[str, str | bytes]]:
    issues["crowd_lost"] += dataset.list_flagged_boxes("crowd")
    for split in SPLITS:
        stems = [split_name(sample.name)[1] for sample in dataset.select_split(split).samples]
        yield f"ImageSets/Main/{split}.txt", "".join(f"{stem}\n" for stem in stems)
    if not any(":" in name or name.startswith("#") for name in dataset.classes):  # CVAT reads the classes only here
        yield "labelmap.txt", "".join(f"{name}:::\n" for name in dataset.classes)
    yield "classes.txt", "".join(f"{name}\n" for name in dataset.classes)
