"""Blockwise and indexed NMS, against the textbook loop."""

import numpy as np
import pytest

from codebrim_tools.inference import nms
from codebrim_tools.structures.boxes import compute_iou
from codebrim_tools.structures.detections import Detections


@pytest.mark.parametrize("min_indexed_count", [0, 2048])
def test_nms_with_voting_equals_the_textbook_loop(monkeypatch, min_indexed_count):
    monkeypatch.setattr(nms, "_MIN_INDEXED_COUNT", min_indexed_count)
    rng = np.random.default_rng(0)
    corners, scores = rng.uniform(0, 150, (400, 2)), np.linspace(1, 0.1, 400, dtype=np.float32)
    xyxy = np.hstack([corners, corners + rng.uniform(20, 50, (400, 2))])
    pending, expected = np.arange(400), []
    while len(pending):
        iou = compute_iou(xyxy[pending[0]], xyxy[pending])
        expected.append(np.average(xyxy[pending], 0, scores[pending] * iou**2 * (iou >= 0.5)))
        pending = pending[iou <= 0.45]
    assert 64 < len(expected) < 300
    assert nms.apply_nms(Detections(xyxy, scores[:, None]), 0.45, vote=0.5).xyxy == pytest.approx(np.array(expected))
