"""Overlapping tiles of a labelled image."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from codebrim_tools.converters.shapes import crop_mask
from codebrim_tools.imaging.crops import compute_tile_windows
from codebrim_tools.storage.sources import split_name
from codebrim_tools.structures import boxes
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.structures.masks import build_mask_column

_OVERLAP = 0.2
_MIN_VISIBLE_FRACTION = 0.25


def generate_tiles(sample: Sample, tile_size: int) -> Iterator[tuple[Sample, tuple[slice, slice]]]:
    """Each tile's sample and pixel slices.

    A box with a mask shrinks to the part of the mask in the tile. Of other boxes, small fragments are dropped, unless
    they are large for the tile.
    """
    column = sample.annotations.masks
    bitmaps = {row: mask.rasterize() for row, mask in enumerate(() if column is None else column) if mask}
    bitmaps = {row: bitmap for row, bitmap in bitmaps.items() if bitmap.xyxy[2] > bitmap.xyxy[0]}
    box_sizes = sample.annotations.xyxy[:, 2:] - sample.annotations.xyxy[:, :2]
    for x1, y1, x2, y2 in compute_tile_windows(sample.size, tile_size, _OVERLAP):
        size = x2 - x1, y2 - y1
        clipped = boxes.clip_boxes(sample.annotations.xyxy - (x1, y1, x1, y1), size)
        keep = (clipped[:, 2:] - clipped[:, :2] >= _MIN_VISIBLE_FRACTION * np.minimum(box_sizes, size)).all(1)
        masks = None if column is None else build_mask_column([None] * len(column))
        for row, bitmap in bitmaps.items():
            assert masks is not None
            masks[row] = crop_mask(bitmap, (x1, y1, x2, y2))
            clipped[row] = masks[row].xyxy
            keep[row] = clipped[row, 2] > clipped[row, 0]
        annotations = replace(sample.annotations, xyxy=clipped, masks=masks, area=np.full(len(clipped), np.nan))[keep]
        name = f"{split_name(sample.name)[1]}__tile_{x1}_{y1}.jpg"
        yield replace(sample, name=name, size=size, annotations=annotations), (slice(y1, y2), slice(x1, x2))
