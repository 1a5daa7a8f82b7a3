"""The per-class table: AP, and precision, recall and F1 at a threshold."""

from dataclasses import dataclass

import numpy as np

from codebrim_tools.eval import protocols
from codebrim_tools.eval.protocols import COCO_SIZES, PROTOCOLS, MatchResult, Protocol, match_detections
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable
from codebrim_tools.system.summary import summarize_fields

DEFAULT_THRESHOLD = 0.25


@dataclass(frozen=True)
class ClassScore:
    """NaN stands for undefined. Precision, recall and F1 are at the protocol's lowest IoU."""

    ap: float
    truths: int
    threshold: float
    precision: float
    recall: float
    f1: float
    true_positives: int
    false_positives: int


@dataclass(frozen=True)
class Curve:
    """One class's running counts, at each distinct score from the highest down."""

    score: Array
    true_positives: Array
    false_positives: Array
    ground_truth_count: int

    @property
    def precision(self) -> Array:
        return self.true_positives / np.maximum(self.true_positives + self.false_positives, 1)

    @property
    def recall(self) -> Array:
        return self.true_positives / max(self.ground_truth_count, 1)

    @property
    def f1(self) -> Array:
        detection_count = self.true_positives + self.false_positives
        return 2 * self.true_positives / np.maximum(detection_count + self.ground_truth_count, 1)

    def get_threshold(self, point: int) -> float:
        """Halfway to the next score, or to 0, so that rounding cannot move a detection across it."""
        return float(self.score[point : point + 2].sum(dtype=float) / 2)

    def count_false_positives_at(self, true_positive_count: int) -> int | None:
        """The false positives at `true_positive_count`; None if the curve never reaches it."""
        point = int(np.searchsorted(self.true_positives, true_positive_count))
        return int(self.false_positives[point]) if point < len(self.true_positives) else None


def compute_curves(result: MatchResult) -> list[Curve]:
    (tp, fp), curves = result.classify_detections(), []
    for rows, count in zip(result.get_class_slices(), result.count_ground_truth(), strict=True):
        score = result.detections.score[rows]
        last = np.flatnonzero(np.diff(score, append=-np.inf))
        curves.append(Curve(score[last], np.cumsum(tp[rows])[last], np.cumsum(fp[rows])[last], int(count)))
    return curves


def compute_voc_curves(detections: DetectionTable, ground_truth: GroundTruthTable, class_count: int) -> list[Curve]:
    return compute_curves(match_detections(detections, ground_truth, class_count, PROTOCOLS["voc12"])[0])


def choose_thresholds(detections: DetectionTable, ground_truth: GroundTruthTable, class_count: int) -> list[float]:
    """For each class, the threshold of the best F1. Call it on `val`, never on `test`."""
    curves = compute_voc_curves(detections, ground_truth, class_count)
    return [c.get_threshold(int(c.f1.argmax())) if c.true_positives.any() else DEFAULT_THRESHOLD for c in curves]


@dataclass(frozen=True)
class Reliability:
    score: float  # the mean of a score bin of width 0.1
    hits: float  # the precision in the bin
    detections: int


def compute_reliability(result: MatchResult) -> list[Reliability]:
    """Bins from score 0.1 up: the many detections below are nearly all false, and would hide a miscalibration."""
    (tp, fp), scores = result.classify_detections(), result.detections.score
    bin_index = np.minimum((scores * 10).astype(int), 9)
    bins = [(tp | fp) & (bin_index == index) for index in range(1, 10)]
    return [Reliability(float(scores[b].mean()), float(tp[b].mean()), int(b.sum())) for b in bins if b.any()]


@dataclass(frozen=True)
class Scores:
    map: float
    classes: dict[str, ClassScore]
    coco: dict[str, float] | None  # the twelve figures, under that protocol
    match_result: MatchResult

    __repr__ = summarize_fields

    @property
    def thresholds(self) -> Array:
        return np.array([score.threshold for score in self.classes.values()])


def score_detections(
    table: DetectionTable,
    ground_truth: GroundTruthTable,
    names: tuple[str, ...],
    protocol: Protocol,
    thresholds: list[float],
) -> Scores:
    coco = protocol.name == "coco"
    results = match_detections(table, ground_truth, len(names), protocol, list(COCO_SIZES.values()) if coco else [None])
    result = results[0]
    ap = result.average_precisions.mean(1)
    labels = result.detections.label
    selected = result.detections.score >= np.array(thresholds)[labels]
    tp, fp = (np.bincount(labels[mask & selected], minlength=len(names)) for mask in result.classify_detections())
    counts = result.count_ground_truth()
    with np.errstate(invalid="ignore"):
        precision, recall, f1 = tp / (tp + fp), tp / counts, np.where(counts, 2 * tp / (tp + fp + counts), np.nan)
    columns = [column.tolist() for column in (ap, counts, np.array(thresholds), precision, recall, f1, tp, fp)]
    classes = {name: ClassScore(*row) for name, *row in zip(names, *columns, strict=True)}
    coco_metrics = protocols.compute_coco_metrics(results) if coco else None
    return Scores(protocols.compute_defined_mean(ap), classes, coco_metrics, result)
