"""The detection loss, against values derived by hand for a 2 x 2 grid of 32-pixel cells."""

from math import log

import pytest
import torch

from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.text import parse_cfg
from codebrim_tools.modeling.box_decoding import decode_heads
from codebrim_tools.modeling.losses import (
    DetectionLoss,
    assign_targets,
    list_candidates,
    pad_targets,
)

CFG = """[net]\nwidth=64\nheight=64\nchannels=3
[convolutional]\nfilters=14\nsize=1\nstride=32\nactivation=linear
[yolo]\nmask=0,1\nanchors=20,20,200,200\nclasses=2\nnum=2\n"""
GRAPH = build_graph(parse_cfg(CFG, "cfg"))
PREDICTION_COUNT = 8
NO_TARGETS = (torch.zeros(0, 4), torch.zeros(0, 2))


def make_targets(*cxcywh, labels=(1, 0)):
    return torch.tensor(cxcywh).float(), torch.tensor([labels] * len(cxcywh)).float()


def compute_loss(head, *targets, annotated_classes=None):
    return DetectionLoss(GRAPH, annotated_classes)([head], GRAPH.size, list(targets))


def assign_to_zero_logits(targets):
    """The indices of the assigned predictions, the rows of their targets, and their objectness targets."""
    heads, padded = [torch.zeros(1, 14, 2, 2)], pad_targets([targets])
    candidates = list_candidates(heads, GRAPH, GRAPH.size, padded.cxcywh)
    quality = assign_targets(decode_heads(heads, GRAPH, GRAPH.size), candidates, padded)
    return [candidates[quality > 0].tolist(), quality.nonzero()[:, 1].tolist(), quality[quality > 0].tolist()]


def test_images_without_targets_have_only_the_objectness_loss():
    loss = compute_loss(torch.zeros(3, 14, 2, 2), NO_TARGETS, NO_TARGETS, NO_TARGETS)
    assert loss.item() == pytest.approx(PREDICTION_COUNT * log(2))


def test_loss_of_an_offset_box_equals_the_diou_formula():
    """The prediction is (6, 6, 26, 26) and the target (11, 6, 31, 26)."""
    iou, distance_penalty = 300 / 500, 5**2 / (25**2 + 20**2)
    expected = PREDICTION_COUNT * log(2) + iou * (3 * (1 - iou + distance_penalty) + 0.5 * 2 * log(2))
    assert compute_loss(torch.zeros(1, 14, 2, 2), make_targets((21, 16, 20, 20))).item() == pytest.approx(expected)


def test_exact_prediction_has_no_loss():
    head = torch.zeros(1, 14, 2, 2)
    head[0, [4, 11]] = -30
    head[0, 4:7, 1, 0] = 30
    assert compute_loss(head, make_targets((16, 48, 20, 20), labels=(1, 1))).item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("cxcywh", "expected_index", "expected_iou"),
    [((48, 16, 20, 10), 2, 0.5), ((16, 48, 100, 100), 5, 0.25), ((48, 48, 1, 1), 6, 0.01)],
    ids=["small anchor", "large anchor", "no anchor within the ratio"],
)
def test_target_is_assigned_to_its_cell_and_nearest_anchor(cxcywh, expected_index, expected_iou):
    assert assign_to_zero_logits(make_targets(cxcywh)) == [[expected_index], [0], [pytest.approx(expected_iou)]]


def test_contested_prediction_is_assigned_to_the_target_with_the_higher_iou():
    targets = make_targets((16, 16, 10, 10), (16, 16, 20, 16))
    assert assign_to_zero_logits(targets) == [[0], [1], [pytest.approx(0.8)]]


@pytest.mark.parametrize(
    ("labels", "annotated_classes", "expected_signs"),
    [((1, 0), None, [-1, 1]), ((1, 1), None, [-1, -1]), ((1, 0), (True, False), [-1, 0])],
)
def test_class_gradients_are_multi_hot_and_skip_unannotated_classes(labels, annotated_classes, expected_signs):
    head = torch.zeros(1, 14, 2, 2, requires_grad=True)
    compute_loss(head, make_targets((16, 16, 20, 20), labels=labels), annotated_classes=annotated_classes).backward()
    assert head.grad[0, 5:7, 0, 0].sign().tolist() == expected_signs


@pytest.mark.parametrize("logit", [-1000.0, 1000.0])
def test_extreme_float16_logits_give_a_finite_loss_and_gradient(logit):
    head = torch.full((1, 14, 2, 2), logit, dtype=torch.float16, requires_grad=True)
    loss = compute_loss(head, make_targets((16, 16, 20, 20)))
    loss.backward()
    assert loss.isfinite() and head.grad.isfinite().all()


def test_prediction_is_assigned_to_the_first_of_identical_targets():
    assert assign_to_zero_logits(make_targets((16, 16, 20, 16), (16, 16, 20, 16))) == [[0], [0], [pytest.approx(0.8)]]


@pytest.mark.parametrize("scale_x_y", [1, 1.2, 2, 3])
def test_candidates_are_distinct_and_include_every_reachable_prediction(scale_x_y):
    graph = build_graph(parse_cfg(f"{CFG}scale_x_y={scale_x_y}", "cfg"))
    heads, size = [torch.zeros(1, 14, 5, 7)], (224, 160)
    centers = torch.randint(0, 21, (1, 200, 2), generator=torch.Generator().manual_seed(0)) * torch.tensor([11.2, 8])
    decoded = decode_heads(heads, graph, size)
    is_reachable = ((centers[0, :, None] - decoded.cell_centers).abs() < decoded.max_offsets).all(2)
    for candidates, expected in zip(
        list_candidates(heads, graph, size, centers)[0].tolist(), is_reachable, strict=True
    ):
        assert len(set(candidates)) == len(candidates) and set(expected.nonzero()[:, 0].tolist()) <= set(candidates)
