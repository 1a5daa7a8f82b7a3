"""Very large images are inspected at the training scale, with work linear in the tile count."""

import logging

import numpy as np
import pytest
from PIL import Image

from codebrim_tools import api
from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.inference.box_index import BoxIndex
from codebrim_tools.inference.nms import apply_nms
from codebrim_tools.inference.tiling import detect_tiled
from codebrim_tools.structures import boxes
from codebrim_tools.structures.detections import Detections
from codebrim_tools.system.logging import logger


def make_random_boxes(rng, count, size):
    corners = rng.random((count, 2)) * size
    return np.hstack([corners, corners + rng.exponential(30, (count, 2)) + 1])


class RandomDetector:
    def detect_batch(self, images):
        rng = np.random.default_rng(0)
        return [
            Detections(boxes.clip_boxes(make_random_boxes(rng, 8, image.size), image.size), rng.random((8, 1)))
            for image in images
        ]


@pytest.mark.parametrize("size", [(60_000, 200), (2000, 2000), (0, 0)])
def test_index_finds_every_intersecting_box(size):
    xyxy = make_random_boxes(np.random.default_rng(0), 1000, size)
    xyxy[0] = (-1e9, -1e9, 1e9, 1e9)
    index, expected = BoxIndex(xyxy), boxes.compute_intersection(xyxy[:, None], xyxy) > 0
    is_candidate, shares_cell = np.zeros((2, *expected.shape), bool)
    for row, box in enumerate(xyxy):
        is_candidate[row, index.find_candidates(box)] = True
    for members in index.split_by_cell():
        shares_cell[np.ix_(members, members)] = True
    assert is_candidate[expected].all() and shares_cell[expected].all()


def test_indexed_nms_matches_the_exhaustive_loop():
    rng = np.random.default_rng(0)
    detections = Detections(make_random_boxes(rng, 1000, (600, 200)), rng.random((1000, 1)))
    expected = []
    for row in np.argsort(-detections.scores[:, 0]):
        if (boxes.compute_iou(detections.xyxy[row], detections.xyxy[expected]) <= 0.45).all():
            expected.append(row)
    assert apply_nms(detections, 0.45).xyxy.tolist() == detections.xyxy[expected].tolist()


def test_box_comparisons_are_linear_in_the_tile_count(monkeypatch):
    intersection, comparison_counts = boxes.compute_intersection, []

    def count_comparisons(boxes_a, boxes_b):
        result = intersection(boxes_a, boxes_b)
        comparison_counts[-1] += result.size
        return result

    monkeypatch.setattr(boxes, "compute_intersection", count_comparisons)
    for width in (15_000, 60_000):
        comparison_counts.append(0)
        detect_tiled(RandomDetector(), DecodedImage(np.zeros((20, width // 10, 3), np.uint8), (width, 200), False), 200)
    assert comparison_counts[1] < 6 * comparison_counts[0]  # 4 if linear, 16 if quadratic


def make_panorama(width, offsets):
    pixels = np.full((96, width, 3), 120, np.uint8)
    for offset in offsets:
        pixels[30:62, offset : offset + 40] = (30, 230, 30)
    return pixels


def test_panorama_is_inspected_at_the_training_scale(release_files):
    """The verifier's crops must also be right beyond x = 32,767, the limit of OpenCV's 16-bit coordinates."""
    offsets = [500, 20_000, 33_500]
    Image.fromarray(make_panorama(34_000, offsets)).save("panorama.png")
    findings = api.load("run", int8=False, device="cpu")("panorama.png")
    assert findings.labels == [["Spallation"]] * 3
    assert sorted(findings.xyxy[:, 0]) == pytest.approx(offsets, abs=8)
    assert np.ptp(findings.verifier_scores[:, 1]) < 0.1


def test_model_without_a_training_scale_tiles_a_panorama(release_files):
    findings = api.load("run/model.weights", device="cpu")(make_panorama(4000, [3000]))
    assert ["Spallation"] in findings.labels
    assert (boxes.compute_intersection(findings.xyxy, np.array([3000, 30, 3040, 62])) > 0).all()


def test_model_without_a_training_scale_warns_once_of_downscaling(release_files, monkeypatch, caplog):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    model = api.load("run/model.weights", device="cpu")
    for shape in ((96, 128, 3), (1600, 2400, 3), (1600, 2400, 3)):
        model(np.zeros(shape, np.uint8))
    (message,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "2400x1600 are reduced to the network's 64x64" in message
