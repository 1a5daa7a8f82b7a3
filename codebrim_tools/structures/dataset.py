"""A detection dataset, whatever format it was read from."""

from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Literal

import numpy as np

from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.class_names import CODEBRIM_CLASSES as CODEBRIM_CLASSES
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.tables import GroundTruthTable
from codebrim_tools.system.errors import CodebrimError

SPLITS = ("train", "val", "test")
ANNOTATED_FILE = "annotated.txt"  # lists the classes that a dataset annotates
SOURCE_FORMATS = ("codebrim", "voc", "yolo", "coco", "cvat", "labelme", "label-studio", "masks", "cells", "patches")


@dataclass(frozen=True, slots=True)
class OriginalImage:
    """The image from which `convert` derived a sample by resizing, re-encoding or tiling."""

    digest: str  # of the original file's bytes
    size: Size  # of the sample's content in pixels of the upright original; for a tile, the tile's own size


@dataclass(frozen=True, slots=True)
class Sample:
    """One image and its boxes."""

    name: str  # the image's path in its dataset
    image: FileRef | None  # None if only the labels are available
    size: Size  # of the upright image
    annotations: Annotations
    split: str | None = None
    coco_id: int | str | None = None
    original: OriginalImage | None = None  # None if `image` is itself the original
    is_clean: bool = False  # free of every defect, including classes that its dataset does not name
    coco_categories: dict[int, int] | None = None  # the column of each category id of its file; -1 if not selected

    def with_name(self, name: str) -> "Sample":
        """As `replace`, in half its time."""
        return Sample(name, *_get_sample_values(self))


_get_sample_values = attrgetter(*(column.name for column in fields(Sample)[1:]))


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    samples: list[Sample]
    format: str = ""
    issues: IssueLog = field(default_factory=IssueLog)
    states_annotated_classes: bool = False  # the samples' `annotated_classes` hold even for classes without a label

    @property
    def has_masks(self) -> bool:
        return any(sample.annotations.masks is not None for sample in self.samples)

    @property
    def has_cells(self) -> bool:
        return any(sample.annotations.has_cells for sample in self.samples)

    @property
    def has_splits(self) -> bool:
        return any(sample.split for sample in self.samples)

    def select_split(self, split: str) -> "Dataset":
        return replace(self, samples=[sample for sample in self.samples if sample.split == split])

    def count_labels(self) -> Array:
        """(images, C): how many boxes of each image carry each label."""
        counts = np.zeros((len(self.samples), len(self.classes)), int)
        for row, sample in zip(counts, self.samples, strict=True):
            row[:] = sample.annotations.labels.sum(0)
        return counts

    def list_flagged_boxes(self, flag: Literal["difficult", "crowd"]) -> list[str]:
        """The image's name for each box that has `flag`."""
        return [sample.name for sample in self.samples for value in getattr(sample.annotations, flag).tolist() if value]

    def build_ground_truth_table(self) -> GroundTruthTable:
        return GroundTruthTable.from_annotations([sample.annotations for sample in self.samples])

    def find_used_classes(self) -> Array:
        """(C,) bool: whether any box carries each label."""
        return self.count_labels().sum(0) > 0

    def count_by_split(self) -> tuple[dict[str, int], dict[str, dict[str, int]]]:
        """Images for each split, and labels for each class and split. Without splits there is one, `all`."""
        image_counts, labels = {}, {}
        for split in SPLITS if self.has_splits else ("all",):
            matrices = [sample.annotations.labels for sample in self.samples if (sample.split or "all") == split]
            image_counts[split] = len(matrices)
            labels[split] = np.concatenate([np.zeros((0, len(self.classes)), bool), *matrices]).sum(0).tolist()
        by_class = {name: {key: labels[key][column] for key in labels} for column, name in enumerate(self.classes)}
        return image_counts, by_class

    def with_readable_samples(self, samples: list[Sample]) -> "Dataset":
        """This dataset with only the `samples` whose images could be decoded; there must be some."""
        if not samples:
            raise CodebrimError(f"no image can be read; the first: {self.issues['unreadable'][0]}")
        return replace(self, samples=samples)
