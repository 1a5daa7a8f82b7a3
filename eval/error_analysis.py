"""Error analysis of detections, at the protocol's lowest IoU."""

from dataclasses import dataclass, replace

import numpy as np

from codebrim_tools.eval import protocols
from codebrim_tools.eval.matching import find_overlaps, keep_best_pairs, match_once
from codebrim_tools.eval.protocols import MatchResult, compute_average_precision, compute_defined_mean
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array

ERROR_KINDS = ("duplicate", "wrong_class", "loose_box", "background")
NEAR_MISS_IOU = 0.1  # a box with less IoU than this with every ground truth box is on background
# Fractions of the image's area: COCO's sizes in pixels would call every box of a 16-megapixel image large.
SIZES: dict[str, protocols.Areas] = {"under 1%": (0, 0.01), "1% to 10%": (0.01, 0.1), "over 10%": (0.1, np.inf)}


@dataclass(frozen=True)
class DetectionErrors:
    kind: Array  # for each detection, an index into ERROR_KINDS; -1 if it is no false positive
    target: Array  # the ground truth row of a wrong_class or loose_box detection, else -1


def classify_errors(result: MatchResult) -> DetectionErrors:
    """Give each false positive the first of ERROR_KINDS that applies."""
    detections, ground_truth, min_iou = result.detections, result.ground_truth, result.protocol.thresholds[0]
    false_positive = result.classify_detections()[1]
    pairs = find_overlaps(detections, ground_truth, min(NEAR_MISS_IOU, min_iou), by_class=False)
    pairs = pairs[false_positive[pairs.detections]]
    same_class = detections.label[pairs.detections] == ground_truth.label[pairs.ground_truth]
    is_aligned = pairs.iou >= min_iou
    kind, target = np.where(false_positive, ERROR_KINDS.index("background"), -1), np.full(len(detections), -1)
    # Later entries take precedence. A box that is both loose and of another class has no single fix.
    for name, mask, has_target in (
        ("wrong_class", ~same_class, False),
        ("loose_box", same_class, True),
        ("wrong_class", is_aligned, True),
        ("duplicate", same_class & is_aligned, False),
    ):
        best = keep_best_pairs(pairs[mask])
        kind[best.detections] = ERROR_KINDS.index(name)
        target[best.detections] = best.ground_truth if has_target else -1
    return DetectionErrors(kind, target)


def _find_missed(result: MatchResult, selected: Array | None = None) -> Array:
    """(G,) bool: the counted ground truth boxes that none of the `selected` detections matches."""
    matched = result.matched_rows[:, 0] if selected is None else result.matched_rows[selected[result.paired_rows], 0]
    return result.is_counted & ~np.isin(np.arange(len(result.ground_truth)), matched)


def compute_map_loss(result: MatchResult, errors: DetectionErrors) -> dict[str, float]:
    """The mAP gained by fixing one kind of error. The gains do not add up to 1 - mAP.

    A `wrong_class` or `loose_box` detection becomes a true positive if its target is otherwise missed; all other
    false positives of the kind are removed. `missed` removes the ground truth boxes that no detection is near.
    """
    detections, ground_truth = result.detections, result.ground_truth
    true_positive, false_positive = result.classify_detections()
    is_missed, counts = _find_missed(result), result.count_ground_truth()
    by_score = np.argsort(-detections.score, kind="stable")

    def compute_map(labels: Array, tp: Array, fp: Array, totals: Array) -> float:
        aps = np.full(result.class_count, result.protocol.undefined_ap)
        for label in np.flatnonzero(counts):
            rows = by_score[labels[by_score] == label]
            last = np.flatnonzero(np.diff(detections.score[rows], append=-np.inf))
            tp_sum, fp_sum = (np.cumsum(flags[rows])[last, None] for flags in (tp, fp))
            aps[label] = compute_average_precision(tp_sum, fp_sum, totals[label], result.protocol.points)[0]
        return compute_defined_mean(aps)

    baseline, gains = compute_map(detections.label, true_positive, false_positive, counts), {}
    for index, name in enumerate(ERROR_KINDS):
        is_kind = errors.kind == index
        candidates = by_score[(is_kind & np.append(is_missed, False)[errors.target])[by_score]]
        fixed = candidates[np.unique(errors.target[candidates], return_index=True)[1]]
        labels, tp = detections.label.copy(), true_positive.copy()
        labels[fixed], tp[fixed] = ground_truth.label[errors.target[fixed]], True
        gains[name] = compute_map(labels, tp, false_positive & ~is_kind, counts) - baseline
    undetected = is_missed & ~np.isin(np.arange(len(ground_truth)), errors.target)
    remaining_counts = counts - np.bincount(ground_truth.label[undetected], minlength=len(counts))
    return gains | {"missed": compute_map(detections.label, true_positive, false_positive, remaining_counts) - baseline}


def find_error_rows(result: MatchResult, thresholds: Array) -> tuple[Array, Array]:
    """The rows of the false positives (by descending score) and of the missed boxes, at `thresholds` (C,)."""
    selected = result.detections.score >= thresholds[result.detections.label]
    fp_rows = np.flatnonzero(result.classify_detections()[1] & selected)
    missed_rows = np.flatnonzero(_find_missed(result, selected))
    return fp_rows[np.argsort(-result.detections.score[fp_rows], kind="stable")], missed_rows


def compute_confusion_matrix(result: MatchResult, thresholds: Array) -> Array:
    """(C + 1, C + 1) label counts: ground truth in rows, detections in columns, and background last.

    Labels are matched within their class first. Only a missed label that overlaps a false positive is a confusion,
    so a box with two labels, both detected, adds only to the diagonal.
    """
    fp_rows, missed_rows = find_error_rows(result, thresholds)
    false_positives, missed = result.detections[fp_rows], result.ground_truth[missed_rows]
    pairs = find_overlaps(false_positives, missed, result.protocol.thresholds[0], by_class=False)
    pairs = pairs[false_positives.label[pairs.detections] != missed.label[pairs.ground_truth]]
    confused_with, background = match_once(pairs, missed, len(false_positives)), result.class_count
    matrix = np.diag(np.append(result.count_ground_truth() - np.bincount(missed.label, minlength=background), 0))
    np.add.at(matrix, (np.append(missed.label, background)[confused_with], false_positives.label), 1)
    undetected = ~np.isin(np.arange(len(missed)), confused_with)
    matrix[:-1, background] = np.bincount(missed.label[undetected], minlength=background)
    return matrix


def compute_ap_by_size(result: MatchResult, image_sizes: Array) -> dict[str, tuple[Array, Array]]:
    """For each of SIZES: AP per class, and its ground truth boxes."""
    scale, area_ranges = np.tile(image_sizes, 2), list(SIZES.values())
    detections = replace(result.detections, xyxy=result.detections.xyxy / scale[result.detections.image])
    normalized = result.ground_truth.xyxy / scale[result.ground_truth.image]
    ground_truth = replace(result.ground_truth, xyxy=normalized, area=boxes.compute_area(normalized))
    results = protocols.match_detections(detections, ground_truth, result.class_count, result.protocol, area_ranges)
    counts = [sized.count_ground_truth() for sized in results]
    aps = np.where(counts, [sized.average_precisions.mean(1) for sized in results], np.nan)
    return dict(zip(SIZES, zip(aps, counts, strict=True), strict=True))
