"""Thresholds, and the precision and recall that they gave on `val`."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from codebrim_tools.eval.scores import compute_voc_curves
from codebrim_tools.structures.operating_points import ClassMeasurement, OperatingPoints
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable
from codebrim_tools.system.errors import CodebrimError, validate_threshold
from codebrim_tools.system.logging import logger

_MAX_POINT_COUNT = 400
MIN_BOX_COUNT = 10  # with fewer, the 95% interval of even a perfect result reaches below 72%
_Z_95 = 1.959964


def compute_operating_points(
    detections: DetectionTable, ground_truth: GroundTruthTable, class_count: int, image_count: int
) -> OperatingPoints:
    """The thresholds at which recall rises: between two of them, a lower threshold adds only false positives."""
    points, class_curves = [], compute_voc_curves(detections, ground_truth, class_count)
    for curve in class_curves:
        gains = np.flatnonzero(np.diff(curve.true_positives, prepend=0))[::-1]
        gains = gains[:: len(gains) // _MAX_POINT_COUNT + 1][::-1]
        columns = gains.tolist(), curve.precision[gains].tolist(), curve.recall[gains].tolist()
        points.append([(curve.get_threshold(point), *values) for point, *values in zip(*columns, strict=True)])
    return OperatingPoints(image_count, points, [curve.ground_truth_count for curve in class_curves])  # type: ignore[arg-type]


def validate_threshold_options(threshold: float | None, precision: float | None, recall: float | None) -> None:
    validate_threshold(threshold)
    if sum(value is not None for value in (threshold, precision, recall)) > 1:
        raise CodebrimError("--threshold, --precision and --recall exclude each other; give one")
    for name, value in (("precision", precision), ("recall", recall)):
        if value is not None and not 0 < value <= 1:
            raise CodebrimError(f"--{name} {value:g}: give a fraction between 0 and 1, such as 0.9")


def select_thresholds(
    points: OperatingPoints, defaults: list[float], names: Sequence[str], precision: float | None, recall: float | None
) -> list[float]:
    """Thresholds of the highest recall at `precision`, or the reverse; for an unreachable target, the closest."""
    if precision is None and recall is None:
        return defaults
    measure, column, target = ("precision", 1, precision) if recall is None else ("recall", 2, recall)
    thresholds = []
    for name, class_points, default in zip(names, points.classes, defaults, strict=True):
        reached = max((point[column] for point in class_points), default=0)
        if class_points and reached < (target or 0):
            logger.warning("%s reaches a %s of only %.2f on val; its threshold gives that", name, measure, reached)
        candidates = [point for point in class_points if point[column] >= min(target or 0, reached)]
        thresholds.append(max(candidates, key=lambda point: point[3 - column])[0] if class_points else default)
    return thresholds


def compute_wilson_interval(success_count: int, total_count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of `success_count / total_count`."""
    center = success_count + _Z_95**2 / 2
    radius = _Z_95 * math.sqrt(success_count * (total_count - success_count) / total_count + _Z_95**2 / 4)
    return max((center - radius) / (total_count + _Z_95**2), 0), min((center + radius) / (total_count + _Z_95**2), 1)


def measure_counts(
    threshold: float, ground_truth_count: int, true_positives: int, false_positives: int
) -> ClassMeasurement:
    """Both figures need `MIN_BOX_COUNT` ground truth boxes, and precision needs as many detections too."""
    detection_count = true_positives + false_positives
    precision = true_positives / detection_count if min(detection_count, ground_truth_count) >= MIN_BOX_COUNT else None
    recall = true_positives / ground_truth_count if ground_truth_count >= MIN_BOX_COUNT else None
    return ClassMeasurement(threshold, precision, recall, ground_truth_count, true_positives, false_positives)


def _get_ground_truth_count(points: OperatingPoints, class_index: int) -> int:
    """Without stored counts, the smallest count of which every stored recall is a fraction: a lower bound."""
    if points.ground_truth_counts:
        return points.ground_truth_counts[class_index]
    recalls = (Fraction(recall).limit_denominator(10**6) for *_, recall in points.classes[class_index])
    return math.lcm(*(recall.denominator for recall in recalls))


def measure_threshold(points: OperatingPoints, class_index: int, threshold: float) -> ClassMeasurement:
    """The counts on `val` at `threshold`, interpolated between the two stored points around it."""
    class_points = points.classes[class_index]
    if not class_points or not class_points[-1][0] <= threshold <= class_points[0][0]:
        return ClassMeasurement(threshold, None, None)
    ground_truth_count = _get_ground_truth_count(points, class_index)
    scores, precisions, recalls = np.array(class_points[::-1]).T
    counts = recalls * ground_truth_count, recalls * ground_truth_count / precisions
    true_positives, detection_count = (round(float(np.interp(threshold, scores, column))) for column in counts)
    return measure_counts(threshold, ground_truth_count, true_positives, detection_count - true_positives)
