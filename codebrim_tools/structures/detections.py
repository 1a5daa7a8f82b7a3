"""The detections of one image."""

from dataclasses import dataclass
from typing import Any

from codebrim_tools.structures.boxes import Array


@dataclass(frozen=True, slots=True)
class Detections:
    """A score of 0 means that the box does not carry that label."""

    xyxy: Array  # (N, 4)
    scores: Array  # (N, C)
    masks: Array | None = None  # (N,) of `BitmapMask | None`

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: Any) -> "Detections":
        return Detections(self.xyxy[index], self.scores[index], None if self.masks is None else self.masks[index])
