"""The ground truth of one image."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from codebrim_tools.structures.boxes import Array, Size, rescale_boxes
from codebrim_tools.structures.masks import Mask, build_mask_column


@dataclass(frozen=True, slots=True)
class Annotations:
    """The labelled boxes of one image. A box can carry several labels."""

    xyxy: Array  # (N, 4) float64
    labels: Array  # (N, C) bool
    difficult: Array  # (N,) bool: VOC's flag; missing such a box is not an error
    crowd: Array  # (N,) bool: COCO's flag; a region of many objects, which need not be detected
    area: Array  # (N,) float64: COCO's stated area, NaN where there is none
    masks: Array | None = None  # (N,) of `Mask | None`
    annotated_classes: Array | None = None  # (C,) bool: those whose absence is known; None for all
    has_cells: bool = False  # the boxes are cells: regions that contain their labels somewhere, and may have none

    @classmethod
    def from_boxes(cls, xyxy: Any, labels: Any) -> Self:
        """Plain boxes, none of them flagged."""
        labels = np.asarray(labels, bool)
        unflagged = np.zeros(len(labels), bool)
        return cls(np.asarray(xyxy, float).reshape(-1, 4), labels, unflagged, unflagged, np.full(len(labels), np.nan))

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: Any) -> "Annotations":
        columns = (array[index] for array in (self.xyxy, self.labels, self.difficult, self.crowd, self.area))
        masks = None if self.masks is None else self.masks[index]
        return Annotations(*columns, masks, self.annotated_classes, self.has_cells)  # type: ignore[call-arg]

    def get_annotated_classes(self) -> Array:
        return np.ones(self.labels.shape[1], bool) if self.annotated_classes is None else self.annotated_classes

    def get_mask(self, row: int) -> Mask | None:
        return None if self.masks is None else self.masks[row]

    def count_plain_boxes(self) -> int:
        """The number of boxes without a mask."""
        return len(self) if self.masks is None else sum(mask is None for mask in self.masks)

    def get_class_masks(self, label: int) -> Array:
        """The masks of the boxes that carry `label`."""
        return build_mask_column([]) if self.masks is None else self.masks[self.labels[:, label]]

    def rescale_to(self, old_size: Size, new_size: Size) -> "Annotations":
        area = self.area * (new_size[0] * new_size[1] / (old_size[0] * old_size[1]))
        masks = self.masks
        if masks is not None and old_size != new_size:
            masks = build_mask_column(mask and mask.rescale(old_size, new_size) for mask in masks)
        return replace(self, xyxy=rescale_boxes(self.xyxy, old_size, new_size), area=area, masks=masks)
