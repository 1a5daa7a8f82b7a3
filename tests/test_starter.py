"""The shipped model, through the public API."""

import shutil
import socket

import numpy as np
import pytest
from builders import create_texture, read_csv_rows, write_image, write_text
from PIL import Image

from codebrim_tools import api
from codebrim_tools.artifacts.segmenter_model import SEGMENTER_FILE, STARTER_DIRECTORY, SegmenterFile
from codebrim_tools.structures.masks import render_masks
from codebrim_tools.training.segmenter.synthesis import draw_crack


@pytest.fixture(scope="module")
def cracked_image():
    """Pixels that span two tiles, and the mask of their crack."""
    rng = np.random.default_rng(1)
    pixels = rng.normal(170, 3, (640, 640, 1)).astype(np.float32).repeat(3, 2)
    mask = draw_crack(pixels, rng)
    return pixels.clip(0, 255).astype(np.uint8)[:500], mask[:500]


@pytest.fixture(scope="module")
def starter():
    return api.load("starter", device="cpu")


def test_it_fits_the_wheel_and_names_what_it_cannot_find(starter):
    assert (STARTER_DIRECTORY / SEGMENTER_FILE).stat().st_size <= 40e6
    assert set(starter.classes) - set(starter.thresholds) == {"Efflorescence", "CorrosionStain"}


def test_detect_writes_a_report_and_masks_without_a_connection(tmp_path, cracked_image, run_cli, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))
    pixels, expected = cracked_image
    write_image(tmp_path / "photos/cracked.png", pixels=pixels)
    write_image(tmp_path / "photos/clean.png", pixels=np.full_like(pixels, 170))
    assert run_cli("detect", "starter", tmp_path / "photos", "--out", tmp_path / "out", "--save-masks")[0] == 0
    assert {(row["image"], row["label"]) for row in read_csv_rows(tmp_path / "out")} == {("cracked.png", "Crack")}
    mask = np.asarray(Image.open(tmp_path / "out/masks/Crack/cracked.png.png")) == 255
    assert (mask & expected).sum() / (mask | expected).sum() > 0.5
    assert "uav75" in (tmp_path / "out/report.html").read_text()


def test_it_finds_hairline_cracks_in_data_that_it_was_not_trained_on(shared_data, tmp_path):
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
        for path in sorted((shared_data / "uav75" / directory).iterdir())[::5]:
            shutil.copyfile(path, tmp_path / directory / path.name)
    assert api.evaluate(tmp_path, model="starter").segmentation.masks["Crack"].centerline_f1 > 0.7


def test_its_export_gives_the_same_findings(tmp_path, cracked_image):
    assert [path.name for path in api.export("starter", tmp_path / "m.onnx")] == ["m.onnx", "m.detail.onnx"]
    expected, actual = (
        model(cracked_image[0])
        for model in (api.load("starter", device="cpu", int8=False), api.load(tmp_path / "m.onnx"))
    )
    assert len(expected)
    assert actual.scores == pytest.approx(expected.scores, abs=1e-3)
    assert (render_masks(actual.masks, actual.size) != render_masks(expected.masks, actual.size)).sum() < 20


def test_fine_tuning_adds_a_class_and_keeps_the_others(tmp_path, starter, cracked_image):
    write_text(tmp_path / "data/classes.txt", "Paint\n")
    for index in range(7):
        pixels, split = create_texture((96, 96), index).copy(), "val" if index == 6 else "train"
        pixels[40:56, 40:56] = (0, 0, 255)
        write_image(tmp_path / f"data/images/{split}/{index}.png", pixels=pixels)
        write_text(tmp_path / f"data/labels/{split}/{index}.txt", "0 0.5 0.5 0.17 0.17\n")
    api.train(tmp_path / "data", tmp_path / "run", api.TrainOptions(weights="starter", minutes=0.02, device="cpu"))
    model = api.load(tmp_path / "run", device="cpu")
    assert set(model.thresholds) == {*starter.thresholds, "Paint"}
    assert model.thresholds["Crack"] == starter.thresholds["Crack"]
    assert ["Crack"] in model(cracked_image[0]).labels
    base, tuned = (SegmenterFile.find(path).metadata.digests["train"] for path in (STARTER_DIRECTORY, tmp_path / "run"))
    assert set(base) < set(tuned)


def test_detector_flags_are_refused(tmp_path, run_failing_command):
    write_image(tmp_path / "a.jpg")
    assert "--tile" in run_failing_command(
        "detect", "starter", tmp_path / "a.jpg", "--out", tmp_path / "o", "--tile", 64
    )
