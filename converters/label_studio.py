"""Label Studio's JSON: a list of tasks, whose coordinates are percentages of the image."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import msgspec
import numpy as np
from lxml import etree

from codebrim_tools.converters import shapes
from codebrim_tools.converters.pairing import ImageIndex, find_json_files
from codebrim_tools.converters.record import MAX_XML_BYTES, ParseContext, ParsedBox, ParsedDataset, ParsedImage
from codebrim_tools.storage.sources import IMAGE_SUFFIXES, split_name
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import BitmapMask

TASKS_FILE, CONFIG_FILE = "label-studio.json", "label-studio.xml"
_LOCAL_FILES_URL = "/data/local-files/?d="
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_CONTROLS = {"rectanglelabels": ("RectangleLabels", "label"), "polygonlabels": ("PolygonLabels", "polygon")}


class _Value(msgspec.Struct, rename="camel", gc=False):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = None
    radius_y: float | None = None
    rotation: float | None = None
    points: list[Any] | None = None
    rle: list[int] | None = None
    labels: list[str] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    brushlabels: list[str] = []

    def list_labels(self) -> list[str]:
        return [*self.labels, *self.rectanglelabels, *self.polygonlabels, *self.ellipselabels, *self.brushlabels]


class _Result(msgspec.Struct, gc=False):
    id: str | int | None = None
    value: _Value | None = None
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # the key before version 1.0


def find_label_files(context: ParseContext, index: ImageIndex) -> list[str]:
    def is_task_list(text: str) -> bool:
        return bool(re.match(r"\s*\[", text)) and '"data"' in text and ('"annotations"' in text or '"result"' in text)

    return find_json_files(context, index, lambda name: is_task_list(context.source.read_text(name)))


def _decode_brush(context: ParseContext, name: str, rle: list[int], size: Size) -> BitmapMask:
    """A bit stream of RGBA values: a header, then runs that repeat one value or list several."""
    shapes.validate_mask_size(context, name, *size)
    position = 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("the data ends early")
        return int(bits[position - count : position], 2)

    try:
        bits = "".join(f"{byte:08b}" for byte in bytes(rle))
        if (value_count := read_bits(32)) != 4 * size[0] * size[1]:
            raise ValueError(f"it does not fit {size[0]}x{size[1]} pixels")
        word_size, length_sizes = read_bits(5) + 1, [read_bits(4) + 1 for _ in range(4)]
        alpha, start = np.zeros(value_count // 4, np.uint8), 0
        while start < value_count:
            is_repeated = read_bits(1)
            length = read_bits(length_sizes[read_bits(2)]) + 1
            for step in [length] if is_repeated else [1] * length:
                alpha[start // 4 : (start + step) // 4] = min(read_bits(word_size), 255)
                start += step
    except ValueError as error:
        raise context.make_error(name, f"a brush mask is damaged ({error}); export it again") from error
    return BitmapMask.from_array(alpha.reshape(size[::-1]) > alpha.max() // 2)


def _parse_region(context: ParseContext, name: str, value: _Value, size: Size) -> ParsedBox | None:
    labels, scale = [label.strip() for label in value.list_labels()], np.divide(size, 100)
    if value.rle:
        mask = _decode_brush(context, name, value.rle, size)
        return ParsedBox(mask.xyxy, labels, mask=mask)
    if value.points:
        return shapes.build_polygon_box((shapes.parse_points(context, name, value.points) * scale).round(9), labels)
    is_ellipse = value.radius_x is not None
    if not is_ellipse and value.height is None:
        return None
    extent = (value.radius_x, value.radius_y) if is_ellipse else (value.width, value.height)
    numbers = shapes.parse_points(context, name, [value.x, value.y, *extent, value.rotation or 0, 0])
    origin, lengths, rotation = numbers[0] * scale, numbers[1] * scale, numbers[2, 0]
    if is_ellipse:
        return shapes.build_polygon_box(shapes.build_ellipse(origin, lengths, rotation), labels)
    corners = shapes.list_corners([*origin, *(origin + lengths)])
    return ParsedBox(shapes.compute_bounds(shapes.rotate_points(corners, rotation, origin)), labels)  # about x, y


def _get_image_reference(context: ParseContext, name: str, task: _Task, index: ImageIndex) -> str:
    texts = [text for text in [task.data.get("image"), *task.data.values()] if isinstance(text, str)]
    paths = [unquote(text.partition("?d=")[2]) or text.partition("?")[0] for text in texts]
    if not (path := next((path for path in paths if split_name(path)[2] in IMAGE_SUFFIXES), None)):
        raise context.make_error(name, "a task's `data` names no image; export the project as JSON")
    file_name = path.rpartition("/")[2]
    if "/data/upload/" not in path:
        return path
    return file_name if index.has_stem(file_name) else _UPLOAD_PREFIX.sub("", file_name)


def _parse_annotation(context: ParseContext, name: str, annotation: _Annotation, reference: str) -> ParsedImage:
    context.limit_boxes(name, len(annotation.result))
    sizes = (shapes.parse_size(result.original_width, result.original_height) for result in annotation.result)
    size = next(filter(None, sizes), None)
    record = ParsedImage(name, [], "tagged" if size else "relative", reference, size, is_listed=True)
    # With separate controls for geometry and labels, a region has several results, which share its id.
    labelled_ids = {
        result.id for result in annotation.result if result.id and result.value and result.value.list_labels()
    }
    for result in annotation.result:
        if result.value and (result.value.list_labels() or result.id not in labelled_ids):
            box = _parse_region(context, name, result.value, size or (1, 1))
            if box and box.labels:
                record.boxes.append(box)
            else:
                context.issues["no_class" if box else "unsupported_shape"].append(f"{name}: {reference}")
    return record


def read_labels(context: ParseContext, files: list[str], index: ImageIndex) -> ParsedDataset:
    """Of several annotations of a task, the one marked as ground truth counts, else the last. Predictions do not."""
    records = []
    for name in files:
        file_records = []
        for task in context.decode_json(name, context.source.read_text(name), list[_Task]):
            if annotations := [item for item in task.annotations or task.completions if not item.was_cancelled]:
                reference = _get_image_reference(context, name, task, index)
                context.issues["superseded"] += [f"{name}: {reference}"] * (len(annotations) - 1)
                annotation = max(reversed(annotations), key=lambda item: item.ground_truth)
                file_records.append(_parse_annotation(context, name, annotation, reference))
        matches = index.match_listed_images(context, name, [record.filename for record in file_records])
        for record in file_records:
            record.image = matches[record.filename]
        records += file_records
    if not records:
        raise context.make_error(files[0], "no task has an annotation; submit them in Label Studio, then export again")
    classes = context.read_listed_classes()
    for name in context.source.list_by_suffix(CONFIG_FILE):
        root = context.parse_xml(name, context.source.read(name, MAX_XML_BYTES))
        classes += [label.get("value", "") for label in root.iter("Label")]
    return ParsedDataset.from_records("label-studio", classes, records)


def _generate_values(sample: Sample, classes: tuple[str, ...], with_polygons: bool) -> Iterator[tuple[str, dict]]:
    """The type and value of each region."""
    annotations, scale = sample.annotations, np.divide(100, sample.size)
    for row in (~annotations.crowd).nonzero()[0].tolist():
        labels = [classes[label] for label in annotations.labels[row].nonzero()[0]]
        mask = annotations.get_mask(row) if with_polygons else None
        for polygon in (polygons := shapes.trace_polygons(mask) if mask else []):
            yield "polygonlabels", {"points": (polygon * scale).round(6).tolist(), "polygonlabels": labels}
        if not polygons:
            x1, y1, x2, y2 = (annotations.xyxy[row] * np.tile(scale, 2)).tolist()
            box = {
                key: round(value, 6) for key, value in (("x", x1), ("y", y1), ("width", x2 - x1), ("height", y2 - y1))
            }
            yield "rectanglelabels", box | {"rotation": 0, "rectanglelabels": labels}


def build_tasks(samples: dict[str, Sample], classes: tuple[str, ...], as_predictions: bool) -> bytes:
    """A task for each of `samples`, whose keys are the images' paths. Predictions are rectangles only."""
    tasks = []
    for path, sample in samples.items():
        image = {"to_name": "image", "original_width": sample.size[0], "original_height": sample.size[1]}
        results = [
            {"id": f"r{number}", "type": kind, "from_name": _CONTROLS[kind][1], **image, "value": value}
            for number, (kind, value) in enumerate(_generate_values(sample, classes, not as_predictions), 1)
        ]
        url = _LOCAL_FILES_URL + re.sub(r"[%&#+?]", lambda match: quote(match[0]), path)
        entry = {"model_version": "codebrim-tools", "result": results} if as_predictions else {"result": results}
        tasks.append({"data": {"image": url}, "predictions" if as_predictions else "annotations": [entry]})
    return msgspec.json.encode(tasks)


def build_config(classes: tuple[str, ...]) -> bytes:
    """The labeling interface that the tasks refer to."""
    root = etree.Element("View")
    etree.SubElement(root, "Image", name="image", value="$image", zoom="true")
    for tag, name in _CONTROLS.values():
        control = etree.SubElement(root, tag, name=name, toName="image", choice="multiple")
        for label in classes:
            etree.SubElement(control, "Label", value=label)
    return etree.tostring(root, encoding="utf-8", pretty_print=True)


def get_image_path(sample: Sample) -> str:
    return f"images/{sample.split}/{sample.name}"


def generate_dataset_files(dataset: Dataset, issues: IssueLog) -> Iterator[tuple[str, str | bytes]]:
    issues["flags_lost"] += dataset.list_flagged_boxes("difficult")
    issues["crowd_lost"] += dataset.list_flagged_boxes("crowd")
    samples = {get_image_path(sample): sample for sample in dataset.samples}
    yield TASKS_FILE, build_tasks(samples, dataset.classes, as_predictions=False)
    yield CONFIG_FILE, build_config(dataset.classes)
