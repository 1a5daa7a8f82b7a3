"""An image for which a network gives NaN or infinity is reported as not inspected, never as free of defects."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from builders import read_csv_rows
from safetensors import safe_open

from codebrim_tools import api
from codebrim_tools.backends.openvino_model import OpenVinoModel
from codebrim_tools.backends.torch_backend import TorchBackend
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.darknet_cfg.weights import encode_weights
from codebrim_tools.inference import loading
from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.modeling.crop_serialization import load_network
from codebrim_tools.modeling.yolo import YoloNetwork

pytestmark = pytest.mark.usefixtures("release_files")


def corrupt_outputs(monkeypatch, owner, method_name, value, ndim):
    """Set the last element of each `ndim`-dimensional output: detector heads have 4 dimensions, logits 2."""
    method = getattr(owner, method_name)

    def call_and_corrupt(*arguments):
        result = method(*arguments)
        for output in result if isinstance(result, list) else [result]:
            if output.ndim == ndim:
                output[(-1,) * ndim] = value
        return result

    monkeypatch.setattr(owner, method_name, call_and_corrupt)


def write_nan_tensor(path, name):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    tensors[name] = np.full_like(tensors[name], np.nan)
    safetensors.numpy.save_file(tensors, path, metadata)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("network", "ndim"), [("detector", 4), ("verifier", 2)])
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_every_backend_raises_with_the_image_name(monkeypatch, backend, network, ndim, value):
    if backend == "torch":
        monkeypatch.setattr(
            loading, "create_detector_backend", lambda model, *_: TorchBackend(model.graph, model.weights, "cpu")
        )
        monkeypatch.setattr(
            loading, "create_verifier_backend", lambda file, *_: load_network(file, "cpu").predict_crops
        )
    owner, method_name = {
        "openvino": (OpenVinoModel, "run_in_chunks"),
        "onnxruntime": (onnxruntime.InferenceSession, "run"),
        "torch": (YoloNetwork, "forward") if network == "detector" else (CropNet, "apply_head"),
    }[backend]
    corrupt_outputs(monkeypatch, owner, method_name, value, ndim)
    model = api.load("onnx/model.onnx" if backend == "onnxruntime" else "run", device="cpu")
    with pytest.raises(api.CodebrimError, match=rf"p001.jpg: not inspected, since the {network}'s outputs are NaN"):
        model("images/p001.jpg")


@pytest.mark.parametrize("tile", [0, 64])
def test_detect_lists_the_image_as_not_inspected(monkeypatch, run_cli, tile):
    corrupt_outputs(monkeypatch, OpenVinoModel, "run_in_chunks", np.nan, 4)
    status, _, errors = run_cli("detect", "run", "images/p001.jpg", "--out", "out", "--tile", tile, "--device", "cpu")
    assert (status, "NaN" in errors) == (1, True)
    assert [(row["image"], row["inspected"]) for row in read_csv_rows(Path("out"), "photos.csv")] == [
        ("p001.jpg", "no")
    ]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_detector_with_a_negative_variance_is_rejected():
    model = read_model(Path("run/model.weights"))
    model.weights[0].norm = -np.abs(model.weights[0].norm) - 1
    Path("damaged.weights").write_bytes(encode_weights(model.weights))
    for suffix in (".cfg", ".names"):
        shutil.copy(f"run/model{suffix}", f"damaged{suffix}")
    with pytest.raises(api.CodebrimError, match="negative variance"):
        api.load("damaged.weights", device="cpu")


def test_verifier_with_nan_weights_is_rejected():
    write_nan_tensor("run/verifier.safetensors", "layers.0.weight")
    with pytest.raises(api.CodebrimError, match=r"verifier\.safetensors: has NaN weights"):
        api.load("run", device="cpu")


def test_classifier_with_nan_outputs_gives_no_label_and_no_map():
    write_nan_tensor("classifier/classifier.safetensors", "head.2.bias")
    with pytest.raises(api.CodebrimError, match="classifier's outputs are NaN"):
        api.predict("classifier", "images", device="cpu")
    with pytest.raises(api.CodebrimError, match=r"p001\.jpg: not inspected"):
        api.explain("classifier", "images/p001.jpg", "maps", device="cpu")
