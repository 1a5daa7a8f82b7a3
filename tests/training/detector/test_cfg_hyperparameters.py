"""The built-in engine applies the training keys of a user's cfg."""

import cv2
import numpy as np
import pytest
import torch
from builders import write_image, write_labelled_image, write_text
from training_jobs import build_config, build_sections, run_training

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.hyperparameters import list_unapplied_keys, read_hyperparameters
from codebrim_tools.darknet_cfg.schedule import read_schedule, set_schedule
from codebrim_tools.darknet_cfg.text import format_cfg
from codebrim_tools.darknet_cfg.weights import read_weights
from codebrim_tools.modeling.yolo import YoloNetwork
from codebrim_tools.training.detector import trainer
from codebrim_tools.training.detector.cfg_transforms import CfgBatches

BOX_COLOR = (40, 160, 80)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """One black 128x64 image with a green box in its left half."""
    directory = write_labelled_image(
        tmp_path_factory.mktemp("box"), objects=[((17, 17, 56, 48), ["Crack"])], size=(128, 64)
    )
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[16:48, 16:56] = BOX_COLOR
    write_image(directory / "images/a.jpg", pixels=pixels, quality=100, subsampling=0)
    return read_dataset(directory).samples


@pytest.fixture
def optimizer_steps(monkeypatch):
    """For each optimizer step, the settings of its first parameter group: the first layer's kernel."""
    steps, original_step = [], torch.optim.AdamW.step

    def record_step(optimizer):
        steps.append(dict(optimizer.param_groups[0]))
        return original_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", record_step)
    return steps


@pytest.fixture
def input_shapes(monkeypatch):
    shapes, original_forward = [], YoloNetwork.forward

    def record_shape(network, images):
        shapes.append(tuple(images.shape))
        return original_forward(network, images)

    monkeypatch.setattr(YoloNetwork, "forward", record_shape)
    return shapes


def load_batch(samples, net="flip=0", yolo="jitter=0"):
    """200 augmented images, and the cxcywh boxes of each."""
    config = build_config(build_sections(net, yolo))
    augmentation = read_hyperparameters(config.sections, config.graph).augmentation
    batch = CfgBatches(samples, config.graph, 200, 0, augmentation)[0, (64, 64), 1.0]
    return batch.pixels, [cxcywh for cxcywh, _ in batch.targets]


def test_train_applies_a_cfg_and_names_the_keys_that_it_cannot(tmp_path, synthetic_dataset, run_cli, optimizer_steps):
    net = (
        "learning_rate=.004 momentum=.8 decay=.002 max_batches=5 burn_in=2 policy=steps steps=3,5 scales=.5,.1 angle=7"
    )
    cfg = write_text(tmp_path / "m.cfg", format_cfg(build_sections(net)))
    status, _, errors = run_cli(
        "train", synthetic_dataset, "--out", tmp_path / "run", "--model", cfg, "--iterations", 5
    )
    assert status == 0
    assert [step["lr"] for step in optimizer_steps] == pytest.approx([0.004 / 16, 0.004, 0.002, 0.002, 0.0002])
    assert (optimizer_steps[0]["betas"][0], optimizer_steps[0]["weight_decay"]) == (0.8, 0.002)
    assert "does not apply these cfg keys: [net] angle=7, [yolo] ignore_thresh=.7" in errors


def test_unapplied_keys():
    sections = build_sections("cutmix=1 mosaic=1 hue=.1 policy=poly steps=5 adam=1 B1=.5", "random=1", "dont_update=3")
    set_schedule(sections, 10)
    loss_keys = ["ignore_thresh=.7", "truth_thresh=1", "iou_thresh=0.213", "iou_normalizer=0.07", "iou_loss=ciou"]
    net_keys, yolo_keys = ["[net] momentum=0.9", "[net] cutmix=1", "[net] steps=5"], [f"[yolo] {k}" for k in loss_keys]
    assert list_unapplied_keys(sections, 0) == [*net_keys, *yolo_keys]
    assert list_unapplied_keys(sections, 1) == [*net_keys, "[convolutional] dont_update=3", *yolo_keys]


@pytest.mark.parametrize("keys", ["policy=cosine", "momentum=1.5", "hue=red", "exposure=0", "steps=1,2 scales=.1"])
def test_an_invalid_value_is_refused_by_name(keys):
    config = build_config(build_sections(keys))
    with pytest.raises(api.CodebrimError, match=keys.partition("=")[0]):
        read_hyperparameters(config.sections, config.graph)


def test_a_generated_network_keeps_the_default_recipe(tmp_path, synthetic_dataset, optimizer_steps):
    config = build_config(build_sections("momentum=.5"))
    run_training(
        trainer.DetectorTrainingConfig(config.graph, config.initial_weights, frozenset(), 8, 0.01, 2, None, 0),
        synthetic_dataset,
        tmp_path,
    )
    assert [step["lr"] for step in optimizer_steps] == pytest.approx([0.0002, 0.0051])
    assert (optimizer_steps[0]["betas"], optimizer_steps[0]["weight_decay"]) == ((0.9, 0.99), 0.05)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("yolov4", {"steps": "1200,1350", "scales": "0.1,0.1"}), ("yolov4-resnet18", {"sgdr_cycle": "1650"})],
)
def test_a_generated_cfg_gets_the_default_schedule(name, expected):
    sections = generate_cfg(name, 5, 416)
    set_schedule(sections, 1500)
    assert sections[0].options.items() >= (expected | {"burn_in": "100", "max_batches": "1500"}).items()


@pytest.mark.parametrize(
    "keys",
    [
        "policy=constant",
        "policy=steps steps=2000,3000,5000 scales=.5,.2,.1",
        "policy=step step=1000 scale=.5",
        "policy=exp gamma=.999",
        "policy=poly",
        "policy=sigmoid gamma=.002 step=3000",
        "policy=sgdr sgdr_cycle=1000",
    ],
)
def test_rescaling_preserves_the_shape_of_a_schedule(keys):
    sections = build_sections(f"max_batches=6000 burn_in=1000 {keys}")
    original = read_schedule(sections[0])
    set_schedule(sections, 1500)
    expected = [original.compute_rate(0.01, 4 * iteration) for iteration in range(1, 1501)]
    rescaled = read_schedule(sections[0])
    assert [rescaled.compute_rate(0.01, iteration) for iteration in range(1, 1501)] == pytest.approx(expected)


def test_disabled_augmentation_only_resizes(samples):
    images, boxes = load_batch(samples)
    assert (images == images[0]).all()
    assert np.concatenate(boxes) == pytest.approx(np.tile([18, 32, 20, 32], (200, 1)))


def test_flip_is_horizontal_and_applies_to_half_of_the_images(samples):
    images, boxes = load_batch(samples, "flip=1")
    original = load_batch(samples)[0][0]
    is_flipped = np.concatenate(boxes)[:, 0] == 64 - 18
    assert 80 < is_flipped.sum() < 120
    assert (images[is_flipped] == original[:, ::-1]).all() and (images[~is_flipped] == original).all()


@pytest.mark.parametrize(
    ("key", "channel", "expected_range"),
    [("hue=.1", 0, (70 - 18, 70 + 18)), ("saturation=1.25", 1, (153, 239)), ("exposure=1.5", 2, (107, 240))],
)
def test_each_color_key_varies_one_hsv_channel(samples, key, channel, expected_range):
    """BOX_COLOR is (70, 191, 160) in OpenCV's HSV."""
    hsv = cv2.cvtColor(load_batch(samples, f"flip=0 {key}")[0][:, 32, 18][None], cv2.COLOR_RGB2HSV)[0]
    assert (hsv[:, channel].min(), hsv[:, channel].max()) == pytest.approx(expected_range, abs=3)
    assert np.ptp(np.delete(hsv, channel, 1), axis=0).max() <= 3


@pytest.mark.parametrize(
    ("keys", "min_zoom", "max_zoom"),
    [("jitter=.1", 1 / 1.2, 1 / 0.8), ("jitter=0 resize=1.5", 1 / 1.5, 1.5), ("jitter=0 resize=.5", 0.5, 1)],
)
def test_jitter_and_resize_limit_the_zoom(samples, keys, min_zoom, max_zoom):
    zoom = np.concatenate(load_batch(samples, yolo=keys)[1])[:, 3] / 32
    assert min_zoom <= zoom.min() < 1.1 * min_zoom and max_zoom / 1.1 < zoom.max() <= max_zoom


@pytest.mark.parametrize("keys", ["mosaic=1", "mosaic=1 letter_box=1", "letter_box=1"])
def test_boxes_cover_exactly_their_pixels(samples, keys):
    images, boxes = load_batch(samples, keys, "jitter=.3 resize=1.5")
    for image, cxcywh in zip(images, boxes, strict=True):
        offsets = np.abs(np.dstack(np.meshgrid(np.arange(64), np.arange(64)))[:, :, None] + 0.5 - cxcywh[:, :2])
        distance = (offsets - cxcywh[:, 2:] / 2).max(3).min(2, initial=64)
        is_green = image[..., 1] > 100
        assert is_green[distance < -1].all()
        assert cv2.erode((is_green & (distance > 1)).astype(np.uint8), np.ones((3, 3))).sum() == 0
    assert max(map(len, boxes)) >= 3 if "mosaic" in keys else max(map(len, boxes)) == 1


@pytest.mark.parametrize("key", ["mosaic=1", "mixup=1", "gaussian_noise=20", "blur=1"])
def test_optional_augmentation_applies_to_some_images(samples, key):
    original = load_batch(samples)[0][0]
    changed_count = sum(
        len(cxcywh) != 1 or (image != original).any()
        for image, cxcywh in zip(*load_batch(samples, f"flip=0 {key}"), strict=True)
    )
    assert changed_count == pytest.approx(200 * (2 / 3 if key == "blur=1" else 1 / 2), abs=20)


def test_subdivisions_split_the_forward_pass_but_not_the_step(
    tmp_path, synthetic_dataset, input_shapes, optimizer_steps
):
    run_training(build_config(build_sections("subdivisions=4")), synthetic_dataset, tmp_path)
    assert (input_shapes, len(optimizer_steps)) == ([(2, 3, 64, 64)] * 8, 2)


def test_random_changes_the_input_size_every_ten_iterations(tmp_path, synthetic_dataset, input_shapes):
    run_training(build_config(build_sections("resize_step=8", "random=1"), 40, batch=2), synthetic_dataset, tmp_path)
    widths = np.reshape([shape[3] for shape in input_shapes], (4, 10))
    assert (widths == widths[:, :1]).all() and len(np.unique(widths)) > 1
    assert set(widths.flat) <= set(range(56, 97, 8))


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("stopbackward=1", [False, False, False]),
        ("learning_rate=0", [False, False, False]),
        ("stopbackward=2", [False, True, True]),
        ("dont_update=2", [False, False, True]),
    ],
)
def test_layer_keys_delay_or_prevent_updates(tmp_path, synthetic_dataset, key, expected):
    config = build_config(build_sections("max_batches=3", first_layer=key), 3)
    checkpoints = [read_weights(path, config.graph) for path in run_training(config, synthetic_dataset, tmp_path)]
    assert [not np.allclose(weights[0].kernel, config.initial_weights[0].kernel) for weights in checkpoints] == expected
    assert not np.allclose(checkpoints[0][1].kernel, config.initial_weights[1].kernel)


def test_a_resumed_training_gives_the_same_bytes(tmp_path, synthetic_dataset):
    sections = build_sections("max_batches=4 mosaic=1 hue=.1 subdivisions=2", "random=1", "stopbackward=3")
    config = build_config(sections, 4)
    checkpoints = run_training(config, synthetic_dataset, tmp_path / "full")
    resumed = run_training(
        config, synthetic_dataset, tmp_path / "resumed", checkpoints[1].with_suffix(".state").read_bytes()
    )
    assert resumed[-1].read_bytes() == checkpoints[-1].read_bytes()
