"""Non-maximum suppression, per class, so that a box keeps all of its labels."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from codebrim_tools.inference.box_index import BoxIndex
from codebrim_tools.structures.boxes import Array, compute_iou, to_cxcywh
from codebrim_tools.structures.detections import Detections

SAME_BOX_IOU = 0.8  # IoU from which boxes of different classes are one finding
_BLOCK_SIZE = 32  # boxes whose overlaps are computed in one call
_MIN_INDEXED_COUNT = 2048  # boxes of a class, from which a spatial index is faster than blocks


def _compute_distance_penalty(a: Array, b: Array, beta: float) -> Array:
    """(N, M), for boxes `a` (N, 4) and `b` (M, 4)."""
    hull = np.maximum(a[:, None, 2:], b[:, 2:]) - np.minimum(a[:, None, :2], b[:, :2])
    center_offsets = to_cxcywh(b)[:, :2] - to_cxcywh(a)[:, None, :2]
    return ((center_offsets**2).sum(2) / np.maximum((hull**2).sum(2), 1e-30)) ** beta


def _iter_blocks(xyxy: Array, is_pending: Array) -> Iterator[tuple[int, Array]]:
    """Yield (K, candidates): the next K pending rows, then those that may touch them. The caller clears the K."""
    if len(xyxy) < _MIN_INDEXED_COUNT:
        while len(candidates := np.flatnonzero(is_pending)):
            yield min(_BLOCK_SIZE, len(candidates)), candidates
        return
    index = BoxIndex(xyxy)
    for row in (row for row in range(len(xyxy)) if is_pending[row]):
        candidates = index.find_candidates(xyxy[row])
        yield 1, candidates[is_pending[candidates]]


def _iter_kept_boxes(
    xyxy: Array, scores: Array, threshold: float, beta: float | None, vote: float | None
) -> Iterator[tuple[Array, float]]:
    """The kept boxes and scores of one class, whose rows are sorted by descending score."""
    is_pending = np.ones(len(xyxy), bool)
    for block_size, candidates in _iter_blocks(xyxy, is_pending):
        others, other_scores = xyxy[candidates], scores[candidates]
        iou = compute_iou(others[:block_size, None], others)
        np.fill_diagonal(iou, 1)
        overlap = iou if beta is None else iou - _compute_distance_penalty(others[:block_size], others, beta)
        survives, is_alive = ~(overlap > threshold), np.ones(len(candidates), bool)
        np.fill_diagonal(survives, False)
        vote_weights = other_scores * iou**2 * (iou >= vote) if vote else None
        for row in range(block_size):
            if is_alive[row]:
                weights = None if vote_weights is None else vote_weights[row] * is_alive
                yield others[row] if weights is None else weights @ others / weights.sum(), other_scores[row]
                is_alive &= survives[row]
        is_pending[candidates] = is_alive


def apply_nms(
    detections: Detections,
    threshold: float,
    beta: float | None = None,
    vote: float | None = None,
    max_count: int | None = None,
) -> Detections:
    """Greedy NMS; the result has one label per box, and at most `max_count` boxes per class.

    With `beta`, the overlap is IoU less darknet's distance penalty. With `vote`, a box that is kept moves to the
    weighted mean of the boxes that it suppresses with at least that IoU.
    """
    boxes, classes, scores = [], [], []
    for label in np.flatnonzero(detections.scores.any(0)):
        column = detections.scores[:, label]
        order = np.argsort(-column, kind="stable")[: np.count_nonzero(column)]
        for box, score in islice(
            _iter_kept_boxes(detections.xyxy[order], column[order], threshold, beta, vote), max_count
        ):
            boxes.append(box)
            classes.append(label)
            scores.append(score)
    score_matrix = np.zeros((len(boxes), detections.scores.shape[1]), np.float32)
    score_matrix[np.arange(len(boxes)), classes] = scores
    return Detections(np.reshape(boxes, (-1, 4)), score_matrix)


def _find_equal_pairs(xyxy: Array) -> list[tuple[int, int]]:
    """Index pairs (i < j), in ascending order, of the boxes with an IoU of at least SAME_BOX_IOU."""
    pairs: set[tuple[int, int]] = set()
    for rows in BoxIndex(xyxy).split_by_cell():
        first, second = np.nonzero(compute_iou(xyxy[rows, None], xyxy[rows]) >= SAME_BOX_IOU)
        pairs.update(zip(rows[first[first < second]].tolist(), rows[second[first < second]].tolist(), strict=True))
    return sorted(pairs)


def join_labels(detections: Detections) -> Detections:
    """Merge nearly equal boxes of different classes into the highest-scoring one. The result is sorted by score."""
    detections = detections[np.argsort(-detections.scores.max(1), kind="stable")]
    scores = detections.scores.copy()
    for kept_row, merged_row in _find_equal_pairs(detections.xyxy):
        if scores[kept_row].any() and not (scores[kept_row] * scores[merged_row]).any():
            scores[kept_row] += scores[merged_row]
            scores[merged_row] = 0
    return Detections(detections.xyxy, scores)[scores.any(1)]
