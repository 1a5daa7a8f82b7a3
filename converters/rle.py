"""COCO's run-length encoding, which runs down the columns of the whole image."""

import re
from itertools import pairwise

import msgspec
import numpy as np

from codebrim_tools.converters.record import ParseContext
from codebrim_tools.converters.shapes import expand_runs, validate_mask_size
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.masks import BitmapMask

_COMPRESSED_COUNT = re.compile(r"[P-o]{0,6}[0-O]")


class Rle(msgspec.Struct, gc=False):
    size: tuple[int, int]  # height, width
    counts: str | list[int]


def _decompress_counts(text: str) -> list[int]:
    """Signed base-32 numbers; from the fourth on, each is relative to the run before last.

    pycocotools offers only the decoded pixels, and does not check that the runs fill the image.
    """
    counts: list[int] = []
    for digits in _COMPRESSED_COUNT.findall(text):
        value = sum((ord(digit) - 48 & 31) << 5 * position for position, digit in enumerate(digits))
        value -= (ord(digits[-1]) - 48 & 16) << 5 * len(digits) - 4
        counts.append(value + counts[-2] if len(counts) > 2 else value)
    return counts


def decode_rle(context: ParseContext, name: str, rle: Rle) -> BitmapMask:
    height, width = rle.size
    validate_mask_size(context, name, width, height)
    counts = _decompress_counts(rle.counts) if isinstance(rle.counts, str) else list(rle.counts)
    left = 0
    if len(counts) > 2:  # the empty columns on both sides are not expanded
        left, right = (max(count - 1, 0) // height for count in (counts[0], counts[-1] * (len(counts) % 2)))
        counts[0], counts[-1], width = counts[0] - left * height, counts[-1] - right * height, width - left - right
    return BitmapMask.from_array(expand_runs(context, name, counts, (width, height)).T, left)


def encode_rle(mask: BitmapMask, size: Size) -> dict[str, object]:
    """With compressed counts, which pycocotools decodes directly."""
    from pycocotools.mask import frPyObjects

    (x1, y1, _, _), (width, height) = mask.xyxy, size
    pixels = mask.to_array()[: max(height - y1, 0), : max(width - x1, 0)]
    columns = np.zeros((pixels.shape[1], height), bool)
    columns[:, y1 : y1 + len(pixels)] = pixels.T
    values = np.concatenate([[False], columns.ravel(), [False]])
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + x1 * height).tolist()]
    counts = [end - start for start, end in pairwise(edges + [width * height] * (edges[-1] < width * height))]
    encoded = frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}
