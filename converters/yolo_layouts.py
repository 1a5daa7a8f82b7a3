"""The column layouts of YOLO text detections, and the selection of one for a whole set of files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from codebrim_tools.converters.record import MAX_FRACTION
from codebrim_tools.structures.boxes import Array, compute_iou, from_cxcywh
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.system.errors import CodebrimError

NO_SCORE_PROBLEM = "no score; write `class x y w h score` (Ultralytics: save_conf)"
_CHECKED_ROW_COUNT = 200
_CHANCE_VOTE_FRACTION = 0.02
_MARGIN = 0.05  # a fraction of the image, by which a keypoint may lie outside its box, or a box outside the image
_CHANCE_OVERFLOW_COUNT = 5


class RowLayout(NamedTuple):
    """Every row under one interpretation of its columns."""

    columns: str
    xyxy: Array  # as fractions of the image
    score: Array
    problem: str | None = None  # why the rows cannot be scored if this is their layout


def _compute_keypoint_fit(values: Array, has_score: bool) -> float:
    """The fraction of keypoints, of 2 or of 3 columns each, that lie in their box or are hidden (at 0, 0)."""
    keypoints, fractions = values[:, 5 : values.shape[1] - has_score], [0.0]
    for width in (2, 3):
        if keypoints.shape[1] % width == 0:
            points = keypoints.reshape(len(values), -1, width)[..., :2]
            is_inside = np.abs(points - values[:, None, 1:3]) <= values[:, None, 3:5] / 2 + _MARGIN
            fractions.append(float((is_inside.all(2) | ~points.any(2)).mean()))
    return max(fractions)


def _count_overflows(xyxy: Array) -> int:
    return int((np.abs(xyxy - 0.5) > 0.5 + _MARGIN).any(1).sum())


def build_alternative_layout(rows: Sequence[list[float]]) -> RowLayout | None:
    """`rows` with the score second or with keypoints; None if their column counts or values exclude both."""
    if len(set(map(len, rows))) != 1 or len(rows[0]) in (*range(6), 7):
        return None
    values = np.array(rows)
    leading_boxes, last_column = from_cxcywh(values[:, 1:5]), values[:, -1]
    if values.shape[1] > 6:
        if np.abs(values[:, 1:5]).max() > MAX_FRACTION:
            return None
        has_score = _compute_keypoint_fit(values, True) > _compute_keypoint_fit(values, False) + 0.1
        problem = (
            None if has_score and last_column.max() <= 1 else f"rows with keypoints seem to have {NO_SCORE_PROBLEM}"
        )
        return RowLayout("class x y w h keypoints score", leading_boxes, last_column, problem)
    if values[:, 1].min() < 0 or values[:, 1].max() > 1:
        return None
    layout = RowLayout("class score x y w h", from_cxcywh(values[:, 2:]), values[:, 1])
    if values[:, 2:5].max() > MAX_FRACTION:
        problem = "the score is second, and the box is in pixels, as corners or as a corner and a size"
        return layout._replace(problem=f"{problem}; write `class x y w h score` as fractions of the image")
    is_plausible = _count_overflows(layout.xyxy) <= _count_overflows(leading_boxes) + _CHANCE_OVERFLOW_COUNT
    return layout if is_plausible and last_column.max() <= MAX_FRACTION else None


def _match_ground_truth(
    layout: RowLayout, image: Array, label: Array, samples: Sequence[Sample]
) -> dict[tuple[int, int], float]:
    """The highest IoU, if at least 0.5, of the best detections with each ground-truth box, by image and box index."""
    matches: dict[tuple[int, int], float] = {}
    candidates = np.flatnonzero((image >= 0) & (label >= 0))
    for row in candidates[np.argsort(-layout.score[candidates], kind="stable")[:_CHECKED_ROW_COUNT]]:
        sample = samples[image[row]]
        annotations = sample.annotations
        iou = compute_iou(layout.xyxy[row] * (sample.size * 2), annotations.xyxy) * annotations.labels[:, label[row]]
        for index in np.flatnonzero(iou >= 0.5).tolist():
            matches[image[row], index] = max(iou[index], matches.get((image[row], index), 0))
    return matches


def select_layout(
    layouts: tuple[RowLayout, RowLayout], image: Array, label: Array, samples: Sequence[Sample], path: object
) -> RowLayout:
    """The first of `layouts`, unless the ground truth agrees better with the second.

    Each ground-truth box votes for the layout that matches it best. `image` indexes `samples`, and `label` their
    classes; both are -1 for a row that is not scored.
    """
    default, alternative = layouts
    first, second = (_match_ground_truth(layout, image, label, samples) for layout in layouts)
    default_votes = sum(iou >= second.get(key, 0) for key, iou in first.items())
    alternative_votes = sum(iou > first.get(key, 0) for key, iou in second.items())
    box_count = sum(len(sample.annotations.xyxy) for sample in samples)
    alternative_votes -= int(_CHANCE_VOTE_FRACTION * min(box_count, len(image), _CHECKED_ROW_COUNT))
    selected = alternative if alternative_votes > default_votes else default
    if alternative_votes > 0 and max(alternative_votes, default_votes) <= 2 * min(alternative_votes, default_votes):
        problem = f"the rows could be `{default.columns}` or `{alternative.columns}`"
        raise CodebrimError(f"{path}: {problem}; write every row as `class x y w h score`, or give a findings.csv")
    if selected.problem:
        raise CodebrimError(f"{path}: {selected.problem}")
    return selected
