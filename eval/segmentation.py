"""Mask and cell scores of a dataset, accumulated one image at a time."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from codebrim_tools.eval.mask_metrics import compute_cell_scores, count_centerline_matches
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Array, Size
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.masks import render_masks

_CENTERLINE_KEYS = ("matched_predicted", "predicted", "matched_expected", "expected")


@dataclass(frozen=True)
class MaskScore:
    """Pixel counts are summed over images before dividing. NaN is undefined; only thin classes have a centerline."""

    image_count: int  # images whose ground truth has a mask of the class
    image_recall: float  # the fraction of those with a finding of the class
    iou: float
    centerline_precision: float
    centerline_recall: float
    centerline_f1: float


@dataclass(frozen=True)
class CellScore:
    labelled_count: int
    labelled_flagged: float  # a fraction of `labelled_count`
    clean_count: int
    clean_flagged: float


@dataclass(frozen=True)
class SegmentationScores:
    """Each mapping is keyed by class name."""

    masks: dict[str, MaskScore] = field(default_factory=dict)
    cells: dict[str, CellScore] = field(default_factory=dict)
    other_findings_per_image: dict[str, float] = field(default_factory=dict)  # of classes that the cells do not label


def _divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def _count_cells(annotations: Annotations, findings: Detections, label: int) -> dict[str, int]:
    is_flagged, is_labelled = compute_cell_scores(findings, label, annotations.xyxy) > 0, annotations.labels[:, label]
    subsets = {"labelled_cells": is_labelled, "clean_cells": ~is_labelled}
    subsets |= {f"flagged_{key}": subset & is_flagged for key, subset in subsets.items()}
    return {key: int(subset.sum()) for key, subset in subsets.items()}


def _count_pixels(predicted_masks: Array, expected_masks: Array, size: Size, is_thin: bool) -> dict[str, int]:
    predicted, expected = render_masks(predicted_masks, size), render_masks(expected_masks, size)
    counts = {
        "mask_images": int(len(expected_masks) > 0),
        "detected_images": int(len(expected_masks) > 0 and len(predicted_masks) > 0),
        "intersection": int(np.count_nonzero(predicted & expected)),
        "union": int(np.count_nonzero(predicted | expected)),
    }
    if is_thin:
        counts |= zip(_CENTERLINE_KEYS, count_centerline_matches(predicted, expected).tolist(), strict=True)
    return counts


def _compute_mask_score(counts: Counter[str]) -> MaskScore:
    precision = _divide(counts["matched_predicted"], counts["predicted"])
    recall = _divide(counts["matched_expected"], counts["expected"])
    f1 = 2 * precision * recall / (precision + recall) if recall else 0.0
    image_recall = counts["detected_images"] / counts["mask_images"]
    iou = _divide(counts["intersection"], counts["union"])
    return MaskScore(counts["mask_images"], image_recall, iou, precision, recall, f1)


@dataclass(frozen=True)
class SegmentationCounts:
    """Counts by class name. `sum(counts, SegmentationCounts()).compute_scores()` scores a dataset."""

    classes: dict[str, Counter[str]] = field(default_factory=dict)

    @classmethod
    def from_image(
        cls,
        annotations: Annotations,
        detections: Detections,
        thresholds: Sequence[float],
        classes: Sequence[str],
        size: Size,
        not_inspected: Collection[str] = (),
    ) -> "SegmentationCounts":
        """The columns of `annotations`, `detections` and `thresholds` are `classes`; `size` is the upright image's.

        Masks are counted for a class that the image annotates, unless one of its boxes has no mask.
        """
        counts: dict[str, Counter[str]] = {}
        for label, (name, is_annotated) in enumerate(zip(classes, annotations.get_annotated_classes(), strict=True)):
            if name in not_inspected:
                continue
            scores = detections.scores[:, label]
            findings = detections[(scores > 0) & (scores >= thresholds[label])]
            if annotations.has_cells and is_annotated:
                counts[name] = Counter(_count_cells(annotations, findings, label))
            elif annotations.has_cells:
                counts[name] = Counter(other_findings=len(findings), other_images=1)
            elif is_annotated and findings.masks is not None:
                expected = annotations.get_class_masks(label)
                if sum(mask is not None for mask in expected) == annotations.labels[:, label].sum():
                    counts[name] = Counter(_count_pixels(findings.masks, expected, size, is_thin_class(name)))
        return cls(counts)

    def __add__(self, other: "SegmentationCounts") -> "SegmentationCounts":
        sums = {name: counts + self.classes.get(name, Counter()) for name, counts in other.classes.items()}
        return SegmentationCounts(self.classes | sums)

    def compute_scores(self) -> SegmentationScores:
        scores = SegmentationScores()
        for name, counts in self.classes.items():
            labelled_count, clean_count = counts["labelled_cells"], counts["clean_cells"]
            if counts["mask_images"]:
                scores.masks[name] = _compute_mask_score(counts)
            if labelled_count or clean_count:
                labelled_flagged = _divide(counts["flagged_labelled_cells"], labelled_count)
                clean_flagged = _divide(counts["flagged_clean_cells"], clean_count)
                scores.cells[name] = CellScore(labelled_count, labelled_flagged, clean_count, clean_flagged)
            if counts["other_images"]:
                scores.other_findings_per_image[name] = counts["other_findings"] / counts["other_images"]
        return scores
