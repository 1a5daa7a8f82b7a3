import numpy as np
import pytest
from pycocotools import mask

from codebrim_tools.structures.boxes import compute_iou
from codebrim_tools.structures.class_names import map_class_names


def test_iou_equals_pycocotools_with_crowds():
    xywh, crowd = np.random.default_rng(0).uniform(1, 20, (30, 4)), np.arange(30) % 3 == 0
    xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    assert compute_iou(xyxy[:, None], xyxy, crowd) == pytest.approx(mask.iou(xywh, xywh, crowd.tolist()))


def test_class_names_map_exactly_before_they_map_by_normalized_form():
    classes = ("Crack", "crack", "ExposedBars", "Background")
    names = ("Crack", "Positive", "exposed_bars", "no-crack", "Moss")
    assert map_class_names(names, classes) == [0, 1, 2, 3, -1]
    assert map_class_names(names, classes, exact=True) == [0, -1, -1, -1, -1]
