"""Running the detail network on every pixel of an image, in the smallest equal tiles that cover it."""

import itertools
import math
from collections.abc import Callable

import cv2
import numpy as np

from codebrim_tools.artifacts.segmenter_model import DETAIL_SIZE_MULTIPLE, DETAIL_STRIDE, DETAIL_TILE_SIZE
from codebrim_tools.structures.boxes import Array

_MARGIN = 16  # pixels at a tile's inner edges, whose outputs are taken from its neighbors
_MAX_TILE_SIZE = DETAIL_TILE_SIZE + 128
_MIN_TILE_SIZE = 64
_TILES_PER_CALL = 8


def _split_axis(length: int) -> tuple[int, range]:
    """The tile size, and the tiles' offsets. The last tile can exceed `length`."""
    count = max(math.ceil((length - 2 * _MARGIN) / (_MAX_TILE_SIZE - 2 * _MARGIN)), 1)
    size = math.ceil((length + 2 * _MARGIN * (count - 1)) / count / DETAIL_SIZE_MULTIPLE) * DETAIL_SIZE_MULTIPLE
    size = max(size, _MIN_TILE_SIZE)
    return size, range(0, count * (size - 2 * _MARGIN), size - 2 * _MARGIN)


def predict_in_tiles(pixels: Array, predict: Callable[[list[Array]], Array]) -> Array:
    """Logits (T, H / 2, W / 2), from a function that gives those of equal tiles."""
    height, width = pixels.shape[:2]
    (tile_height, tops), (tile_width, lefts) = _split_axis(height), _split_axis(width)
    padding = 0, tops[-1] + tile_height - height, 0, lefts[-1] + tile_width - width
    pixels = cv2.copyMakeBorder(pixels, *padding, cv2.BORDER_REFLECT)
    corners, logits = list(itertools.product(tops, lefts)), np.empty(0)
    for first in range(0, len(corners), _TILES_PER_CALL):
        chunk = corners[first : first + _TILES_PER_CALL]
        outputs = predict([pixels[top : top + tile_height, left : left + tile_width] for top, left in chunk])
        if not first:
            logits = np.empty((outputs.shape[1], *np.floor_divide(pixels.shape[:2], DETAIL_STRIDE)), np.float32)
        for corner, values in zip(chunk, outputs, strict=True):
            # Each tile overwrites the margin of the tiles above it and to its left, and leaves out its own.
            top, left = (start // DETAIL_STRIDE for start in corner)
            skip_y, skip_x = (min(start, _MARGIN) // DETAIL_STRIDE for start in corner)
            bottom, right = top + values.shape[1], left + values.shape[2]
            logits[:, top + skip_y : bottom, left + skip_x : right] = values[:, skip_y:, skip_x:]
    return logits[:, : math.ceil(height / DETAIL_STRIDE), : math.ceil(width / DETAIL_STRIDE)]
