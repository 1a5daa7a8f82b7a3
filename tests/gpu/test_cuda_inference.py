"""Inference on CUDA, against the CPU and against darknet's recorded output."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from builders import create_texture, read_csv_rows

from codebrim_tools import api
from codebrim_tools.artifacts.crop_model import CropModelFile
from codebrim_tools.artifacts.segmenter_model import SegmenterFile, resolve_model_path
from codebrim_tools.backends.device import select_device, select_scoring_device
from codebrim_tools.backends.segmenter_backend import create_torch_backends
from codebrim_tools.backends.torch_backend import TorchBackend
from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.initialization import create_random_weights
from codebrim_tools.inference.loading import create_verifier_backend
from codebrim_tools.modeling.crop_serialization import load_network


def build_network(name):
    graph = build_graph(generate_cfg(name, 3, 128))
    return graph, create_random_weights(graph, 0), np.stack([create_texture(graph.size, seed) for seed in range(6)])


def test_the_gpu_is_the_default_for_training_and_scoring(device):
    assert select_device() == select_scoring_device(device) == device


@pytest.mark.parametrize("name", ["yolov4", "yolov4-tiny", "yolov4-resnet18"])
def test_float32_matches_the_cpu_beyond_the_precision_of_tf32(device, name):
    graph, weights, images = build_network(name)
    actual, expected = TorchBackend(graph, weights, device), TorchBackend(graph, weights, "cpu")
    for head, expected_head in zip(actual(images), expected(images), strict=True):
        assert np.abs(head - expected_head).max() < 1e-4 * np.abs(expected_head).max()
    assert np.abs(actual.predict_batch(images)[1] - expected.predict_batch(images)[1]).max() < 1e-4


def test_float16_results_do_not_depend_on_the_other_images_of_a_batch(device):
    graph, weights, images = build_network("yolov4-resnet18")
    backend = TorchBackend(graph, weights, device, half=True)
    scores = backend.predict_batch(images)[1]
    assert np.abs(scores - TorchBackend(graph, weights, "cpu").predict_batch(images)[1]).max() < 0.02
    assert not np.array_equal(scores[0], scores[1])
    with ThreadPoolExecutor(6) as pool:
        single_scores = list(pool.map(lambda image: backend.predict_batch(image[None])[1][0], images))
    assert np.array_equal(single_scores, scores)


def test_a_float16_overflow_is_an_error(device):
    graph, weights, images = build_network("yolov4-tiny")
    weights[0].kernel[:] *= 1e9
    with pytest.raises(api.CodebrimError, match="NaN or infinite"):
        TorchBackend(graph, weights, device, half=True).predict_batch(images)


def test_the_darknet_protocol_gives_darknets_map(device, shared_data):
    root = shared_data / "darknet-parity"
    result = api.evaluate(root, model=root / "model.weights", protocol="darknet", device=device)
    assert result.map == pytest.approx(0.263875, abs=5e-5)


def test_the_verifier_matches_the_cpu(device, release_files):
    file = CropModelFile.read(Path("run/verifier.safetensors"))
    crops = np.stack([create_texture((file.metadata.spec.side,) * 2, seed) for seed in range(70)])
    expected = load_network(file, "cpu").predict_crops(crops)
    assert np.abs(create_verifier_backend(file, device, None)(crops) - expected).max() < 0.05 * np.abs(expected).max()


def test_the_segmenter_matches_the_cpu(device):
    file = SegmenterFile.find(resolve_model_path("starter"))
    backends, expected_backends = create_torch_backends(file, device), create_torch_backends(file, "cpu")
    for name, size in (("context", file.metadata.context_size), ("detail", 256)):
        images = create_texture((size, size))[None]
        assert np.abs(backends[name](images)[0] - expected_backends[name](images)[0]).max() < 0.2  # logits


def test_detect_finds_the_boxes_of_the_stored_survey(device, release_files):
    api.detect("run", "images", "out", device=device, csv_only=True)
    actual, expected = (read_csv_rows(Path(name), "photos.csv") for name in ("out", "survey"))
    assert [row["image"] for row in actual] == [row["image"] for row in expected]
    assert {row["image"] for row in read_csv_rows(Path("out"))} == {row["image"] for row in actual}
    assert api.evaluate("dataset", model="run", device=device).map > 0.8


def test_tiles_run_in_batches(device, release_files):
    assert len(api.load("run", device=device, tile=64)("images/p001.jpg").xyxy)


def test_tuning_on_the_gpu_gives_the_thresholds_of_the_cpu(device, release_files):
    pytest.importorskip("openvino")
    from codebrim_tools.artifacts.run_directory import RunDirectory
    from codebrim_tools.training.tuning import tune_run

    results = []
    for name in (device, "cpu"):
        run = RunDirectory(Path(shutil.copytree("run", f"run-{len(results)}")))
        run.tuning.unlink()
        results.append(tune_run(run, run.read_dataset(), name).thresholds)
    assert results[0] == pytest.approx(results[1], abs=0.05)
