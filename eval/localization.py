"""Scoring heatmaps against ground truth masks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from codebrim_tools.structures.boxes import Array

_BASELINE = "filled boxes"
POINTING_TOLERANCE = 15  # pixels, as in the pointing game of Zhang et al.


def fill_component_boxes(mask: Array) -> Array:
    """The map of a perfect detector: the bounding box of each region of the mask, filled."""
    heatmap = np.zeros(mask.shape, np.uint8)
    for x, y, width, height, _ in cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:]:
        heatmap[y : y + height, x : x + width] = 255
    return heatmap


def to_gray_level(threshold: float) -> int:
    """The lowest uint8 value that lies in the mask."""
    return max(1, int(np.ceil(255 * threshold - 1e-6)))


@dataclass
class MapAccumulator:
    """One method and class, over the images whose mask shows that class. Pixels are pooled over all of them."""

    counts: Array = field(default_factory=lambda: np.zeros((2, 256), np.int64))  # histograms: outside, inside
    pointing_scores: list[float] = field(default_factory=list)

    def add(self, heatmap: Array, mask: Array) -> None:
        self.counts += [np.bincount(heatmap[region], minlength=256) for region in (~mask, mask)]
        near = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= POINTING_TOLERANCE
        # Equal maxima are averaged.
        self.pointing_scores.append(float(near[heatmap == heatmap.max()].mean()) if heatmap.any() else 0.0)

    def _compute_ious(self) -> Array:
        fp, tp = self.counts[:, ::-1].cumsum(1)[:, ::-1]
        return tp / (fp + self.counts[1].sum())

    def find_best_threshold(self) -> float:
        return (1 + int(self._compute_ious()[1:].argmax())) / 255

    def compute_scores(self, threshold: float) -> dict[str, float]:
        iou = float(self._compute_ious()[to_gray_level(threshold)])
        pointing, image_count = float(np.mean(self.pointing_scores)), len(self.pointing_scores)
        f1 = 2 * iou / (1 + iou)
        return {"iou": iou, "f1": f1, "pointing": pointing, "threshold": threshold, "photos": image_count}


class MapScorer:
    """A `MapAccumulator` for each method and class index, and for the baseline of `fill_component_boxes`."""

    def __init__(self, classes: Sequence[str], methods: Sequence[str]) -> None:
        self.classes = classes
        self.totals = {method: defaultdict[int, MapAccumulator](MapAccumulator) for method in (*methods, _BASELINE)}

    def add_image(self, maps: dict[str, dict[int, Array]], masks: dict[int, Array]) -> None:
        for index, mask in masks.items():
            self.totals[_BASELINE][index].add(fill_component_boxes(mask), mask)
            for method, heatmaps in maps.items():
                self.totals[method][index].add(heatmaps.get(index, np.zeros(mask.shape, np.uint8)), mask)

    def find_best_thresholds(self, method: str) -> dict[str, float]:
        return {self.classes[index]: total.find_best_threshold() for index, total in self.totals[method].items()}

    def compute_scores(self, get_threshold: Callable[[str, int], float]) -> dict[str, dict[str, dict[str, float]]]:
        return {
            method: {self.classes[i]: totals[i].compute_scores(get_threshold(method, i)) for i in sorted(totals)}
            for method, totals in self.totals.items()
            if totals
        }
