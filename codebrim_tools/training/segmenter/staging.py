"""Decoding the segmenter's training images once, into pyramids in a temporary file."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from codebrim_tools.imaging.image_io import limit_image_size, read_sample_image, resize_image
from codebrim_tools.storage.cache import create_temporary_array
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.masks import render_masks
from codebrim_tools.system.parallel import map_readable_images

_MAX_BOX_IMAGE_SIZE = 2048  # boxes do not locate single pixels, so such images need not keep every one
_MIN_LEVEL_SIZE = 400


class PyramidLevel(NamedTuple):
    pixels: Array  # (H, W, 3) uint8
    masks: dict[int, Array]  # for each class whose objects all have masks, their coverage (H, W) in 0..255


@dataclass(frozen=True)
class TrainingImage:
    levels: list[PyramidLevel]  # each half the size of the one before; coordinates are those of the first
    xyxy: Array  # (N, 4)
    labels: Array  # (N, C) bool
    annotated_classes: Array  # (C,) bool
    has_cells: bool  # whether a box is a region that contains its class somewhere, and not an object

    @property
    def has_masks(self) -> bool:
        """Whether the image has objects, and all of them have masks."""
        return 0 < len(self.levels[0].masks) == self.labels.any(0).sum()


def _list_masked_classes(sample: Sample) -> list[int]:
    labels, masks = sample.annotations.labels, sample.annotations.masks
    return [] if masks is None else [index for index, rows in enumerate(labels.T) if rows.any() and all(masks[rows])]


def _list_level_sizes(sample: Sample) -> list[Size]:
    is_full_size = sample.annotations.has_cells or _list_masked_classes(sample)
    sizes = [limit_image_size(sample.size, None if is_full_size else _MAX_BOX_IMAGE_SIZE)]
    while max(sizes[-1]) > _MIN_LEVEL_SIZE and min(sizes[-1]) > 1:
        sizes.append((sizes[-1][0] // 2, sizes[-1][1] // 2))
    return sizes


def _stage_sample(sample: Sample, buffer: Array) -> TrainingImage:
    sizes, classes = _list_level_sizes(sample), _list_masked_classes(sample)
    annotations = sample.annotations.rescale_to(sample.size, sizes[0])
    arrays = [read_sample_image(sample, max(sizes[0])).pixels]
    arrays += [np.uint8(255) * render_masks(annotations.get_class_masks(index), sizes[0]) for index in classes]
    levels = []
    for size in sizes:
        for index, array in enumerate(arrays):
            resized = resize_image(array, size)
            arrays[index], buffer = buffer[: resized.size].reshape(resized.shape), buffer[resized.size :]
            arrays[index][:] = resized
        levels.append(PyramidLevel(arrays[0], dict(zip(classes, arrays[1:], strict=True))))
    is_labelled = annotations.labels.any(1)
    xyxy, labels = annotations.xyxy[is_labelled], annotations.labels[is_labelled]
    return TrainingImage(levels, xyxy, labels, annotations.get_annotated_classes(), annotations.has_cells)


def _select_columns(sample: Sample, columns: list[int]) -> Sample:
    annotations = sample.annotations
    labels, annotated_classes = annotations.labels[:, columns], annotations.get_annotated_classes()[columns]
    return replace(sample, annotations=replace(annotations, labels=labels, annotated_classes=annotated_classes))


def stage_images(dataset: Dataset, columns: list[int]) -> list[TrainingImage]:
    """Stage the labels of the classes `columns`. Unreadable images are left out, and logged in `dataset.issues`."""
    if not (samples := [_select_columns(sample, columns) for sample in dataset.samples]):
        return []
    byte_counts = [
        (3 + len(_list_masked_classes(sample))) * sum(width * height for width, height in _list_level_sizes(sample))
        for sample in samples
    ]
    buffers = np.split(create_temporary_array((sum(byte_counts),), np.uint8), np.cumsum(byte_counts)[:-1])
    items = list(zip(samples, buffers, strict=True))
    staged = map_readable_images(lambda item: _stage_sample(*item), items, "staging images", dataset.issues)
    return [image for _, image in staged]
