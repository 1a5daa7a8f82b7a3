"""Windows on an image: around boxes, away from them, or tiling it."""

import math

import numpy as np

from codebrim_tools.imaging.image_io import DecodedImage, get_image_size
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array, Size

_MIN_WINDOW_FRACTION = 0.02  # of `frame_size`, so that the window of a hairline box includes context
_BORDER_COLOR = (128, 128, 128)


def compute_crop_windows(xyxy: Array, frame_size: int, context: float) -> Array:
    """`cxcywh` of the region that is cropped for each box. `frame_size` is the longer side of its image or tile."""
    cxcywh = boxes.to_cxcywh(xyxy)
    window_sizes = np.maximum(cxcywh[:, 2:], _MIN_WINDOW_FRACTION * frame_size)
    return np.concatenate([cxcywh[:, :2], window_sizes * context], 1)


def sample_background_window(occupied: Array, size: Size, window_sizes: Array, rng: "np.random.Generator") -> Array:
    """Position each of `window_sizes` (N, 2) at random. Return the first clear of boxes, as `cxcywh` (0 or 1, 4)."""
    corners = rng.random(window_sizes.shape) * (size - window_sizes)
    candidates = np.concatenate([corners, corners + window_sizes], 1)
    return boxes.to_cxcywh(candidates[~boxes.compute_intersection(candidates[:, None], occupied).any(1)][:1])


def extract_crops(image: DecodedImage, cxcywh: Array, crop_size: int) -> Array:
    """Stretch windows, in pixels of the original, to (N, crop_size, crop_size, 3), padding with gray."""
    import cv2

    pyramid = [image.pixels]
    crops = np.empty((len(cxcywh), crop_size, crop_size, 3), np.uint8)
    for crop, window in zip(crops, cxcywh, strict=True):
        # Sample from a copy that is at most about twice too large, so that thin cracks do not alias away.
        extent = np.sqrt(window[2] * window[3]) * image.pixels.shape[1] / image.size[0]
        level = max(0, int(np.log2(max(extent / crop_size, 1)) + 0.3))
        while len(pyramid) <= level and min(get_image_size(pyramid[-1])) > 8:
            width, height = get_image_size(pyramid[-1])
            pyramid.append(cv2.resize(pyramid[-1], (width // 2, height // 2), interpolation=cv2.INTER_AREA))
        pixels = pyramid[min(level, len(pyramid) - 1)]
        scale = np.divide(get_image_size(pixels), image.size)
        step = window[2:] * scale / crop_size
        origin = (window[:2] - window[2:] / 2) * scale + step / 2 - 0.5
        transform, flags = np.column_stack([np.diag(step), origin]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        crop[:] = cv2.warpAffine(pixels, transform, (crop_size, crop_size), flags=flags, borderValue=_BORDER_COLOR)
    return crops


def compute_tile_windows(size: Size, tile: int, overlap: float) -> list[tuple[int, int, int, int]]:
    """`xyxy` windows that cover an image evenly; none if it fits in one."""
    if max(size) <= tile:
        return []
    max_offsets, stride = [max(length - tile, 0) for length in size], tile * (1 - overlap)
    lefts, tops = (np.linspace(0, offset, math.ceil(offset / stride) + 1).round() for offset in max_offsets)
    return [(int(x), int(y), min(int(x) + tile, size[0]), min(int(y) + tile, size[1])) for y in tops for x in lefts]
