"""A run with a timm backbone in every command."""

from pathlib import Path

import numpy as np
import pytest

from codebrim_tools import api
from codebrim_tools.backends.onnx_export import open_onnx
from codebrim_tools.backends.torch_backend import TorchBackend
from codebrim_tools.darknet_cfg.model import read_model
from codebrim_tools.training import tuning
from codebrim_tools.training.detector import orchestration


def test_timm_run_resumes_detects_exports_and_fine_tunes(release_files, monkeypatch, darknet_double):
    def interrupt_training(event):
        if event.step == 2:
            raise InterruptedError

    monkeypatch.setattr(tuning, "_MIN_OPERATION_COUNT", 0)
    monkeypatch.setattr(tuning, "INT8_COST", -1)  # so that every int8 candidate is built
    monkeypatch.setattr(tuning, "CALIBRATION_IMAGE_COUNT", 2)
    options = {"model": "test_efficientnet", "weights": "none", "size": 64, "batch": 4, "iterations": 2}
    with pytest.raises(InterruptedError):
        api.train("dataset", "timm", **options, callback=interrupt_training)
    api.train("dataset", "timm", resume=True)
    assert api.detect("timm", "images", "findings").unreadable == []
    api.export("timm", "timm.onnx")

    model, image = (
        read_model(Path("timm/model.weights")),
        np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8),
    )
    expected_heads = TorchBackend(model.graph, model.weights, "cpu")(image)
    for head, expected in zip(open_onnx(Path("timm.onnx"))[0](image)[2:], expected_heads, strict=True):
        np.testing.assert_allclose(head, expected, atol=1e-4)
    assert api.evaluate("dataset", model="timm.onnx").classes.keys() == set(model.classes)

    monkeypatch.setattr(orchestration, "tune_run", lambda *_: None)
    api.train("dataset", "repeated", config="timm/config.toml")
    assert Path("repeated/last.weights").read_bytes() == Path("timm/last.weights").read_bytes()
    api.train("dataset", "tuned", weights="timm", iterations=1, freeze_stride=0, pretrained_lr=0)
    unchanged = read_model(Path("tuned/model.weights")).weights[0].kernel == model.weights[0].kernel
    assert unchanged.mean() > 0.9  # all but the batch norm statistics
    with pytest.raises(api.CodebrimError, match="darknet cannot run its timm backbone"):
        api.train("dataset", "out", weights="timm", engine="darknet", darknet=darknet_double)
