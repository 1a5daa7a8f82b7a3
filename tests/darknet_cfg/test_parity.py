"""The built-in engine against what real darknet computes."""

import re
import subprocess

import numpy as np
import pytest
from builders import SMALL_CFG, write_text

from codebrim_tools import api
from codebrim_tools.converters.alignment import align_results
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.converters.results import read_results
from codebrim_tools.darknet_cfg.architectures import ARCHITECTURES
from codebrim_tools.inference.decoding import resize_like_darknet
from codebrim_tools.training.darknet.binary import probe_darknet


@pytest.fixture
def real_darknet(real_darknet):
    if probe_darknet(real_darknet).is_hank_ai:
        pytest.skip("--protocol darknet follows AlexeyAB's darknet, whose resizing differs from hank-ai's")
    return real_darknet


def assert_same_boxes(actual, expected):
    """Each detection that is clearly above the score threshold has a match in the other table."""
    for a, b in ((actual, expected), (expected, actual)):
        confident = a[a.score > 0.006]
        match_count = 0
        for row in range(len(confident)):
            candidates = b[(b.image == confident.image[row]) & (b.label == confident.label[row])]
            match_count += (
                (np.abs(candidates.xyxy - confident.xyxy[row]).max(1) < 0.05)
                & (np.abs(candidates.score - confident.score[row]) < 1e-4)
            ).any()
        assert match_count >= 0.995 * len(confident) > 0


def detect_with_darknet(darknet, directory, cfg, weights, dataset):
    write_text(directory / "n.names", "\n".join(dataset.classes) + "\n")
    write_text(directory / "n.data", "names=n.names\n")
    command = [darknet, "detector", "test", "n.data", cfg, weights, "-dont_show", "-thresh", ".005", "-out", "r.json"]
    image_list = "".join(f"{sample.image}\n" for sample in dataset.samples)
    subprocess.run(command, cwd=directory, input=image_list.encode(), capture_output=True, check=True)
    return align_results(read_results(directory / "r.json", ()), dataset, dataset, directory)


def test_the_recorded_run(shared_data):
    root = shared_data / "darknet-parity"
    result = api.evaluate(root, model=root / "model.weights", protocol="darknet")
    recorded = api.evaluate(root, detections=root / "result.json", protocol="darknet")
    assert result.map == pytest.approx(0.263875, abs=5e-5)
    assert recorded.map == pytest.approx(0.263875, abs=5e-5)
    assert len(result.scores.match_result.ground_truth) == 221
    assert_same_boxes(result.scores.match_result.detections, recorded.scores.match_result.detections)


def test_darknets_last_row_is_almost_black_at_some_heights():
    last_rows = [
        resize_like_darknet(np.full((height, 8, 3), 255, np.uint8), (4, 416))[-1].max() for height in (3456, 3648)
    ]
    assert last_rows == pytest.approx([1, 0], abs=1e-3)


@pytest.mark.parametrize("variant", ["plain", "letterbox", "diounms", "new_coords"])
def test_map_of_a_model_with_mish(tmp_path, synthetic_dataset, trained_run, real_darknet, variant):
    cfg = (trained_run / "model.cfg").read_text()
    cfg = {
        "plain": cfg,
        "letterbox": cfg.replace("[net]", "[net]\nletter_box=1"),
        "diounms": cfg.replace("greedynms", "diounms").replace("beta_nms=0.6", "beta_nms=0.9"),
        "new_coords": cfg.replace("linear", "logistic").replace("[yolo]", "[yolo]\nnew_coords=1"),
    }[variant]
    assert "mish" in SMALL_CFG
    cfg, weights = write_text(tmp_path / "m.cfg", cfg), trained_run / "model.weights"
    api.convert(synthetic_dataset, tmp_path / "data")
    command = [real_darknet, "detector", "map", "obj.data", cfg, weights]
    output = subprocess.run(command, cwd=tmp_path / "data", capture_output=True, text=True).stdout
    result = api.evaluate(tmp_path / "data", model=weights, cfg=cfg, split="val", protocol="darknet")
    assert result.map == pytest.approx(float(re.search(r"\(mAP@0.50\) = ([\d.]+)", output)[1]), abs=1e-5)
    assert result.map > 0.1


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_darknet_finds_the_same_boxes_with_each_generated_network(tmp_path, synthetic_dataset, real_darknet, name):
    run = tmp_path / "run"
    api.train(synthetic_dataset, run, api.TrainOptions(model=name, size=96, iterations=40, batch=4, weights="none"))
    api.convert(synthetic_dataset, tmp_path / "data", split="78/0/2")
    dataset = read_dataset(tmp_path / "data").select_split("test")
    actual = api.evaluate(
        tmp_path / "data", model=run / "last.weights", protocol="darknet"
    ).scores.match_result.detections
    assert_same_boxes(
        actual, detect_with_darknet(real_darknet, tmp_path, run / "model.cfg", run / "last.weights", dataset)
    )
