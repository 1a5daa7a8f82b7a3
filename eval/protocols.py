"""The four protocols: how each ranks, matches and averages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from codebrim_tools.eval import matching
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable
from codebrim_tools.system.errors import CodebrimError

Areas = tuple[float, float] | None  # the range of box areas that count; None for all
COCO_SIZES: dict[str, Areas] = {"all": None, "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


@dataclass(frozen=True)
class Protocol:
    name: str
    summary: str
    points: int  # recall points at which precision is averaged; 0 for the area under the curve
    thresholds: tuple[float, ...]

    @property
    def undefined_ap(self) -> float:
        """The AP of a class without ground truth."""
        return 0.0 if self.name == "darknet" else np.nan


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("voc12", "IoU 0.5, area under the curve", 0, (0.5,)),
        Protocol("voc07", "IoU 0.5, 11 recall points", 11, (0.5,)),
        Protocol("darknet", "IoU over 0.5, area under the curve, classes without truths count as 0", 0, (0.5,)),
        Protocol("coco", "IoU 0.5 to 0.95, 101 recall points", 101, tuple(np.linspace(0.5, 0.95, 10))),
    )
}


def get_protocol(name: str, iou: float | None = None) -> Protocol:
    if name not in PROTOCOLS:
        raise CodebrimError(f"unknown protocol `{name}`; choose one of {', '.join(PROTOCOLS)}")
    protocol = PROTOCOLS[name]
    if iou is None:
        return protocol
    if name == "coco" or not 0 < iou <= 1:
        raise CodebrimError("--iou takes a value in 0..1, and does not go with the coco protocol, which has its own")
    return Protocol(name, protocol.summary.replace("0.5", f"{iou:g}"), protocol.points, (iou,))


@dataclass(frozen=True)
class MatchResult:
    """N detections, sorted by class and descending score, matched to G ground truth boxes at S IoU thresholds."""

    protocol: Protocol
    class_count: int
    detections: DetectionTable
    ground_truth: GroundTruthTable
    is_counted: Array  # (G,) bool: the ground truth boxes that count towards recall
    paired_rows: Array  # (D,) the detections that are matched at some threshold, in some area range
    matched_rows: Array  # (D, S) the ground truth row that each of those matches, or -1
    is_ignored: Array  # (N,) bool: outside the area range, so no false positive even if unmatched
    rank: Array | None = None  # coco: each detection's rank in its image and class

    @cached_property
    def true_positives(self) -> Array:
        """(D, S) bool."""
        return np.append(self.is_counted, False)[self.matched_rows]

    def classify_detections(self, threshold_index: int = 0) -> tuple[Array, Array]:
        """Two (N,) bool masks: the true positives and the false positives."""
        true_positive, false_positive = np.zeros(len(self.detections), bool), ~self.is_ignored
        true_positive[self.paired_rows] = self.true_positives[:, threshold_index]
        false_positive[self.paired_rows] &= self.matched_rows[:, threshold_index] < 0
        return true_positive, false_positive

    def count_ground_truth(self) -> Array:
        return np.bincount(self.ground_truth.label[self.is_counted], minlength=self.class_count)

    def get_class_slices(self) -> list[slice]:
        edges = np.searchsorted(self.detections.label, np.arange(self.class_count + 1))
        return [slice(*edges[label : label + 2]) for label in range(self.class_count)]

    def find_tie_ends(self, rows: slice) -> Array:
        """For each detection of a class, the last one with its score: ties make one point of the curve.

        Only `coco` departs from that, to follow pycocotools, which takes ties in the order of images and rows.
        """
        count = rows.stop - rows.start
        if self.protocol.name == "coco":
            return np.arange(count)
        ends = np.append(matching.find_group_starts(self.detections.score[rows])[1:], count)
        return np.repeat(ends - 1, np.diff(ends, prepend=0))

    @cached_property
    def average_precisions(self) -> Array:
        """(C, S); NaN for a class without ground truth boxes, except under `darknet`."""
        aps = np.full((self.class_count, self.matched_rows.shape[1]), self.protocol.undefined_ap)
        is_tp, counts = self.true_positives, self.count_ground_truth()
        is_scored, slices = ~self.is_ignored, self.get_class_slices()
        for label in np.flatnonzero(counts):
            rows = slices[label]
            span = slice(*np.searchsorted(self.paired_rows, [rows.start, rows.stop]))
            # Precision only peaks at a true positive, so the curve is needed at the paired detections only.
            point = self.find_tie_ends(rows)[self.paired_rows[span] - rows.start]
            last = np.searchsorted(self.paired_rows[span] - rows.start, point, "right") - 1
            matched_count = np.cumsum((self.matched_rows[span] >= 0) & is_scored[self.paired_rows[span], None], 0)[last]
            fp = np.cumsum(is_scored[rows])[point, None] - matched_count
            tp = np.cumsum(is_tp[span], 0)[last]
            aps[label] = compute_average_precision(tp, fp, counts[label], self.protocol.points)
        return aps


def compute_average_precision(tp: Array, fp: Array, ground_truth_count: Array | int, points: int) -> Array:
    """AP of S curves, from running counts (N, S) of true positives and false positives in order of descending score."""
    if not len(tp):
        return np.zeros(tp.shape[1])
    precision = np.maximum.accumulate((tp / np.maximum(tp + fp, 1e-30))[::-1])[::-1]
    recall = tp / np.maximum(ground_truth_count, 1e-30)
    if not points:
        return (np.diff(recall, axis=0, prepend=0) * precision).sum(0)
    # pycocotools' levels come from linspace, whose rounding decides whether a recall of exactly 0.07 reaches 0.07.
    levels = np.linspace(0, 1, points) if points == 101 else np.arange(points) / (points - 1)
    return (np.diff(np.searchsorted(levels, recall, "right"), axis=0, prepend=0) * precision).sum(0) / points


def _sort_detections(detections: DetectionTable, stable: bool) -> DetectionTable:
    """By class, then descending score; equal scores by image, then row, if `stable`."""
    if stable:
        order = np.argsort(detections.image, kind="stable")
        by_score = np.argsort(-detections.score[order])
        tie = np.cumsum(np.diff(detections.score[order[by_score]], prepend=0) != 0)
        order = order[np.sort(tie * len(order) + by_score) % max(len(order), 1)]
    else:
        order = np.argsort(-detections.score)
    order = order[matching.argsort_stably(detections.label[order])]
    xyxy = detections.xyxy.take(order, 0)
    return DetectionTable(detections.image[order], detections.label[order], xyxy, detections.score[order])


def match_detections(
    detections: DetectionTable,
    ground_truth: GroundTruthTable,
    class_count: int,
    protocol: Protocol,
    sizes: Sequence[Areas] = (None,),
) -> list[MatchResult]:
    """Match detections to ground truth boxes. There is one result for each of `sizes`."""
    coco = protocol.name == "coco"
    detections, rank = _sort_detections(ground_truth.select_scored(detections), stable=coco), None
    thresholds = np.array(protocol.thresholds)
    if coco:
        rank = matching.rank_within_group(detections.image * class_count + detections.label)
        if rank.max(initial=0) >= 100:
            detections, rank = detections[rank < 100], rank[rank < 100]
        pairs = matching.find_overlaps(detections, ground_truth, thresholds[0], crowds=True)
        group = (ground_truth.image * class_count + ground_truth.label)[pairs.ground_truth]
        optional = ground_truth.crowd
    else:
        if protocol.name == "darknet":
            thresholds = np.nextafter(thresholds, 2)
        # A detection whose best box is already matched gets no other.
        pairs = matching.keep_best_pairs(matching.find_overlaps(detections, ground_truth, thresholds[0]))
        group = pairs.ground_truth
        optional = (ground_truth.difficult | ground_truth.crowd) & (protocol.name != "darknet")

    def is_outside(area: Array, size: Areas) -> Array:
        return (area < size[0]) | (area > size[1]) if size else np.zeros(len(area), bool)

    ignored = np.stack([optional | is_outside(ground_truth.area, size) for size in sizes], 1)
    all_thresholds, all_ignored = np.tile(thresholds, len(sizes)), ignored.repeat(len(thresholds), 1)
    paired, matched = matching.match_pairs(pairs, group, all_thresholds, all_ignored, optional)
    has_match = matched.max(1, initial=-1) >= 0  # the others are duplicates, which are most of the pairs
    paired, matched = paired[has_match], matched[has_match]
    area, inputs = boxes.compute_area(detections.xyxy), (protocol, class_count, detections, ground_truth)
    return [
        MatchResult(*inputs, ~ignored[:, index], paired, rows, is_outside(area, size), rank)
        for index, (size, rows) in enumerate(zip(sizes, np.split(matched, len(sizes), 1), strict=True))
    ]


def compute_defined_mean(values: Array) -> float:
    """The mean of the values that are defined; NaN if none is."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else float("nan")


def compute_mean_ap(table: DetectionTable, ground_truth: GroundTruthTable, class_count: int) -> tuple[float, Array]:
    """mAP and AP per class by the default protocol."""
    per_class = match_detections(table, ground_truth, class_count, PROTOCOLS["voc12"])[0].average_precisions[:, 0]
    return compute_defined_mean(per_class), per_class


def compute_coco_metrics(results: list[MatchResult]) -> dict[str, float]:
    """COCO's twelve figures, from the results for all of COCO_SIZES."""

    def compute_recall(result: MatchResult, max_count: int) -> float:
        assert result.rank is not None
        counts, label = result.count_ground_truth(), result.detections.label[result.paired_rows]
        recalled = result.true_positives.mean(1) * (result.rank[result.paired_rows] < max_count)
        return compute_defined_mean(np.bincount(label, recalled, result.class_count) / np.where(counts, counts, np.nan))

    overall, *sized = results
    named = list(zip(list(COCO_SIZES)[1:], sized, strict=True))
    precision = overall.average_precisions
    return {
        "ap": compute_defined_mean(precision),
        "ap50": compute_defined_mean(precision[:, 0]),
        "ap75": compute_defined_mean(precision[:, 5]),
        **{f"ap_{size}": compute_defined_mean(result.average_precisions) for size, result in named},
        **{f"ar{max_count}": compute_recall(overall, max_count) for max_count in (1, 10, 100)},
        **{f"ar_{size}": compute_recall(result, 100) for size, result in named},
    }
