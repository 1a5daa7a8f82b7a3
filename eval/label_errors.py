"""Scoring labels that are probably missing, loose or of the wrong class, from a model's detections.

A label error leaves a confident detection that no label explains, or a label that no detection supports. These
features are weighted by logistic regressions, which were fitted to errors injected into the val split of concrete3.
"""

from dataclasses import dataclass

import numpy as np

from codebrim_tools.eval.matching import query_intersections
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.structures.suspect import SuspectLabel
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.system.errors import CodebrimError

# The last weight of each is the intercept.
_LABEL_WEIGHTS = np.array([-1.47, 1.03, 1.12, 0.59])  # support, detection of another class, adjacent detection
_VERIFIED_LABEL_WEIGHTS = np.array([-1.0, 0.84, 1.22, -0.64, 0.29, 2.27, 0.0])  # then both fits, and drift
_MISSING_WEIGHTS = np.array([1.62, -1.87, -2.5, -0.89])  # score, IoU with any label, nesting in a label of its class
_MIN_SCORE = 0.05
_MIN_PROBABILITY = 0.005


@dataclass(frozen=True)
class LabelVerification:
    """A verifier's output for an image's N labelled boxes."""

    fit: Array  # (N, C) the probability that each box fits each class
    xyxy: Array  # (N, 4) the refined boxes
    drift: Array  # (N,) the displacement of their centers, in tenths of a crop


def _apply_ramp(values: Array, low: float, high: float) -> Array:
    return np.clip((values - low) / (high - low), 0, 1)


def _predict_probability(features: list[Array], weights: Array) -> Array:
    return 1 / (1 + np.exp(-(np.column_stack(features) @ weights[:-1] + weights[-1])))


def _find_maximums(values: Array, rows: Array, row_count: int) -> Array:
    """For each row, the largest of its `values`, or 0."""
    maximums = np.zeros(row_count)
    np.maximum.at(maximums, rows, values)
    return maximums


def _center_boxes(xyxy: Array) -> Array:
    return boxes.from_cxcywh(boxes.to_cxcywh(xyxy) * (0, 0, 1, 1))


def find_suspect_labels(
    sample: Sample, detections: DetectionTable, classes: tuple[str, ...], verification: LabelVerification | None
) -> list[SuspectLabel]:
    if sample.annotations.has_cells:
        raise CodebrimError(f"{sample.name}: is labelled by cell, and --model checks only boxes; leave out --model")
    detections = detections[sample.annotations.get_annotated_classes()[detections.label]]
    box, label = np.nonzero(sample.annotations.labels & ~sample.annotations.crowd[:, None])
    xyxy = sample.annotations.xyxy[box]
    # Only a detection and a label that intersect give evidence. Their pairs are sorted by label, then detection.
    pairs = np.hstack([np.zeros((2, 0), int), *query_intersections(detections.xyxy, xyxy)])
    detection_rows, label_rows = pairs[:, np.lexsort(pairs)]
    detected_xyxy, labelled_xyxy = detections.xyxy[detection_rows], xyxy[label_rows]
    overlap = boxes.compute_iou(detected_xyxy, labelled_xyxy)
    same_class = detections.label[detection_rows] == label[label_rows]
    agreement = same_class * _apply_ramp(overlap, 0.35, 0.65)
    unexplained = detections.score * (1 - _find_maximums(agreement, detection_rows, len(detections)))
    confused = ~same_class * _apply_ramp(overlap, 0.3, 0.6) * unexplained[detection_rows]
    shape_iou = boxes.compute_iou(_center_boxes(detected_xyxy), _center_boxes(labelled_xyxy)) ** 2
    adjacent = same_class * _apply_ramp(overlap, 0.1, 0.2) * (overlap < 0.6) * shape_iou * unexplained[detection_rows]

    evidence = agreement * detections.score[detection_rows], confused, adjacent
    support, max_confused, max_adjacent = (_find_maximums(values, label_rows, len(box)) for values in evidence)
    features = [np.log(values + 0.01) for values in (support, max_confused, max_adjacent)]
    fit, other_fit = np.zeros(len(box)), np.zeros((len(box), len(classes)))
    if verification:
        fit, other_fit = verification.fit[box, label], (verification.fit * ~sample.annotations.labels)[box]
        features += [np.log(fit + 0.003), np.log(other_fit.max(1) + 0.003), verification.drift[box]]
    probability = _predict_probability(features, _VERIFIED_LABEL_WEIGHTS if verification else _LABEL_WEIGHTS)

    suspects, explained = [], np.zeros(len(detections))
    starts = np.searchsorted(label_rows, np.arange(len(box) + 1))
    for row in np.flatnonzero(probability >= _MIN_PROBABILITY):
        class_evidence = max(max_confused[row], other_fit[row].max())
        is_wrong_class = class_evidence > max(max_adjacent[row], fit[row], 0.05 * bool(verification))
        candidates = (confused if is_wrong_class else adjacent)[starts[row] : starts[row + 1]]
        if candidates.max(initial=0) > (other_fit[row].max() / 2 if is_wrong_class else _MIN_SCORE):
            best = detection_rows[starts[row] + candidates.argmax()]
            explained[best] = max(explained[best], probability[row])
            suggested, suggested_xyxy = detections.label[best], detections.xyxy[best]
        else:
            suggested = other_fit[row].argmax() if is_wrong_class else label[row]
            suggested_xyxy = verification.xyxy[box[row]] if verification and not is_wrong_class else xyxy[row]
        labelled = classes[label[row]], xyxy[row].tolist()
        kind = "wrong_class" if is_wrong_class else "loose"
        suggestion = classes[suggested], suggested_xyxy.tolist()
        suspects.append(SuspectLabel(sample.name, kind, float(probability[row]), *labelled, *suggestion))

    # A detection inside a labelled defect, or that spans several, is no evidence of a missing label.
    min_area = np.maximum(np.minimum(boxes.compute_area(detected_xyxy), boxes.compute_area(labelled_xyxy)), 1e-9)
    nested = same_class * boxes.compute_intersection(detected_xyxy, labelled_xyxy) / min_area
    features = [np.log(detections.score + 0.01)]
    features += [_find_maximums(values, detection_rows, len(detections)) for values in (overlap, nested)]
    missing = _predict_probability(features, _MISSING_WEIGHTS)
    is_missing = (unexplained > _MIN_SCORE) & (missing >= _MIN_PROBABILITY) & (missing > explained)
    for row in np.flatnonzero(is_missing):
        labelled = classes[detections.label[row]], detections.xyxy[row].tolist()
        suspects.append(SuspectLabel(sample.name, "missing", float(missing[row]), *labelled, *labelled))
    return suspects
