"""Training on CUDA, in both precisions. float16 is forced, since it is the default only on old GPUs."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import write_image

from codebrim_tools.backends.distributed import ProcessGroup
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.initialization import create_random_weights
from codebrim_tools.darknet_cfg.model import read_cfg
from codebrim_tools.modeling import precision
from codebrim_tools.modeling.crop_network import create_network
from codebrim_tools.modeling.recipes import get_verifier_recipe
from codebrim_tools.training.detector import trainer
from codebrim_tools.training.detector.tensor_batch import collate_batch
from codebrim_tools.training.detector.transforms import DetectionBatch
from codebrim_tools.training.verifier.examples import VerifierExamples
from codebrim_tools.training.verifier.trainer import fit_verifier


@pytest.fixture(params=["default", "float16"])
def compute_dtype(request, monkeypatch):
    if request.param == "float16":
        monkeypatch.setattr(precision, "select_compute_dtype", lambda _: torch.float16)


def build_config(sections, iterations):
    graph = build_graph(sections)
    return trainer.DetectorTrainingConfig(
        graph, create_random_weights(graph, 0), frozenset(), 8, 0.01, iterations, None, 0
    )


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov4"])
def test_a_step_never_synchronizes(device, compute_dtype, name):
    engine = trainer.DetectorTrainer(build_config(generate_cfg(name, 5, 96), 3), torch.device(device), ProcessGroup())
    labels, pixels = np.eye(5, dtype=np.float32), np.random.default_rng(0).integers(0, 255, (4, 96, 96, 3), np.uint8)
    targets = [(np.full((count, 4), 20, np.float32), labels[:count]) for count in (2, 0, 1, 3)]
    batch = collate_batch(DetectionBatch(pixels, targets, labels[:4].astype(bool)))
    engine.step(batch, 0.001, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = engine.step(batch, 0.001, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(loss.item())


def test_the_loss_falls_and_training_resumes(device, compute_dtype, release_files):
    config, samples = build_config(read_cfg(Path("small.cfg")), 70), read_dataset("dataset").samples
    checkpoints = list(trainer.iter_checkpoints(config, samples, Path(), None, device, ProcessGroup()))
    iterations, losses = zip(*(point for checkpoint in checkpoints for point in checkpoint.losses), strict=True)
    assert iterations == tuple(range(1, 71)) and np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])
    state = checkpoints[-2].weights.with_suffix(".state").read_bytes()
    (resumed,) = trainer.iter_checkpoints(config, samples, Path(), state, device, ProcessGroup())
    assert resumed.losses[0] == pytest.approx(checkpoints[-1].losses[0], rel=0.02)


def test_train_scores_its_checkpoints_and_tunes(device, release_files, run_cli):
    flags = ["--model", "small.cfg", "--iterations", 14, "--engine", "torch", "--device", device]
    pytest.importorskip("openvino")
    status, _, errors = run_cli("train", "dataset", "--out", "new", *flags)
    assert status == 0 and errors.count("val mAP@0.5") >= 7, errors
    assert Path("new/tuning.json").exists()


def test_the_verifier_trains(device, compute_dtype):
    recipe = get_verifier_recipe("cnn")
    net, rng = create_network(recipe, 6, 0).move_to_device(device), np.random.default_rng(0)
    crops = rng.integers(0, 255, (32, net.spec.side, net.spec.side, 3), np.uint8)
    targets = np.tile(np.array([-2, -2, 2, 2], np.float32), (32, 2, 1))
    initial_outputs = net.predict_crops(crops)
    assert fit_verifier(net, recipe, iter([VerifierExamples(crops, targets)] * 10_000), 0.5) >= 32
    assert net.predict_crops(crops)[:, 0].mean() > initial_outputs[:, 0].mean()  # every crop is a true positive


def test_a_classifier_trains_and_explains(device, compute_dtype, tmp_path, run_cli):
    patches, model = tmp_path / "patches", tmp_path / "classifier"
    for index in range(16):
        write_image(patches / ("Positive", "Negative")[index % 2] / f"{index}.jpg", (64, 64), seed=index)
    assert (
        run_cli("classify", "train", patches, "--out", model, "--recipe", "cnn", "--epochs", 1, "--device", device)[0]
        == 0
    )
    assert run_cli("explain", model, patches / "Positive/0.jpg", "--out", tmp_path / "maps", "--device", device)[0] == 0
    assert (tmp_path / "maps/explain.json").exists()
