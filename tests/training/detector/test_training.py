"""The built-in engine, and the checks that both engines share."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
from builders import CLASSES, SMALL_CFG, read_directory_contents, write_labelled_image, write_text
from PIL import Image

from codebrim_tools import api
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.storage.output_directory import lock_output_directory
from codebrim_tools.structures.boxes import from_cxcywh
from codebrim_tools.training.detector.staging import stage_dataset
from codebrim_tools.training.detector.transforms import DetectionBatches

pytestmark = pytest.mark.usefixtures("skip_correction_trials")


def test_it_learns_every_label_of_a_multi_label_box(synthetic_dataset, trained_run):
    result = api.evaluate(synthetic_dataset, model=trained_run)
    assert result.split == "test"
    assert all(result.classes[name].ap > 0.9 for name in CLASSES if name != "Efflorescence")
    assert result.not_inspected == ("Efflorescence",)


def test_the_run_directory_has_the_history_and_both_models(tmp_path, synthetic_dataset, trained_run):
    rows = list(csv.DictReader((trained_run / "history.csv").read_text().splitlines()))
    assert list(rows[0]) == ["iteration", "loss", "map", *CLASSES]
    assert (len(rows), rows[-1]["iteration"], rows[0]["Efflorescence"]) == (7, "500", "")
    assert sorted(path.name for path in trained_run.rglob("*.weights")) == ["last.weights", "model.weights"]
    moved = shutil.copytree(trained_run, tmp_path / "moved")
    assert api.evaluate(synthetic_dataset, model=moved, split="val").map == pytest.approx(
        max(float(row["map"]) for row in rows)
    )
    assert api.evaluate(synthetic_dataset, model=moved / "last.weights", split="val").map == pytest.approx(
        float(rows[-1]["map"])
    )


@pytest.mark.parametrize("letterbox", [False, True])
def test_boxes_follow_their_pixels_through_augmentation(synthetic_dataset, letterbox):
    batches = DetectionBatches(read_dataset(synthetic_dataset).samples, (96, 96), letterbox, 8, 0)
    box_count = 0
    for index in range(5):
        batch = batches[index, (96, 96), 1.0]
        for pixels, (cxcywh, labels) in zip(batch.pixels, batch.targets, strict=True):
            for (x1, y1, x2, y2), box_labels in zip(from_cxcywh(cxcywh).round().astype(int), labels, strict=True):
                patch = pixels[y1:y2, x1:x2].astype(int)
                assert (np.ptp(patch, axis=2) > 60).mean() > 0.85
                assert patch.mean((0, 1)).argmax() == min(box_labels.argmax(), 2)
                box_count += 1
    assert box_count > 60


def test_the_same_seed_gives_the_same_model(tmp_path, synthetic_dataset, small_cfg):
    # Any device but plain `cpu` loads batches in worker processes, as a GPU does.
    for name, seed, device in (("a", 1, "cpu"), ("b", 1, "cpu:0"), ("c", 2, "cpu")):
        api.train(
            synthetic_dataset,
            tmp_path / name,
            api.TrainOptions(model=str(small_cfg), iterations=14, seed=seed, device=device),
        )
    a, b, c = ((tmp_path / name / "last.weights").read_bytes() for name in "abc")
    assert a == b != c


def test_minutes_and_kept_checkpoints(tmp_path, synthetic_dataset, small_cfg):
    options = api.TrainOptions(model=str(small_cfg), minutes=0.05, keep_checkpoints=True)
    record = api.train(synthetic_dataset, tmp_path / "run", options).record
    assert record.state == "finished" and record.settings.iterations is None
    api.train(synthetic_dataset, tmp_path / "run", resume=True)
    assert {path.name for path in (tmp_path / "run/checkpoints").iterdir()} == {
        f"{scored.iteration}.weights" for scored in record.history
    }


def test_without_val_a_subset_of_train_is_held_out_never_test(tmp_path, synthetic_dataset, small_cfg, run_cli):
    api.convert(synthetic_dataset, tmp_path / "data", split="64/0/16")
    _, _, errors = run_cli(
        "train", tmp_path / "data", "--out", tmp_path / "run", "--model", small_cfg, "--iterations", 1
    )
    images = RunDirectory(tmp_path / "run").read_images()
    assert "held out" in errors
    assert {(image.name.partition("/")[0], image.split) for image in images} == {
        ("train", "train"),
        ("train", "val"),
        ("test", "test"),
    }


def test_the_stored_split_of_unsplit_data_can_be_scored(tmp_path, synthetic_dataset, small_cfg):
    data = shutil.copytree(synthetic_dataset, tmp_path / "data", ignore=shutil.ignore_patterns("splits"))
    api.train(data, tmp_path / "run", api.TrainOptions(model=str(small_cfg), iterations=1))
    result = api.evaluate(data, model=tmp_path / "run", split="test")
    assert (len(result.dataset.samples), result.warnings) == (16, ())


def test_fine_tuning_keeps_the_common_classes(tmp_path, synthetic_dataset, trained_run):
    read = api.ReadOptions(classes="New=ExposedBars,Spallation,Crack")
    api.train(
        synthetic_dataset,
        tmp_path / "run",
        api.TrainOptions(weights=str(trained_run), iterations=1, lr=1e-6),
        read=read,
    )
    result = api.evaluate(synthetic_dataset, model=tmp_path / "run", read=read)
    assert read_model(tmp_path / "run/model.weights").classes == ("New", "Spallation", "Crack")
    assert min(result.classes["Crack"].ap, result.classes["Spallation"].ap) > 0.8


def test_staging_shrinks_once_and_serves_nothing_stale(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write_labelled_image(tmp_path / split, size=(2000, 1000), seed=seed)
    first = stage_dataset(read_dataset(tmp_path), 1024, None, 0).dataset.samples[0]
    mtime = os.stat(str(first.image)).st_mtime_ns
    assert (Image.open(str(first.image)).size, first.size) == ((1024, 512), (2000, 1000))
    assert (
        os.stat(str(stage_dataset(read_dataset(tmp_path), 1024, None, 0).dataset.samples[0].image)).st_mtime_ns == mtime
    )
    write_labelled_image(tmp_path / "train", size=(2000, 1000), seed=9)
    assert stage_dataset(read_dataset(tmp_path), 1024, None, 0).dataset.samples[0].image.read() != first.image.read()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--size", 400], "384 or 416"),
        (["--batch", 1], "at least 2"),
        (["--iterations", 0], "at least 1"),
        (["--iterations", 5, "--minutes", 1], "exclude"),
        (["--model", "yolov9"], "yolov4-tiny"),
        (["--device", "abacus"], "abacus"),
        (["--weights", "nowhere.weights"], "nowhere.weights"),
        (["--classes", "Crack,Spallation"], "classes=2 in each [yolo], and filters=7"),
        (["--split", "0/50/50"], "train split holds no"),
        (["--engine", "darknet", "--darknet", "nowhere"], "no such program"),
    ],
)
def test_invalid_options_are_refused_before_anything_is_written(
    tmp_path, synthetic_dataset, small_cfg, run_failing_command, flags, expected
):
    assert expected in run_failing_command(
        "train", synthetic_dataset, "--out", tmp_path / "run", "--model", small_cfg, *flags
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: data[:-40], "cut off"),
        (lambda data: data + bytes(400), "another network"),
        (lambda data: b"", "not a darknet weights file"),
        (lambda data: b"<!DOCTYPE html><title>Not found</title>", "not a darknet weights file"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "NaN"),
    ],
)
def test_bad_weights_are_refused_for_training_and_scoring(
    tmp_path, synthetic_dataset, trained_run, small_cfg, run_failing_command, damage, expected
):
    weights = tmp_path / "w.weights"
    weights.write_bytes(damage((trained_run / "model.weights").read_bytes()))
    assert expected in run_failing_command(
        "train", synthetic_dataset, "--out", tmp_path / "run", "--model", small_cfg, "--weights", weights
    )
    assert expected in run_failing_command(
        "eval", synthetic_dataset, "--model", weights, "--cfg", small_cfg, "--names", trained_run / "model.names"
    )


def test_filters_and_names_must_fit_the_classes(tmp_path, synthetic_dataset, trained_run, run_failing_command):
    cfg = write_text(tmp_path / "m.cfg", SMALL_CFG.replace("filters=10", "filters=255"))
    assert "filters=10" in run_failing_command("train", synthetic_dataset, "--out", tmp_path / "run", "--model", cfg)
    names = write_text(tmp_path / "m.names", "a\nb\n")
    assert "5 classes" in run_failing_command(
        "eval", synthetic_dataset, "--model", trained_run / "model.weights", "--names", names
    )


def test_insufficient_disk_space_is_refused(tmp_path, synthetic_dataset, small_cfg, run_failing_command, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert "GB are free" in run_failing_command(
        "train", synthetic_dataset, "--out", tmp_path / "run", "--model", small_cfg
    )


def test_a_nan_loss_stops_the_run(tmp_path, synthetic_dataset, small_cfg, run_failing_command):
    assert "NaN" in run_failing_command(
        "train", synthetic_dataset, "--out", tmp_path / "run", "--model", small_cfg, "--lr", 1e9
    )
    assert json.loads((tmp_path / "run/run.json").read_text())["state"] == "failed"


def test_a_run_is_never_overwritten_or_used_concurrently(tmp_path, synthetic_dataset, trained_run, run_failing_command):
    run = shutil.copytree(trained_run, tmp_path / "run")
    before = read_directory_contents(run)
    assert "--resume" in run_failing_command("train", synthetic_dataset, "--out", run)
    assert "other files" in run_failing_command("train", synthetic_dataset, "--out", tmp_path)
    with lock_output_directory(run):
        assert "another process" in run_failing_command("train", synthetic_dataset, "--out", run, "--resume")
        assert "another process" in run_failing_command("verifier", run)
    assert read_directory_contents(run) | {".lock": b""} == before | {".lock": b""}


def test_two_processes_on_loopback(tmp_path, synthetic_dataset, small_cfg):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    flags = ["--out", tmp_path / "run", "--model", small_cfg, "--iterations=400", "--lr=0.01", "--device=cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    result = subprocess.run(
        [*launch, "-m", "codebrim_tools", "train", synthetic_dataset, *flags],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Kept iteration") == 1
    assert RunDirectory(tmp_path / "run").read_record().best.map > 0.8


def test_a_run_inside_its_data_is_refused(synthetic_dataset, run_failing_command):
    assert "inside" in run_failing_command("train", synthetic_dataset, "--out", synthetic_dataset / "run")
    assert not (synthetic_dataset / "run").exists()
