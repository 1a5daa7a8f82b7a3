"""Boxes of many images as flat columns, one row for each box and label: the form of result files and of metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from codebrim_tools.structures import boxes
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.detections import Detections


@dataclass(frozen=True)
class _BoxTable:
    image: Array  # (N,) index
    label: Array  # (N,) index
    xyxy: Array  # (N, 4)

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, **{name: column[index] for name, column in vars(self).items() if name != "is_scored"})


def _compute_image_indices(images: Sequence[Annotations | Detections]) -> Array:
    return np.repeat(np.arange(len(images)), [len(entry) for entry in images])


@dataclass(frozen=True)
class DetectionTable(_BoxTable):
    score: Array

    @classmethod
    def from_detections(cls, detections: Sequence[Detections]) -> Self:
        scores = np.concatenate([image.scores for image in detections])
        box, label = np.nonzero(scores)
        xyxy = np.concatenate([image.xyxy for image in detections])
        return cls(_compute_image_indices(detections)[box], label, xyxy[box], scores[box, label].astype(float))

    def to_detections(self, image_index: int, class_count: int) -> Detections:
        """The rows of one image, each with one label."""
        rows = self[self.image == image_index]
        return Detections(rows.xyxy, np.eye(class_count)[rows.label] * rows.score[:, None])


@dataclass(frozen=True)
class GroundTruthTable(_BoxTable):
    difficult: Array
    crowd: Array
    area: Array
    is_scored: Array | None = None  # (images, C) bool, not a column: the classes that each image annotates with boxes

    @classmethod
    def from_annotations(cls, annotations: Sequence[Annotations]) -> Self:
        """Cells, and the labels of classes that their image does not annotate, give no row."""
        is_scored = np.array([image.get_annotated_classes() & (not image.has_cells) for image in annotations])
        image_indices = _compute_image_indices(annotations)
        box, label = np.nonzero(np.concatenate([image.labels for image in annotations]) & is_scored[image_indices])
        xyxy, difficult, crowd, stated_area = (
            np.concatenate([getattr(image, column) for image in annotations])[box]
            for column in ("xyxy", "difficult", "crowd", "area")
        )
        area = np.where(np.isnan(stated_area), boxes.compute_area(xyxy), stated_area)
        return cls(image_indices[box], label, xyxy, difficult, crowd, area, None if is_scored.all() else is_scored)

    def select_scored(self, detections: DetectionTable) -> DetectionTable:
        """The `detections` whose image annotates their class; the others are neither true nor false positives."""
        return detections if self.is_scored is None else detections[self.is_scored[detections.image, detections.label]]
