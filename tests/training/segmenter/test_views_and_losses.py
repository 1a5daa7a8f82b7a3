import numpy as np
import pytest
import torch

from codebrim_tools.training.segmenter.losses import apply_pseudo_labels, compute_mask_loss
from codebrim_tools.training.segmenter.pasting import paste_view
from codebrim_tools.training.segmenter.staging import PyramidLevel, TrainingImage
from codebrim_tools.training.segmenter.synthesis import draw_crack
from codebrim_tools.training.segmenter.targets import BAG, IGNORED, NEGATIVE, POSITIVE, UNANNOTATED, View
from codebrim_tools.training.segmenter.views import SegmenterViews

THIN_CLASSES = np.array([True, False])


@pytest.fixture
def create_views(monkeypatch):
    """Views of an image with one black rectangle, without synthetic patterns."""
    monkeypatch.setattr(SegmenterViews, "_add_synthetic_patterns", lambda _self, pixels, *_: pixels)

    def create(label, has_mask, annotated_classes=(True, True), has_cells=False, is_context=True):
        pixels = np.full((160, 200, 3), 200, np.uint8)
        pixels[40:100, 30:120] = 0
        level = PyramidLevel(pixels, {label: np.uint8(255) * (pixels[..., 0] == 0)} if has_mask else {})
        labels = np.eye(2, dtype=bool)[[label]]
        image = TrainingImage([level], np.array([[30, 40, 120, 100.0]]), labels, np.array(annotated_classes), has_cells)
        return SegmenterViews([[image]], THIN_CLASSES, is_context, 128, 16, 0)

    return create


@pytest.mark.parametrize(("is_context", "label"), [(True, 1), (False, 0)])
def test_masks_follow_the_pixels_through_augmentation(create_views, is_context, label):
    batch = create_views(label, True, is_context=is_context)[0]
    stride = 128 // batch.targets.shape[-1]
    is_dark, is_target = (
        batch.teacher_images[:, stride // 2 :: stride, stride // 2 :: stride, 0] < 60,
        batch.targets[:, label] == POSITIVE,
    )
    assert (is_dark & is_target).sum() / (is_dark | is_target).sum() > 0.9


@pytest.mark.parametrize("seed", range(4))
def test_a_bag_that_is_partly_covered_by_a_pasted_view_is_ignored(seed):
    background, source = (
        View(np.zeros((64, 64, 3), np.uint8), np.full((1, 16, 16), value, np.uint8)) for value in (BAG, NEGATIVE)
    )
    view = paste_view(background, source, np.ones((16, 16), bool), np.random.default_rng(seed))
    assert set(np.unique(view.targets)) == {NEGATIVE, IGNORED}


def test_a_spall_is_no_crack_where_cracks_are_unannotated(create_views):
    targets = create_views(1, True, (False, True))[0].targets
    assert (targets[:, 0][targets[:, 1] == POSITIVE] == NEGATIVE).all()
    assert set(np.unique(targets[:, 0])) == {NEGATIVE, UNANNOTATED}


def test_a_cell_is_a_bag_and_an_unannotated_class_is_not_negative(create_views):
    targets = create_views(0, False, (True, False), has_cells=True)[0].targets
    assert set(np.unique(targets[:, 0])) - {IGNORED} == {NEGATIVE, BAG}
    assert (targets[:, 1] == UNANNOTATED).all()


def test_a_batch_depends_only_on_its_index(create_views):
    first, second = create_views(1, True), create_views(1, True)
    assert not np.array_equal(first[3].images, first[4].images)
    assert np.array_equal(first[3].images, second[3].images)


@pytest.mark.parametrize("seed", range(8))
def test_a_synthetic_crack_is_darker_under_its_mask(seed):
    pixels = np.full((128, 128, 3), 150, np.float32)
    mask = draw_crack(pixels, np.random.default_rng(seed))
    assert 0 < mask.mean() < 0.6
    assert mask.flat[pixels[..., 0].argmin()]


def compute_gradient(logits, target, is_thin=True):
    logits, targets = logits.requires_grad_(), torch.full((1, 1, 32, 32), target, dtype=torch.uint8)
    compute_mask_loss(logits, targets, targets, torch.tensor([is_thin])).backward()
    return logits.grad[0, 0]


def test_a_confident_detection_is_trained_away_only_where_its_class_is_annotated():
    logits = torch.full((1, 1, 32, 32), -3.0)
    logits[..., 10, :] = 3
    assert (compute_gradient(logits.clone(), NEGATIVE)[10] > 0).all()
    assert (compute_gradient(logits.clone(), UNANNOTATED) < 0.1 * compute_gradient(logits.clone(), NEGATIVE))[10].all()
    assert (compute_gradient(logits.clone(), UNANNOTATED, is_thin=False)[10] == 0).all()
    assert (compute_gradient(logits.clone(), IGNORED) == 0).all()


def test_a_bag_raises_only_its_most_probable_positions():
    logits = torch.full((1, 1, 32, 32), -3.0)
    logits[..., 10, :6] = -1
    assert torch.equal(compute_gradient(logits, BAG) < 0, logits[0, 0] == -1)


def test_pseudo_labels_replace_only_bags():
    targets = torch.tensor([BAG, BAG, BAG, NEGATIVE, UNANNOTATED])
    labels = apply_pseudo_labels(targets, torch.tensor([2.0, -1, -5, 2, 2]))
    assert labels.tolist() == [POSITIVE, IGNORED, NEGATIVE, NEGATIVE, UNANNOTATED]
