"""The findings of one image, with the scores of both stages."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from codebrim_tools.inference.box_index import BoxIndex
from codebrim_tools.inference.decoding import apply_sigmoid
from codebrim_tools.inference.fusion import VerifierOutput
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.detections import Detections
from codebrim_tools.system.summary import summarize_fields

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Findings:
    """A row for each box, the best first, and a column for each of `classes`. A box can have several labels."""

    classes: tuple[str, ...]
    size: Size  # width and height of the upright image
    xyxy: Array  # (N, 4) in its pixels
    scores: Array  # (N, C) final; 0 where the box does not have that label
    detector_scores: Array  # (N, C)
    verifier_scores: Array  # (N, C); NaN where the verifier did not score the box
    masks: Array | None = None  # (N,) of `BitmapMask | None`; None if the model has no segmenter
    is_unfamiliar: bool = False  # whether the image is unlike the segmenter's training images

    __repr__ = summarize_fields

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each box and label."""
        import pandas

        box, label = np.nonzero(self.scores)
        columns = {"box": box, "label": np.array(self.classes)[label], "score": self.scores[box, label]}
        return pandas.DataFrame(columns | dict(zip(("x1", "y1", "x2", "y2"), self.xyxy[box].T, strict=True)))

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, index: Any) -> "Findings":
        rows = np.atleast_1d(np.arange(len(self))[index])
        columns = ("xyxy", "scores", "detector_scores", "verifier_scores", *["masks"] * (self.masks is not None))
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    @property
    def labels(self) -> list[list[str]]:
        return [[self.classes[label] for label in np.flatnonzero(row)] for row in self.scores]

    def select_labels(self, label_mask: Array) -> "Findings":
        """Keep the labels where `label_mask` (N, C) is True, and the boxes that still have one."""
        scores = np.where(label_mask, self.scores, 0)
        return replace(self, scores=scores)[np.argsort(-scores.max(1), kind="stable")[: scores.any(1).sum()]]


@dataclass(frozen=True)
class StageOutputs:
    """One image's detections after each stage of the pipeline."""

    detector_only: Detections
    verifier_output: VerifierOutput | None
    rescored: Detections  # row for row with `detector_only`
    final: Detections
    is_unfamiliar: bool = False

    def build_findings(
        self, classes: tuple[str, ...], size: Size, thresholds: list[float], detector_thresholds: list[float]
    ) -> tuple[Findings, Findings]:
        """Return the findings that reach `thresholds`, and those that only the verifier's score rejects."""
        proposals, verifier_scores = self.detector_only, np.full(self.detector_only.scores.shape, np.nan)
        if output := self.verifier_output:
            verifier_scores[output.rows] = apply_sigmoid((output.class_logits + output.refined_logits) / 2)
        final = self.final[(self.final.scores >= np.maximum(thresholds, 1e-30)).any(1)]
        stage_scores = np.stack([final.scores.astype(float), np.full(final.scores.shape, np.nan)])
        rescored_index = BoxIndex(self.rescored.xyxy)
        for row, label in np.argwhere(final.scores):  # NMS keeps scores, so a score leads back to its row
            candidates = rescored_index.find_candidates(final.xyxy[row])
            candidates = candidates[self.rescored.scores[candidates, label] == final.scores[row, label]]
            if not len(candidates):  # an instance of the segmenter, which has no other score
                continue
            source = candidates[boxes.compute_iou(final.xyxy[row], self.rescored.xyxy[candidates]).argmax()]
            stage_scores[:, row, label] = proposals.scores[source, label], verifier_scores[source, label]
        accepted = Findings(
            classes, size, final.xyxy, final.scores, stage_scores[0], stage_scores[1], final.masks, self.is_unfamiliar
        )
        accepted = accepted.select_labels(final.scores >= thresholds)
        is_rejected = (proposals.scores >= detector_thresholds) & (self.rescored.scores < thresholds)
        accepted_index = BoxIndex(accepted.xyxy)
        for row, label in np.argwhere(is_rejected):
            neighbors = accepted_index.find_candidates(proposals.xyxy[row])
            neighbors = neighbors[accepted.scores[neighbors, label] > 0]
            is_rejected[row, label] = (boxes.compute_iou(proposals.xyxy[row], accepted.xyxy[neighbors]) < 0.5).all()
        rejected = Findings(classes, size, proposals.xyxy, self.rescored.scores, proposals.scores, verifier_scores)
        return accepted, rejected.select_labels(is_rejected)
