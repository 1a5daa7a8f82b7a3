"""COCO JSON: `bbox` is x, y, width, height in pixels."""

import math
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from codebrim_tools.converters.pairing import ImageIndex, find_json_files
from codebrim_tools.converters.record import (
    MAX_FRACTION,
    NORMALIZED_PROBLEM,
    ParseContext,
    ParsedBox,
    ParsedDataset,
    ParsedImage,
)
from codebrim_tools.converters.rle import Rle, decode_rle, encode_rle
from codebrim_tools.converters.shapes import compute_bounds, parse_points, parse_size, rotate_box, validate_mask_size
from codebrim_tools.converters.split_names import get_file_split
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.dataset import SPLITS, Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import Mask, PolygonMask


class Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class Category(msgspec.Struct, gc=False):
    id: int
    name: str | int
    supercategory: str | int | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, ...] | None = None
    segmentation: list[list[Any] | float] | Rle | str | None = None
    area: float | None = None
    iscrowd: int | bool | None = 0
    difficult: int | bool | None = 0
    attributes: Any = None


class _Document(msgspec.Struct, gc=False):
    images: list[Image]
    categories: list[Category]
    annotations: list[_Annotation] | None = None


class _OutputAnnotation(msgspec.Struct, gc=False, omit_defaults=True):
    id: int
    image_id: int
    category_id: int
    bbox: list[float]
    segmentation: object
    area: float
    iscrowd: int
    difficult: int = 0


def find_label_files(context: ParseContext, index: ImageIndex) -> list[str]:
    """By name or by content, so that a damaged file is an error and not a split that silently vanishes."""

    def is_label_file(name: str) -> bool:
        file_name = posixpath.basename(name)
        return file_name.startswith(("instances_", "_annotations")) or (
            not file_name.startswith(("captions_", "person_keypoints_"))
            and bool(re.search(r'"images"\s*:\s*\[', context.source.read_text(name)))
        )

    return find_json_files(context, index, is_label_file)


def _parse_mask(context: ParseContext, name: str, annotation: _Annotation, size: Size | None) -> Mask | None:
    segmentation = annotation.segmentation
    if isinstance(segmentation, Rle):
        mask = decode_rle(context, name, segmentation)
        if size:
            validate_mask_size(context, name, *size)
        return mask.rescale(segmentation.size[::-1], size) if size else mask
    if not segmentation or isinstance(segmentation, str):
        return None
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = [points for part in parts if part and len(points := parse_points(context, name, part)) > 2]
    is_normalized = polygons and polygons[0][0, 0] <= MAX_FRACTION and polygons[0].max() <= MAX_FRACTION
    if is_normalized and max(annotation.bbox or (0,)) > 2 * MAX_FRACTION and (polygons[0] % 1).any():
        raise context.make_error(name, f"in a polygon of image {annotation.image_id}, {NORMALIZED_PROBLEM}")
    return PolygonMask(polygons) if polygons else None


def _parse_annotation(
    context: ParseContext, name: str, annotation: _Annotation, label: str, size: Size | None
) -> ParsedBox:
    mask, bbox = _parse_mask(context, name, annotation, size) if annotation.segmentation else None, annotation.bbox
    is_valid = bbox and len(bbox) == 4 and math.isfinite(sum(bbox))
    attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
    if bbox and is_valid and not (mask and bbox[2] * bbox[3] == 0):
        xyxy = context.order_corners(name, bbox[0], bbox[1], bbox[0] + bbox[2], bbox[1] + bbox[3])
        if not mask and (rotation := attributes.get("rotation")):
            xyxy = rotate_box(xyxy, parse_points(context, name, [rotation, 0])[0, 0] % 360)
    elif mask and (is_valid or not bbox):
        xyxy = compute_bounds(np.concatenate(mask.polygons)) if isinstance(mask, PolygonMask) else mask.rasterize().xyxy
    else:
        raise context.make_error(name, f"an annotation of image {annotation.image_id} has no bbox of four numbers")
    is_cvat_mask = "occluded" in attributes and isinstance(annotation.segmentation, Rle)  # CVAT flags all as crowds
    area = math.nan if annotation.area is None else annotation.area
    return ParsedBox(
        xyxy, [label], bool(annotation.difficult), bool(annotation.iscrowd) and not is_cvat_mask, area, mask
    )


def read_labels(context: ParseContext, files: list[str], index: ImageIndex) -> ParsedDataset:
    records: list[ParsedImage] = []
    ids: dict[str, int] = {}
    categories: dict[str, dict[int, str]] = {}
    for name in files:
        content = context.decode_json(name, context.source.read_text(name), _Document)
        if content.annotations is None:  # a list of unlabelled images, such as a benchmark's test set
            continue
        names = {category.id: str(category.name).strip() for category in content.categories}
        if reused := [
            category.id for category in content.categories if names[category.id] != str(category.name).strip()
        ]:
            raise context.make_error(name, f"category id {reused[0]} is used for two names")
        split = get_file_split(name)
        matches = index.match_listed_images(context, name, [i.file_name or str(i.id) for i in content.images])
        records_by_id: dict[int | str, ParsedImage] = {}
        for image in content.images:
            if image.id in records_by_id:
                raise context.make_error(name, f"image id {image.id} is used twice")
            size = parse_size(image.width, image.height)
            filename = image.file_name or str(image.id)
            records_by_id[image.id] = ParsedImage(
                name, [], "tagged", filename, size, matches[filename], split, image.id, is_listed=True
            )
        for annotation in content.annotations:
            if annotation.image_id not in records_by_id:
                raise context.make_error(name, f"an annotation's image {annotation.image_id} is not listed")
            if annotation.category_id not in names:
                raise context.make_error(name, f"an annotation's category {annotation.category_id} is not listed")
            record = records_by_id[annotation.image_id]
            record.boxes.append(
                _parse_annotation(context, name, annotation, names[annotation.category_id], record.size)
            )
        for record in records_by_id.values():
            context.limit_boxes(name, len(record.boxes))
        records += records_by_id.values()
        # Roboflow lists the project itself as a first category, above the real ones.
        used_ids = {annotation.category_id for annotation in content.annotations}
        parent_names = {c.supercategory for c in content.categories if c.supercategory != c.name or c.id in used_ids}
        for category in sorted(content.categories, key=lambda category: category.id):
            if category.id in used_ids or not (category.supercategory == "none" and category.name in parent_names):
                ids.setdefault(names[category.id], category.id)
                categories.setdefault(name, {})[category.id] = names[category.id]
    return ParsedDataset("coco", sorted(ids, key=ids.__getitem__), records, coco_categories=categories)


def get_image_path(sample: Sample) -> str:
    return f"{sample.split}/{sample.name}"


def _compute_polygon_area(points: Array) -> float:
    x, y = (points - points[0]).T  # the closing edge then adds nothing
    return abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1])) / 2


def _encode_mask(mask: Mask | None, size: Size) -> tuple[object, float | None]:
    """The `segmentation` and its area; `[]` for a plain box."""
    if isinstance(mask, PolygonMask):
        area = sum(map(_compute_polygon_area, mask.polygons))
        return [polygon.round(3).ravel().tolist() for polygon in mask.polygons], area or None
    if mask and (pixel_count := int((bitmap := mask.rasterize()).to_array().sum())):
        return encode_rle(bitmap, size), pixel_count
    return [], None


def build_document(samples: dict[int, Sample], classes: tuple[str, ...], info: dict[str, str]) -> bytes:
    """The COCO JSON of `samples`, whose keys are the image ids. Category ids start at 1: CVAT reserves 0."""
    categories = [{"id": index, "name": name} for index, name in enumerate(classes, 1)]
    images = [{"id": n, "file_name": s.name, "width": s.size[0], "height": s.size[1]} for n, s in samples.items()]
    annotations: list[_OutputAnnotation] = []
    if samples:
        table = [sample.annotations for sample in samples.values()]
        image_ids = np.repeat(list(samples), list(map(len, table))).tolist()
        masks = [mask for item in table for mask in ([None] * len(item) if item.masks is None else item.masks)]
        xywh, labels, crowd, difficult, stated_area = (
            np.concatenate([getattr(item, column) for item in table])
            for column in ("xyxy", "labels", "crowd", "difficult", "area")
        )
        xywh[:, 2:] -= xywh[:, :2]
        area = np.where(np.isnan(stated_area), xywh[:, 2] * xywh[:, 3], stated_area)
        rows, label_columns = labels.nonzero()
        columns = (column[rows].tolist() for column in (xywh.round(3), area.round(3), crowd * 1, difficult * 1))
        entries = zip(rows.tolist(), label_columns.tolist(), *columns, strict=True)
        for number, (row, label, bbox, *values) in enumerate(entries, 1):  # pycocotools reads id 0 as "no match"
            annotations.append(entry := _OutputAnnotation(number, image_ids[row], label + 1, bbox, (), *values))
            if masks[row]:
                entry.segmentation, mask_area = _encode_mask(masks[row], samples[entry.image_id].size)
                if mask_area and math.isnan(stated_area[row]):
                    entry.area = round(mask_area, 3)
    return msgspec.json.encode({"info": info, "images": images, "annotations": annotations, "categories": categories})


def generate_dataset_files(dataset: Dataset, issues: IssueLog) -> Iterator[tuple[str, str | bytes]]:
    yield "images/README.txt", "CVAT and Datumaro require this directory. The images are in train, val and test.\n"
    for split in SPLITS:
        if samples := {index: sample for index, sample in enumerate(dataset.samples, 1) if sample.split == split}:
            yield f"annotations/instances_{split}.json", build_document(samples, dataset.classes, {})
