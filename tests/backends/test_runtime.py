import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from builders import CLASSES, SMALL_CFG, create_texture, read_csv_rows
from PIL import Image

from codebrim_tools import api
from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.backends.darknet_onnx import convert_darknet_to_onnx
from codebrim_tools.backends.onnx_models import build_verifier_onnx
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.backends.quantization import measure_ranges, quantize_model
from codebrim_tools.backends.torch_backend import TorchBackend
from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.initialization import create_random_weights
from codebrim_tools.darknet_cfg.text import parse_cfg
from codebrim_tools.modeling.crop_serialization import load_network
from codebrim_tools.training import tuning


@pytest.fixture
def release_run(release_files, tmp_path):
    return tmp_path / "run"


def run_in_onnxruntime(model, batch):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"photo": batch})


def build_network(name):
    cfg = SMALL_CFG.replace("leaky", name, 1).replace("mish", "relu6", 1)
    graph = build_graph(generate_cfg(name, 3, 96) if name.startswith("yolo") else parse_cfg(cfg, "cfg"))
    return graph, create_random_weights(graph, 0), create_texture(graph.size)[None]


@pytest.mark.parametrize("name", ["yolov4", "yolov4-tiny", "yolov4-resnet18", "swish", "logistic"])
def test_openvino_matches_torch(name):
    graph, weights, batch = build_network(name)
    model = convert_darknet_to_onnx(graph, weights)
    for actual, expected in zip(
        OpenVinoModel.compile(model)(batch), TorchBackend(graph, weights, "cpu")(batch), strict=True
    ):
        assert actual == pytest.approx(expected, abs=1e-4 * float(np.abs(expected).max()))


def test_int8_is_close_and_means_the_same_in_onnx_runtime():
    graph, weights, batch = build_network("yolov4-tiny")
    model = convert_darknet_to_onnx(graph, weights)
    quantized = quantize_model(model, [None, *measure_ranges(model, [batch])[1:]])
    onnx.checker.check_model(quantized)
    assert quantized.ByteSize() < 0.3 * model.ByteSize()
    exact, actual = (OpenVinoModel.compile(variant)(batch)[0] for variant in (model, quantized))
    spread = (exact - exact.mean((2, 3), keepdims=True)).std()
    assert 0 < (actual - exact).std() < 0.3 * spread
    assert (actual - run_in_onnxruntime(quantized, batch)[0]).std() < 0.3 * spread


@pytest.mark.parametrize("max_cost", [1, -1])
def test_int8_is_used_only_where_val_allows_it(tmp_path, trained_run, synthetic_dataset, monkeypatch, max_cost):
    monkeypatch.setattr(tuning, "_MIN_OPERATION_COUNT", 0)
    monkeypatch.setattr(tuning, "INT8_COST", max_cost)
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "tuning.json").unlink()
    api.train(synthetic_dataset, run, resume=True)
    calibration = json.loads((run / "tuning.json").read_text())["int8"]
    int8_result, exact = (
        api.evaluate(synthetic_dataset, model=run, split="val", int8=value, enhance=False) for value in (True, False)
    )
    assert bool(calibration["ranges"]) == (max_cost > 0)
    assert exact.map - int8_result.map == pytest.approx(calibration["cost"] if max_cost > 0 else 0)
    assert np.array_equal(*(value.scores.match_result.detections.score for value in (int8_result, exact))) == (
        max_cost < 0
    )


def test_verifier_graph_matches_torch(release_run):
    file = CropModelFile.read(release_run / "verifier.safetensors")
    crops, network = np.stack([create_texture((64, 64), seed) for seed in range(11)]), load_network(file, "cpu")
    expected = network(network.to_tensor(crops)).numpy(force=True)
    assert OpenVinoModel.compile(build_verifier_onnx(file)).predict_crops(crops) == pytest.approx(expected, abs=1e-3)


def test_changed_weights_invalidate_the_compiled_model(release_files):
    original_scores = api.load("run", verify=False)("images/p001.jpg").scores
    weights = np.fromfile("run/model.weights", np.float32)
    weights[-50:] += 0.1
    weights.tofile("run/model.weights")
    assert not np.array_equal(api.load("run", verify=False)("images/p001.jpg").scores, original_scores)


def test_detect_on_a_cpu_imports_no_torch_and_opens_no_connection(tmp_path, release_run, survey):
    script = f"""
import sys
attempts = []
watched = ("socket.connect", "socket.getaddrinfo", "urllib.Request", "subprocess.Popen", "os.fork")
sys.addaudithook(lambda event, _: attempts.append(event) if event in watched else None)
from codebrim_tools.cli.main import main
assert main(["detect", {str(release_run)!r}, "survey", "--out", "out", "--device", "cpu"]) == 0
assert not attempts and not {{"torch", "pandas"}} & set(sys.modules) and not sys.modules["openvino_telemetry"]
"""
    environment = {key: value for key, value in os.environ.items() if key != "CI"}  # it would silence the telemetry
    environment |= {"CODEBRIM_CACHE": str(tmp_path / "empty"), "HOME": str(tmp_path / "home")}
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment).returncode == 0
    assert not (tmp_path / "home/intel").exists()


def test_an_exported_model_gives_the_same_findings_in_onnx_runtime(
    tmp_path, release_run, synthetic_dataset, run_cli, run_failing_command
):
    assert run_cli("export", release_run, "--out", tmp_path / "model.onnx")[0] == 0
    api.detect(release_run, "images", tmp_path / "a", csv_only=True, int8=False)
    api.detect(tmp_path / "model.onnx", "images", tmp_path / "b", csv_only=True)
    assert len(read_csv_rows(tmp_path / "a")) > 3
    for actual, expected in zip(read_csv_rows(tmp_path / "a"), read_csv_rows(tmp_path / "b"), strict=True):
        assert (actual["image"], actual["label"]) == (expected["image"], expected["label"])
        assert all(
            float(actual[key]) == pytest.approx(float(expected[key]), abs=0.011) for key in ("score", "x1", "y2")
        )

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pixels = np.asarray(Image.open(synthetic_dataset / "images/p001.jpg").resize((640, 480)))
    boxes, scores = session.run(["boxes", "scores"], {"photo": pixels[None]})
    box_index, label = np.unravel_index(scores[0].argmax(), scores[0].shape)
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == list(CLASSES)
    findings = api.load(release_run, verify=False, tile=0)(pixels)
    assert (
        np.abs(findings.xyxy[findings.scores[:, label] > 0] - boxes[0, box_index] * (640, 480, 640, 480)).max(1).min()
        < 25
    )

    (tmp_path / "model.verifier.onnx").unlink()
    assert "--no-verify" in run_failing_command(
        "detect", tmp_path / "model.onnx", synthetic_dataset / "images", "--out", tmp_path / "c"
    )
    assert ".onnx" in run_failing_command("export", release_run, "--out", release_run / "model.weights")


def test_a_loaded_model_takes_paths_arrays_and_images(tmp_path, release_run, synthetic_dataset):
    path, model = synthetic_dataset / "images/p001.jpg", api.load(release_run)
    image = Image.open(path)
    findings, *others = model.many([path, str(path), np.asarray(image), np.asarray(image.convert("RGBA")), image])
    assert all(np.array_equal(other.xyxy, findings.xyxy) and other.labels == findings.labels for other in others)
    table = api.detect(release_run, path, tmp_path / "out").table()
    assert sorted(table.score) == pytest.approx(sorted(findings.scores[findings.scores > 0]), abs=1e-6)
    assert (findings.size, len(findings[0]), "Efflorescence" in model.thresholds) == ((128, 96), 1, False)
    with pytest.raises(api.CodebrimError, match="uint8"):
        model(np.asarray(image) / 255)


def test_threads_that_all_make_their_first_call_at_once_do_not_deadlock():
    script = f"""
import threading
import numpy as np
from codebrim_tools.darknet_cfg import graph, initialization, text
from codebrim_tools.backends import darknet_onnx, openvino_model
small = graph.build_graph(text.parse_cfg({SMALL_CFG!r}, "cfg"))
weights = initialization.create_random_weights(small, 0)
model = openvino_model.OpenVinoModel.compile(darknet_onnx.convert_darknet_to_onnx(small, weights))
barrier, images = threading.Barrier(6), np.zeros((3, 64, 64, 3), np.uint8)
for _ in range(6):
    threading.Thread(target=lambda: (barrier.wait(), print(len(model.run_in_chunks(images, 1)[0])))).start()
"""
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", script], timeout=120).count(b"3") == 6
