"""The segmenter's tiling and instances, with networks that report dark pixels as cracks and red ones as spalls."""

import cv2
import numpy as np
import pytest

from codebrim_tools.artifacts.segmenter_model import SegmenterMetadata
from codebrim_tools.imaging.image_io import wrap_array
from codebrim_tools.inference.segmenter import Segmenter
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.masks import render_masks
from codebrim_tools.system.errors import NonFiniteOutputError

CLASSES = ("Crack", "Efflorescence", "Spallation")
GRAY, RED = (180, 180, 180), (250, 120, 120)


def compute_logits(is_defect, stride):
    count, height, width = is_defect.shape
    coverage = is_defect.reshape(count, height // stride, stride, width // stride, stride).mean((2, 4))
    return np.where(coverage >= 0.5, 6, -6).astype(np.float32)


def run_detail(images):
    return [compute_logits(images[..., 1] < 60, 2)[:, None]]


def run_context(images):
    outputs = np.full((len(images), 2, 32, 32), -6, np.float32)
    outputs[:, 1] = compute_logits(images[..., 0] > 215, 4)
    return [outputs, np.tile(np.float32([3, 4]), (len(images), 1))]


def create_segmenter(detail=run_detail, **settings):
    metadata = SegmenterMetadata(classes=CLASSES, not_inspected=("Efflorescence",), context_size=128, **settings)
    return Segmenter(metadata, run_context, detail, np.array([[1.0, 0.0]]))


def segment_pixels(pixels, segmenter=None):
    return (segmenter or create_segmenter()).segment_image(wrap_array(pixels, lambda _: None))


def compute_mask_iou(masks, expected):
    actual = render_masks(masks, expected.shape[::-1])
    return (actual & expected).sum() / (actual | expected).sum()


@pytest.mark.parametrize("size", [(1501, 1103), (6000, 300), (301, 2600), (227, 200)])
def test_a_crack_across_tiles_is_one_finding_in_the_right_pixels(size):
    pixels = np.full((size[1], size[0], 3), GRAY, np.uint8)
    cv2.line(pixels, (10, 20), (size[0] - 10, size[1] - 20), (0, 0, 0), 5)
    detections = segment_pixels(pixels).detections
    assert (detections.scores > 0).tolist() == [[True, False, False]]
    assert compute_mask_iou(detections.masks, pixels[..., 1] == 0) > 0.7
    assert detections.xyxy[0] == pytest.approx([7, 17, size[0] - 6, size[1] - 16], abs=4)


def test_a_short_gap_does_not_split_a_crack_and_a_long_one_does():
    pixels = np.full((300, 900, 3), GRAY, np.uint8)
    pixels[100:104, 20:880] = 0
    pixels[:, 300:310] = pixels[:, 600:660] = GRAY
    assert sorted(segment_pixels(pixels).detections.xyxy[:, 0]) == pytest.approx([20, 660], abs=1)


@pytest.mark.parametrize("size", [(200, 150), (2000, 1500), (3000, 500)])
def test_a_spall_has_its_mask_at_the_size_of_the_image(size):
    pixels = np.full((size[1], size[0], 3), GRAY, np.uint8)
    cv2.circle(pixels, (size[0] // 2, size[1] // 2), size[1] // 3, RED, -1)
    detections = segment_pixels(pixels).detections
    assert (detections.scores > 0).tolist() == [[False, False, True]]
    assert compute_mask_iou(detections.masks, pixels[..., 0] == 250) > 0.93


@pytest.mark.parametrize("size", [(1, 1), (5, 700), (640, 480)])
def test_clean_concrete_has_no_detection(size):
    detections = segment_pixels(np.full((size[1], size[0], 3), GRAY, np.uint8)).detections
    assert (detections.xyxy.shape, detections.scores.shape, detections.masks.shape) == ((0, 4), (0, 3), (0,))


def test_nan_outputs_are_not_taken_for_clean_concrete():
    segmenter = create_segmenter(lambda images: [run_detail(images)[0] * np.nan])
    with pytest.raises(NonFiniteOutputError, match="segmenter"):
        segment_pixels(np.full((100, 100, 3), GRAY, np.uint8), segmenter)


def test_an_image_far_from_every_reference_is_unfamiliar():
    embedding = segment_pixels(np.full((100, 100, 3), GRAY, np.uint8)).embedding  # at a cosine distance of 0.4
    flags = [create_segmenter(max_embedding_distance=limit).is_unfamiliar(embedding) for limit in (0.3, 0.5, None)]
    assert flags == [True, False, False]


def test_a_detectors_class_keeps_its_boxes_and_gains_masks():
    pixels = np.full((400, 400, 3), GRAY, np.uint8)
    pixels[100:200, 100:300], pixels[300:304, 20:380] = RED, 0
    segmenter = create_segmenter(detector_classes=("Spallation",))
    boxes = Detections(np.array([[90, 90, 200, 210.0], [0, 0, 50, 50]]), np.array([[0, 0, 0.9], [0.9, 0, 0]]))
    combined = segmenter.combine_with_detector(segment_pixels(pixels), boxes, (400, 400), np.full(3, 0.5))
    assert combined.scores.argmax(1).tolist() == [0, 2]
    assert combined.xyxy == pytest.approx(np.array([[20, 300, 380, 304], [90, 90, 200, 210]]), abs=1)
    assert combined.masks[1].xyxy == pytest.approx((100, 100, 200, 200), abs=400 / 32 / 2)  # half a position
