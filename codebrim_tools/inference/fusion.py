"""Scoring a detector's boxes with the verifier, and fusing the scores of both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from codebrim_tools.artifacts.crop_model import split_outputs
from codebrim_tools.imaging.crops import compute_crop_windows, extract_crops
from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.inference.box_index import BoxIndex
from codebrim_tools.inference.decoding import apply_sigmoid
from codebrim_tools.inference.nms import apply_nms, join_labels
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.detections import Detections

CropBackend = Callable[[Array], Array]  # crops (N, H, W, 3) to outputs (N, K)

MIN_SCORE = 0.02
MAX_BOX_COUNT = 40  # in one frame
_CROP_UNIT = 0.1  # of a crop's side
_NMS_IOU = 0.5


def to_crop_units(xyxy: Array, regions: Array) -> Array:
    """Boxes (N, K, 4) in the verifier's units, relative to the center of each of the N `regions` (cxcywh)."""
    return (xyxy - np.tile(regions[:, None, :2], 2)) / (np.tile(regions[:, None, 2:], 2) * _CROP_UNIT)


def compute_logit(score: Array) -> Array:
    score = np.clip(score, 1e-6, 1 - 1e-6)
    return np.log(score / (1 - score))


@dataclass(frozen=True)
class VerifierOutput:
    """The verifier's outputs for K of an image's detections."""

    rows: Array  # (K,) indices into the detections
    class_logits: Array  # (K, C) that the box fits a defect
    refined_logits: Array  # (K, C) that it does after refinement
    box_deltas: Array  # (K, C, 4) pixels to add to their edges

    def __getitem__(self, index: Any) -> "VerifierOutput":
        return VerifierOutput(*(column[index] for column in vars(self).values()))


@dataclass(frozen=True)
class Verifier:
    predict_crops: CropBackend
    crop_size: int
    context: float
    min_score: float = MIN_SCORE

    def extract_crops(self, image: DecodedImage, xyxy: Array, tile_size: int | None = None) -> tuple[Array, Array]:
        """Return the crops of non-empty boxes, and their windows. `tile_size` is None for an untiled image."""
        regions = compute_crop_windows(xyxy, tile_size or max(image.size), self.context)
        return extract_crops(image, regions, self.crop_size), regions

    def score_boxes(self, image: DecodedImage, xyxy: Array, tile_size: int | None = None) -> VerifierOutput:
        crops, regions = self.extract_crops(image, xyxy, tile_size)
        # A 90 degree rotation activates other filters, so it adds more than a flip. Left edges become top edges.
        outputs = self.predict_crops(np.concatenate([crops, np.rot90(crops, -1, (1, 2))]))
        original, rotated = map(split_outputs, np.split(outputs, 2))
        logits = (original[0] + rotated[0]) / 2, (original[1] + rotated[1]) / 2
        offsets = (original[2] + np.roll(rotated[2], -1, 2) * np.array([1, -1, 1, -1], np.float32)) / 2
        return VerifierOutput(np.arange(len(xyxy)), *logits, offsets * np.tile(regions[:, None, 2:], 2) * _CROP_UNIT)

    def __call__(self, image: DecodedImage, detections: Detections, tile_size: int | None = None) -> VerifierOutput:
        score = detections.scores.max(1, initial=0)
        clipped = boxes.clip_boxes(detections.xyxy, image.size)
        max_count = MAX_BOX_COUNT * (round(np.prod(image.size) / tile_size**2 + 0.5) if tile_size else 1)
        rows = np.flatnonzero((score >= self.min_score) & (boxes.compute_area(clipped) > 0))
        rows = rows[np.argsort(-score[rows], kind="stable")[:max_count]]
        if not len(rows):
            no_logits = detections.scores[:0]
            return VerifierOutput(rows, no_logits, no_logits, np.zeros((*no_logits.shape, 4)))
        return replace(self.score_boxes(image, clipped[rows], tile_size), rows=rows)


def compute_fusion_features(detections: Detections, output: VerifierOutput) -> Array:
    """(K, C, 5): the detector's logit, the verifier's two, the coverage by a better box of the class, and 1."""
    verified = detections[output.rows]
    logits = np.stack([compute_logit(verified.scores), output.class_logits, output.refined_logits], 2)
    mean_scores = np.where(verified.scores > 0, apply_sigmoid(logits.mean(2)), 0)
    max_coverage = np.zeros(mean_scores.shape)
    for rows in BoxIndex(verified.xyxy).split_by_cell():
        xyxy, areas = verified.xyxy[rows], boxes.compute_area(verified.xyxy[rows])
        overlap = boxes.compute_intersection(xyxy[:, None], xyxy) / np.maximum(np.minimum(areas[:, None], areas), 1e-9)
        coverage = [((column > column[:, None]) * column * overlap).max(1, initial=0) for column in mean_scores[rows].T]
        max_coverage[rows] = np.maximum(max_coverage[rows], np.transpose(coverage))
    return np.dstack([logits, max_coverage, np.ones_like(mean_scores)])


@dataclass(frozen=True)
class Fusion:
    """For each class, the final score is the sigmoid of its weights times `compute_fusion_features`."""

    weights: list[list[float] | None]  # None keeps the detector's score
    refinement_weights: list[float]  # for each class, the fraction of `box_deltas` that is applied

    def refine_boxes(self, detections: Detections, output: VerifierOutput, size: boxes.Size) -> Array:
        """Return the verified boxes (K, 4), each refined by the deltas of its highest-scoring class."""
        verified = detections[output.rows]
        labels = verified.scores.argmax(1)
        box_deltas = np.array(self.refinement_weights)[labels, None] * output.box_deltas[np.arange(len(labels)), labels]
        refined = boxes.clip_boxes(verified.xyxy + box_deltas, size)
        return np.where((refined[:, 2:] > refined[:, :2]).all(1, keepdims=True), refined, verified.xyxy)

    def rescore_detections(self, detections: Detections, output: VerifierOutput, size: boxes.Size) -> Detections:
        """Keeps the order of the rows. Boxes that the verifier did not score are unchanged."""
        xyxy, scores, features = (
            detections.xyxy.copy(),
            detections.scores.copy(),
            compute_fusion_features(detections, output),
        )
        for label, weights in enumerate(self.weights):
            if weights:
                fused = np.maximum(apply_sigmoid(features[:, label] @ weights), 1e-6)
                scores[output.rows, label] = np.where(detections.scores[output.rows, label] > 0, fused, 0)
        xyxy[output.rows] = self.refine_boxes(detections, output, size)
        return Detections(xyxy, scores)

    def suppress_duplicates(self, rescored: Detections) -> Detections:
        """Refined boxes can overlap, and so need another NMS."""
        return join_labels(apply_nms(rescored, _NMS_IOU, vote=_NMS_IOU)) if any(self.refinement_weights) else rescored

    def __call__(self, detections: Detections, output: VerifierOutput, size: boxes.Size) -> Detections:
        return self.suppress_duplicates(self.rescore_detections(detections, output, size))
