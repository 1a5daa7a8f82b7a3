"""The typed configuration: each option's effect, config.toml, and what a run logs."""

import tomllib
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from training_jobs import build_config, build_sections, run_training

from codebrim_tools import api
from codebrim_tools.artifacts.detector_recipe import RECIPE_FIELDS, DetectorRecipe
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.model import read_cfg
from codebrim_tools.training.detector import orchestration, trainer
from codebrim_tools.training.detector.transforms import DetectionBatches
from codebrim_tools.training.optimization import compute_lr_multiplier

CHANGED_VALUES = {"optimizer": "sgd", "schedule": "linear", "freeze_stride": 0, "zoom": 2, "stretch": 2, "hue": 90}
CHANGED_VALUES |= {"saturation": 90, "average_span": 0, "shift": 0.4, "flip_horizontal": 1, "flip_vertical": 1}


@pytest.fixture
def untuned_runs(release_files, monkeypatch):
    monkeypatch.setattr(orchestration, "tune_run", lambda *_: None)


def test_train_options_have_every_recipe_field():
    types = {entry.name: entry.type for entry in fields(api.TrainOptions)}
    assert {name: types[name] for name in RECIPE_FIELDS} == {n: entry.type | None for n, entry in RECIPE_FIELDS.items()}


def test_each_option_changes_the_weights(synthetic_dataset, tmp_path, monkeypatch):
    samples = read_dataset(synthetic_dataset)
    monkeypatch.setattr("training_jobs.read_dataset", lambda _: samples)
    monkeypatch.setattr(trainer, "list_checkpoint_iterations", lambda iterations: [iterations])

    def train_weights(**values):
        config = build_config(build_sections(), 3, pretrained=frozenset({0, 1, 2}), recipe=DetectorRecipe(**values))
        return run_training(replace(config, sections=None), synthetic_dataset, tmp_path)[-1].read_bytes()

    default_weights = train_weights()
    names = RECIPE_FIELDS.keys() - {"anchors", "start_scale", "average_span"}  # they need more pixels or iterations
    assert [name for name in names if train_weights(**{name: CHANGED_VALUES.get(name, 0.6)}) == default_weights] == []
    assert train_weights() == default_weights


def test_start_scale_and_average_span():
    config = build_config(build_sections("width=256 height=256"), recipe=DetectorRecipe(average_span=0))
    assert [trainer._get_progressive_size(config.graph, scale, 0) for scale in (0.25, 1)] == [(64, 64), (256, 256)]
    state = trainer.DetectorTrainer(config, torch.device("cpu"), trainer.ProcessGroup()).state
    next(state.model.parameters()).data += 1
    state.update_average(1001, config.recipe.average_span)
    assert torch.equal(next(state.average.parameters()), next(state.model.parameters()))


@pytest.mark.parametrize(
    ("schedule", "expected"), [("linear", [0.1, 0.6, 0.32]), ("step", [0.1, 1, 0.1]), ("constant", [0.1, 1, 1])]
)
def test_schedules(schedule, expected):
    assert [compute_lr_multiplier(progress, 0.1, 0.2, schedule, 0.25) for progress in (0, 0.5, 0.85)] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("values", [{"rotate90": 1}, {"mosaic": 1}, {"mosaic": 1, "rotate90": 0.5}])
def test_boxes_follow_the_augmented_pixels(synthetic_dataset, values):
    recipe = DetectorRecipe(brightness=0, contrast=0, hue=0, saturation=0, **values)
    batch = DetectionBatches(read_dataset(synthetic_dataset).samples, (160, 96), False, 16, 0, recipe)[
        0, (160, 96), 1.0
    ]
    box_colors = []
    for pixels, (cxcywh, labels) in zip(batch.pixels, batch.targets, strict=True):
        for (x, y, width, height), row in zip(cxcywh, labels, strict=True):
            crop = pixels[round(y - height / 2) : round(y + height / 2), round(x - width / 2) : round(x + width / 2)]
            box_colors.append(crop[..., min(row.argmax(), 2)].mean())
    assert len(box_colors) > 10 and np.min(box_colors) > 200


def test_config_repeats_a_run_exactly(untuned_runs, run_cli):
    flags = "--model small.cfg --epochs 0.5 --optimizer sgd --box-weight 2 --hue 18 --seed 3 --negatives"
    assert run_cli("train", "dataset", "--out", "first", *flags.split())[0] == 0
    Path("small.cfg").unlink()
    assert run_cli("train", "dataset", "--out", "second", "--config", "first/config.toml")[0] == 0

    config = tomllib.loads(Path("first/config.toml").read_text())
    expected = {"iterations": 2, "optimizer": "sgd", "class_weight": 0.5, "negatives": True}  # 28 images, batch 8
    assert {key: config[key] for key in expected} == expected
    for name in ("last.weights", "model.cfg", "config.toml"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()
    assert api.train("dataset", "third", config="first/config.toml", epochs=0.1).record.settings.iterations == 1
    with pytest.raises(api.CodebrimError, match="--box-weight was 2"):
        api.train("dataset", "first", resume=True, box_weight=3)


def test_tensorboard_and_callback_follow_a_resumed_run(untuned_runs):
    events = []

    def interrupt_once(event):
        events.append(event)
        if len(events) == 4:  # iterations 1 and 2, the checkpoint at 2, then iteration 3
            raise InterruptedError

    with pytest.raises(InterruptedError):
        api.train("dataset", "out", model="small.cfg", iterations=8, callback=interrupt_once)
    result = api.train("dataset", "out", resume=True, callback=interrupt_once)

    accumulator = EventAccumulator("out/tensorboard").Reload()
    losses, scores = (
        {e.step: e.tensor_proto.float_val[0] for e in accumulator.Tensors(tag)} for tag in ("train/loss", "val/map")
    )
    assert len(accumulator.Tensors("train/loss")) == 8
    assert list(losses.values()) == pytest.approx(RunDirectory(Path("out")).read_losses().loss.tolist(), rel=1e-5)
    assert scores == pytest.approx(result.to_pandas()["map"].to_dict())
    assert [event.step for event in events if "train/lr" in event.metrics] == [1, 2, 3, *range(3, 9)]


def test_darknet_takes_the_options_that_a_cfg_has(untuned_runs, darknet_double):
    options = {"engine": "darknet", "darknet": darknet_double, "model": "yolov4-tiny", "size": 64, "weights": "none"}
    events = []
    api.train(
        "dataset",
        "out",
        **options,
        iterations=3,
        batch=4,
        warmup=0.6667,
        hue=36,
        anchors="stock",
        callback=events.append,
    )
    net, *_, head = read_cfg(Path("out/model.cfg"))
    assert (net.options["burn_in"], net.options["hue"], head.options["anchors"][:7]) == ("2", "0.1", "2,2,4,4")
    assert {tag for event in events for tag in event.metrics} >= {"train/loss", "val/map"}


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"iteration": 3}, "unknown key `iteration`; did you mean `iterations`?"),
        ({"model": "eficientnet_b0"}, "did you mean efficientnet_b0?"),
        ({"model": "efficientnet_b0", "engine": "darknet"}, "--model efficientnet_b0: a darknet cfg cannot express"),
        ({"optimizer": "sgd", "gpus": "0"}, "--optimizer: a darknet cfg cannot express"),
        ({"model": "small.cfg", "zoom": 2}, "--zoom: a cfg file sets its own"),
        ({"weights": "run", "anchors": "stock"}, "keep their own anchors"),
        ({"epochs": 2, "minutes": 1}, "--epochs and --minutes exclude each other"),
        ({"fold": "3/2"}, "such as 2/5"),
        ({"warmup": float("nan")}, "must be between 0 and 1"),
    ],
)
def test_invalid_options_are_refused(release_files, keywords, expected):
    with pytest.raises(api.CodebrimError) as error:
        api.train("dataset", "out", **keywords)
    assert expected in str(error.value) and not Path("out").exists()
