"""The masks of a survey's findings: their stored form, the effect of a decision, and the files of masks/."""

import re
from collections.abc import Mapping

import msgspec
import numpy as np

from codebrim_tools.imaging.draw import trace_outline
from codebrim_tools.imaging.image_io import encode_png
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.masks import BitmapMask, render_masks
from codebrim_tools.survey.cuts import cut_mask
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.records import Corners, StoredMask

_OUTLINE_TOLERANCE = 1 / 2000  # of the image's longer side
_MAX_BOX_GROWTH = 1.5  # ratio of diagonals; an edited box that exceeds it is no longer described by its mask

Masks = Mapping[str, StoredMask]  # by `DetectedBox.mask`


def build_stored_mask(bitmap: BitmapMask, image_size: Size, tracks: bytes) -> StoredMask:
    return StoredMask(bitmap, trace_outline(bitmap, _OUTLINE_TOLERANCE * max(image_size)), tracks)


def compute_mask_id(mask: StoredMask) -> str:
    return compute_digest(msgspec.msgpack.encode(mask))[:16]


def _round_box(xyxy: Corners) -> list[int]:
    return np.rint(xyxy).astype(int).tolist()


def _compute_diagonal(xyxy: Corners) -> float:
    return float(np.hypot(xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]))


def get_finding_mask(item: ReviewItem, label: str, masks: Masks, image_size: Size) -> StoredMask | None:
    """The mask of one label of `item` after review, or None if only its box describes that label.

    A drawn shape replaces the detected mask. An edited box and a cut clip the mask. A crack's mask does not apply to an
    area class, nor the reverse.
    """
    if (decision := item.shape_decision) and (shape := decision.shape):
        mask = masks.get(decision.shape_mask_id) if is_thin_class(label) or shape.kind == "polygon" else None
        return (
            build_stored_mask(cut_mask(mask.bitmap, item.cuts), image_size, mask.tracks) if mask and item.cuts else mask
        )
    if not item.box or not (mask := masks.get(item.box.mask or "")):
        return None
    if is_thin_class(label) not in map(is_thin_class, item.box.labels):
        return None
    if item.xyxy == item.box.xyxy and not item.cuts:
        return mask
    clipped = mask.bitmap.clip(_round_box(item.xyxy))
    clipped = cut_mask(clipped, item.cuts) if item.cuts else clipped
    if _compute_diagonal(item.xyxy) >= _MAX_BOX_GROWTH * _compute_diagonal(clipped.xyxy):
        return None
    return mask if clipped == mask.bitmap else build_stored_mask(clipped, image_size, mask.tracks)


def build_box_mask(xyxy: Corners) -> BitmapMask:
    x1, y1, x2, y2 = _round_box(xyxy)
    return BitmapMask.from_array(np.ones((max(y2 - y1, 1), max(x2 - x1, 1)), bool), x1, y1)


def encode_label_mask(items: list[ReviewItem], label: str, masks: Masks, image_size: Size) -> bytes:
    """The union of the `items` that have `label`, as a PNG of 0 and 255. An item without a mask fills its box."""
    bitmaps = [
        mask.bitmap if (mask := get_finding_mask(item, label, masks, image_size)) else build_box_mask(item.xyxy)
        for item in items
        if label in item.labels
    ]
    return encode_png(render_masks(bitmaps, image_size).view(np.uint8) * np.uint8(255))


def format_label_directory(label: str) -> str:
    """`label` as one path component. A separator, or a name of only dots, is percent-encoded."""
    return re.sub(r"[/\\\0]|^\.(?=\.*$)", lambda match: f"%{ord(match[0]):02X}", label)
