"""Validating a record against its image: the coordinate frame of its boxes, and their repairs."""

import math

import numpy as np

from codebrim_tools.converters.mask_files import FileMask, MaskSource
from codebrim_tools.converters.record import ParsedImage
from codebrim_tools.converters.shapes import clip_mask, orient_mask
from codebrim_tools.imaging.image_io import ImageHeader
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Size, has_same_aspect
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import Mask, PolygonMask, build_mask_column
from codebrim_tools.system.errors import CodebrimError

_NO_ROWS = np.zeros((0, 7))


def _boxes_fit(record: ParsedImage, size: Size) -> bool:
    return all(box.xyxy[2] <= size[0] * 1.01 and box.xyxy[3] <= size[1] * 1.01 for box in record.boxes)


def _uses_stored_frame(record: ParsedImage, header: ImageHeader, name: str, issues: IssueLog) -> bool:
    """For an image with an EXIF rotation: whether the boxes were drawn on its stored pixels."""
    tag = record.size
    fits_stored = tag is not None and has_same_aspect(tag, header.stored_size)
    fits_upright = tag is not None and has_same_aspect(tag, header.size)
    if record.frame == "stored":  # CODEBRIM's rule, unless both the tag and the boxes contradict it
        return fits_stored or not fits_upright or _boxes_fit(record, header.stored_size)
    if fits_stored != fits_upright:
        return fits_stored
    if _boxes_fit(record, header.stored_size) and not _boxes_fit(record, header.size):
        return True
    issues["exif_assumed"].append(name)
    return False


def _resolve_frame(
    record: ParsedImage, header: ImageHeader, name: str, issues: IssueLog
) -> tuple[Size, tuple[float, float], bool]:
    """The size of the pixels that the boxes refer to, the scale to them, and whether they must be rotated upright."""
    if record.frame == "relative":
        return header.size, header.size, False
    if record.frame == "upright":
        return header.size, (1, 1), False
    rotate = header.orientation != 1 and _uses_stored_frame(record, header, name, issues)
    if rotate:
        issues["exif_turned"].append(name)
    size, tag = header.stored_size if rotate else header.size, record.size
    if tag is None:
        issues["size_missing"].append(name)
    elif tag != size and has_same_aspect(tag, size):
        issues["size_scaled"].append(name)
        return size, (size[0] / tag[0], size[1] / tag[1]), rotate
    elif tag != size and record.frame == "mask":
        raise CodebrimError(
            f"{record.origin}: is {tag[0]}x{tag[1]}, but {name} is {size[0]}x{size[1]}; resize the mask"
        )
    elif tag != size and not (rotate and tag == header.size):
        issues["size_wrong"].append(f"{name}: tagged {tag[0]}x{tag[1]}, is {size[0]}x{size[1]}")
    return size, (1, 1), rotate


def _get_mask_key(mask: Mask | None) -> object:
    return tuple(polygon.tobytes() for polygon in mask.polygons) if isinstance(mask, PolygonMask) else mask


def normalize_annotations(
    record: ParsedImage,
    header: ImageHeader,
    name: str,
    columns: dict[str, int],
    class_count: int,
    issues: IssueLog,
    sanitize_boxes: bool,
    has_cells: bool = False,
    mask_source: MaskSource | None = None,
) -> Annotations:
    """The record's boxes in pixels of the upright image. Rows with the same corners and mask become one box.

    `columns` gives the column of each selected class. Without `sanitize_boxes`, no box is clipped, dropped or
    merged, as parity with other tools' metrics requires. `mask_source` gives a mask to each box that has none.
    """
    (width, height), (scale_x, scale_y), rotate = _resolve_frame(record, header, name, issues)
    tolerance = 1e-6 * max(width, height)  # six decimals of YOLO text can overshoot by this much
    rows: list[tuple[float, ...]] = []
    row_labels: list[list[str]] = []
    masks: list[Mask | None] = []
    row_by_key: dict[object, int] = {}
    for box in record.boxes:
        selected, mask = box.labels, box.mask
        if len(selected) != 1 or selected[0] not in columns:
            selected = [label for label in box.labels if label in columns]
            if len(selected) < len(box.labels):
                issues["unselected"] += [name] * (len(box.labels) - len(selected))
                if not selected and not has_cells:
                    continue
        x1, y1, x2, y2 = box.xyxy
        x1, y1, x2, y2 = x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y
        if sanitize_boxes and not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            if min(x2, width) <= max(x1, 0) or min(y2, height) <= max(y1, 0):
                issues["no_area"].append(name)
                continue
            if max(-x1, -y1, x2 - width, y2 - height) > tolerance:
                issues["clipped"].append(name)
                x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        area = box.area * scale_x * scale_y if box.area >= 0 else math.nan  # the one NaN object equals itself in a key
        values = x1, y1, x2, y2, box.difficult, box.crowd, area
        key = (values, _get_mask_key(mask)) if mask else values
        if sanitize_boxes and (row := row_by_key.setdefault(key, len(rows))) < len(rows):
            if any(label in row_labels[row] for label in selected):
                issues["duplicate_box"].append(name)
            row_labels[row] = row_labels[row] + selected
            continue
        if mask:
            labelled_size = (1, 1) if record.frame == "relative" else (round(width / scale_x), round(height / scale_y))
            mask = mask if labelled_size == (width, height) else mask.rescale(labelled_size, (width, height))
            mask = clip_mask(mask, (width, height))
            mask = orient_mask(mask, header) if rotate else mask
        rows.append(values)
        row_labels.append(selected)
        masks.append(mask)
    table = np.array(rows or _NO_ROWS, float)
    xyxy = header.orient_boxes(table[:, :4]) if rotate else table[:, :4]
    labels = np.zeros((len(rows), class_count), bool)
    for row, names in enumerate(row_labels):
        for label in names:
            labels[row, columns[label]] = True
    if mask_source:
        for row, corners in enumerate(xyxy.tolist()):
            masks[row] = masks[row] or FileMask(mask_source, tuple(row_labels[row]), tuple(corners), header.size)
    mask_column = build_mask_column(masks) if any(masks) or mask_source or record.frame == "mask" else None
    flags = table.astype(bool)
    return Annotations(xyxy, labels, flags[:, 4], flags[:, 5], table[:, 6], mask_column, None, has_cells)
