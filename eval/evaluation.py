"""The result of scoring a model or a file of detections."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from codebrim_tools.eval import bootstrap, error_analysis
from codebrim_tools.eval.protocols import Protocol, compute_defined_mean
from codebrim_tools.eval.scores import ClassScore, Reliability, Scores, compute_curves, compute_reliability
from codebrim_tools.eval.segmentation import SegmentationScores
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Dataset

EQUAL_RECALL = 0.6  # the fraction of the detector's maximum recall at which false positives are compared


@dataclass(frozen=True)
class Evaluation:
    """`scores` includes the verifier if there is one, and `alone` then holds the scores without it.

    The analysis behind the report is computed on first access.
    """

    source: str  # the model or file
    split: str
    dataset: Dataset  # the images that were scored
    scores: Scores
    alone: Scores | None = None
    warnings: tuple[str, ...] = ()
    not_inspected: tuple[str, ...] = ()  # classes that the model had no training box for
    unverified: tuple[str, ...] = ()  # classes that keep the detector's score, since the verifier did not help on val
    segmentation: SegmentationScores = field(default_factory=SegmentationScores)

    @property
    def has_boxes(self) -> bool:
        """False for data that is labelled only by cell, on which box AP is undefined."""
        return not all(sample.annotations.has_cells for sample in self.dataset.samples)

    @property
    def map(self) -> float:
        return self.scores.map

    @property
    def classes(self) -> dict[str, ClassScore]:
        return self.scores.classes

    @property
    def protocol(self) -> Protocol:
        return self.scores.match_result.protocol

    @property
    def ignored_ground_truth_count(self) -> int:
        """Ground truth boxes marked `difficult` or as crowds, which this protocol does not count."""
        return int((~self.scores.match_result.is_counted).sum())

    @property
    def excluded(self) -> dict[str, int]:
        """The number of images left out because the model was `trained_on` or `tuned_on` them."""
        return self.dataset.issues.count_excluded()

    @cached_property
    def resampled_aps(self) -> Array:
        weights = bootstrap.sample_image_weights(len(self.dataset.samples))
        return bootstrap.resample_aps(self.scores.match_result, weights)

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        return dict(zip(self.classes, map(bootstrap.compute_interval, self.resampled_aps), strict=True))

    @property
    def map_interval(self) -> tuple[float, float]:
        return bootstrap.compute_interval(bootstrap.resample_map(self.resampled_aps))

    @cached_property
    def errors(self) -> error_analysis.DetectionErrors:
        return error_analysis.classify_errors(self.scores.match_result)

    @cached_property
    def map_lost(self) -> dict[str, float]:
        return error_analysis.compute_map_loss(self.scores.match_result, self.errors)

    @cached_property
    def by_size(self) -> dict[str, dict[str, Any]]:
        image_sizes, table = np.array([sample.size for sample in self.dataset.samples]), {}
        for name, (aps, counts) in error_analysis.compute_ap_by_size(self.scores.match_result, image_sizes).items():
            class_aps = dict(zip(self.classes, aps.tolist(), strict=True))
            table[name] = {"map": compute_defined_mean(aps), "truths": int(counts.sum()), "ap": class_aps}
        return table

    @cached_property
    def confusion(self) -> Array:
        return error_analysis.compute_confusion_matrix(self.scores.match_result, self.scores.thresholds)

    @cached_property
    def equal_recall(self) -> dict[str, dict[str, int | None]]:
        """For each class, the false positives without and with the verifier at an equal true positive count."""
        if not self.alone:
            return {}
        curves, table = [compute_curves(scores.match_result) for scores in (self.alone, self.scores)], {}
        for name, detector_only, verified in zip(self.classes, *curves, strict=True):
            if detector_only.true_positives.any():
                count = int(np.ceil(EQUAL_RECALL * detector_only.true_positives[-1]))
                before, after = (curve.count_false_positives_at(count) for curve in (detector_only, verified))
                table[name] = {"hits": count, "alone": before, "verified": after}
        return table

    @cached_property
    def calibration(self) -> list[Reliability]:
        return compute_reliability(self.scores.match_result)

    @property
    def calibration_error(self) -> float:
        """The absolute difference between score and precision, averaged over the detections of `calibration`."""
        counts = [score_bin.detections for score_bin in self.calibration]
        gaps = [abs(score_bin.score - score_bin.hits) for score_bin in self.calibration]
        return float(np.average(gaps, weights=counts)) if counts else np.nan

    @cached_property
    def changed_ground_truth(self) -> dict[str, dict[str, int]]:
        """For each class, the ground truth boxes that the verifier loses and gains at the thresholds in use."""
        if not self.alone:
            return {}
        stages, labels = (self.alone, self.scores), self.scores.match_result.ground_truth.label
        before, after = (error_analysis.find_error_rows(scores.match_result, scores.thresholds)[1] for scores in stages)
        changed_rows = np.setdiff1d(after, before), np.setdiff1d(before, after)
        lost, gained = (np.bincount(labels[rows], minlength=len(self.classes)).tolist() for rows in changed_rows)
        return {name: {"lost": a, "gained": b} for name, a, b in zip(self.classes, lost, gained, strict=True)}

    def as_dict(self) -> dict[str, Any]:
        """What `eval --json` writes, with NaN for null."""

        def build_table(scores: Scores) -> dict[str, Any]:
            classes = {name: asdict(score) for name, score in scores.classes.items()}
            return {"map": scores.map, "classes": classes} | ({"coco": scores.coco} if scores.coco else {})

        result = build_table(self.scores)
        for name, interval in self.intervals.items():
            result["classes"][name] |= {"ap_interval": interval, "inspected": name not in self.not_inspected}
        return {
            "protocol": self.protocol.name,
            "iou": [round(float(value), 4) for value in self.protocol.thresholds],
            "split": self.split,
            "source": self.source,
            "photos": len(self.dataset.samples),
            "verified": self.alone is not None,
            **result,
            "map_interval": self.map_interval,
            "detector_alone": build_table(self.alone) if self.alone else None,
            "false_alarms_at_equal_recall": self.equal_recall,
            "truths_changed_by_verifier": self.changed_ground_truth,
            "calibration_error": self.calibration_error,
            "calibration": [asdict(score_bin) for score_bin in self.calibration],
            "ignored_truths": self.ignored_ground_truth_count,
            "by_size": self.by_size,
            "map_lost": self.map_lost,
            "confusion": {"labels": [*self.classes, None], "counts": self.confusion.tolist()},
            **asdict(self.segmentation),
            "excluded": self.excluded,
            "unreadable": self.dataset.issues["unreadable"],
            "warnings": self.warnings,
        }
