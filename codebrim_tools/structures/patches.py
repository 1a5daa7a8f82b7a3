"""A classification dataset, whatever it was read from."""

from dataclasses import dataclass, replace

import numpy as np

from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.issues import IssueLog


@dataclass(frozen=True, slots=True)
class Patch:
    name: str
    image: FileRef
    labels: tuple[int, ...]
    origin: str  # equal for the patches of one source image
    split: str | None = None
    window: tuple[float, ...] | None = None  # `cxcywh` in the image; None for the full image


@dataclass(frozen=True)
class PatchDataset:
    classes: tuple[str, ...]
    patches: list[Patch]
    multi_label: bool
    issues: IssueLog

    @property
    def has_splits(self) -> bool:
        return any(patch.split for patch in self.patches)

    def select_split(self, split: str) -> "PatchDataset":
        return replace(self, patches=[patch for patch in self.patches if patch.split == split])

    def build_label_matrix(self) -> Array:
        """(N, C) bool."""
        matrix = np.zeros((len(self.patches), len(self.classes)), bool)
        for row, patch in zip(matrix, self.patches, strict=True):
            row[list(patch.labels)] = True
        return matrix
