"""The one matcher: assigns detections to ground truth boxes, for all images and classes at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.tables import DetectionTable, GroundTruthTable

_CHUNK = 1 << 16  # pairs at a time, so that the work stays in the processor's cache
_MIN_INDEXED_SIZE = 128  # ground truth boxes of one group, from which a spatial index is faster than all pairs


@dataclass(frozen=True)
class Pairs:
    """Detections and ground truth boxes that overlap, sorted by detection, then ground truth box."""

    detections: Array
    ground_truth: Array
    iou: Array

    def __getitem__(self, index: Array) -> "Pairs":
        return Pairs(self.detections[index], self.ground_truth[index], self.iou[index])


def find_group_starts(keys: Array) -> Array:
    """The start index of each run of equal `keys`."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])) if len(keys) else np.zeros(0, int)


def argsort_stably(keys: Array) -> Array:
    """For non-negative integers. NumPy sorts 16-bit keys by radix; wider ones are made distinct for its SIMD sort."""
    if keys.max(initial=0) < 1 << 16:
        return np.argsort(keys.astype(np.uint16), kind="stable")
    return np.argsort(keys * len(keys) + np.arange(len(keys)))


def rank_within_group(keys: Array) -> Array:
    """For each row, the number of preceding rows with the same key."""
    order = argsort_stably(keys)
    first = find_group_starts(keys[order])
    rank = np.empty(len(keys), int)
    rank[order] = np.arange(len(keys)) - np.repeat(first, np.diff(first, append=len(keys)))
    return rank


def query_intersections(xyxy: Array, indexed_xyxy: Array) -> Iterator[Array]:
    """Yield chunks (2, pairs) of the rows of `xyxy` and of `indexed_xyxy` whose boxes intersect, from an R-tree."""
    import shapely

    tree, chunk_size = shapely.STRtree(shapely.box(*indexed_xyxy.T)), 128
    for start in range(0, len(xyxy), chunk_size):
        yield tree.query(shapely.box(*xyxy[start : start + chunk_size].T)) + np.array([[start], [0]])


def _iterate_candidates(
    keys: Array, xyxy: Array, target_keys: Array, target_xyxy: Array, uses_index: bool
) -> Iterator[tuple[Array, Array]]:
    """Chunks of (rows, target rows) with equal keys. With `uses_index`, large groups omit disjoint boxes."""
    order = np.argsort(target_keys, kind="stable")
    sizes = np.bincount(target_keys, minlength=keys.max(initial=0) + 1)
    starts, is_indexed = np.cumsum(sizes) - sizes, (sizes[keys] >= _MIN_INDEXED_SIZE) & uses_index
    rows = np.flatnonzero((sizes[keys] > 0) & ~is_indexed)
    first, count = starts[keys[rows]], sizes[keys[rows]]
    boundaries = np.searchsorted(np.cumsum(count), np.arange(_CHUNK, count.sum(), _CHUNK))
    for row, begin, length in zip(*(np.split(column, boundaries) for column in (rows, first, count)), strict=True):
        sources = np.repeat(row, length)
        yield sources, order[np.arange(len(sources)) + np.repeat(begin - np.cumsum(length) + length, length)]
    rows = np.flatnonzero(is_indexed)[np.argsort(keys[is_indexed], kind="stable")]
    for group in np.split(rows, find_group_starts(keys[rows]))[1:]:
        targets = order[starts[keys[group[0]]] :][: sizes[keys[group[0]]]]
        for source_indices, target_indices in query_intersections(xyxy[group], target_xyxy[targets]):
            yield group[source_indices], targets[target_indices]


def find_overlaps(
    table: DetectionTable, ground_truth: GroundTruthTable, min_iou: float, by_class: bool = True, crowds: bool = False
) -> Pairs:
    """Pairs in one image (and class) with an IoU of at least `min_iou`.

    With `crowds`, the overlap with a crowd is the fraction of the detection that lies inside it.
    """
    width = int(max(table.label.max(initial=0), ground_truth.label.max(initial=0))) + 1 if by_class else 1
    keys, target_keys = (t.image * width + t.label * by_class for t in (table, ground_truth))
    chunks = []
    for sources, targets in _iterate_candidates(keys, table.xyxy, target_keys, ground_truth.xyxy, min_iou > 0):
        a, b = table.xyxy.take(sources, 0), ground_truth.xyxy.take(targets, 0)
        iou = boxes.compute_iou(a, b, ground_truth.crowd[targets] if crowds else None)
        keep = np.flatnonzero(iou >= min_iou)
        chunks.append((sources[keep], targets[keep], iou[keep]))
    pairs = Pairs(*map(np.concatenate, zip(*chunks, strict=True)))
    return pairs[np.argsort(pairs.detections * len(ground_truth) + pairs.ground_truth, kind="stable")]


def keep_best_pairs(pairs: Pairs) -> Pairs:
    """Each detection's pair of highest IoU; ties go to the first ground truth row."""
    if not len(starts := find_group_starts(pairs.detections)):
        return pairs
    best_iou = np.repeat(np.maximum.reduceat(pairs.iou, starts), np.diff(starts, append=len(pairs.iou)))
    rows = np.flatnonzero(pairs.iou == best_iou)
    return pairs[rows[find_group_starts(pairs.detections[rows])]]


def match_pairs(pairs: Pairs, group: Array, thresholds: Array, ignored: Array, reusable: Array) -> tuple[Array, Array]:
    """Match detections greedily in row order, at S IoU thresholds at once.

    A detection matches the unmatched ground truth box of highest IoU, and an `ignored` one only if there is no other.
    A `reusable` box can be matched repeatedly. Detections compete only where their pairs have the same `group`.

    Shapes: `group` (pairs,), `thresholds` (S,), `ignored` (G, S), `reusable` (G,).
    Returns the rows (D,) of the detections that have a pair, and the ground truth rows (D, S) that they match, or -1.
    """
    first = find_group_starts(pairs.detections)
    detection_index = np.repeat(np.arange(len(first)), np.diff(first, append=len(pairs.detections)))
    step = rank_within_group(group[first])[detection_index]
    # Each step holds at most one detection of each group, so it is vectorized.
    order = np.arange(len(step))
    shared = np.flatnonzero(np.bincount(detection_index)[detection_index] > 1)  # a detection has several pairs
    order[shared] = shared[np.lexsort((pairs.iou[shared], detection_index[shared]))]
    order = order[argsort_stably(step)]
    is_matched = np.zeros(ignored.shape, bool)
    matched_rows = np.full((len(first), len(thresholds)), -1, np.int32)
    steps: list[Array] = np.split(order, find_group_starts(step[order])[1:]) if len(order) else []
    for batch in steps:
        rows, begin = pairs.ground_truth[batch], find_group_starts(detection_index[batch])
        allowed = (pairs.iou[batch, None] >= thresholds) & ~is_matched[rows]
        rank = np.arange(1, len(batch) + 1, dtype=np.int32)[:, None]
        priority = allowed * (rank + ~ignored[rows] * np.int32(len(batch)))
        best: Array = priority if len(begin) == len(batch) else np.maximum.reduceat(priority, begin)
        row, threshold_index = np.nonzero(best)
        selected = rows.take(best[row, threshold_index] - 1, mode="wrap")
        matched_rows[detection_index[batch[begin]][row], threshold_index] = selected
        is_matched[selected, threshold_index] = ~reusable[selected]
    return pairs.detections[first], matched_rows


def match_once(pairs: Pairs, ground_truth: GroundTruthTable, detection_count: int) -> Array:
    """`match_pairs` without a threshold or ignored boxes: (detection_count,) ground truth rows, or -1."""
    no_flags, matched_rows = np.zeros(len(ground_truth), bool), np.full(detection_count, -1)
    rows, matches = match_pairs(pairs, ground_truth.image[pairs.ground_truth], np.zeros(1), no_flags[:, None], no_flags)
    matched_rows[rows] = matches[:, 0]
    return matched_rows
