"""Device selection and device failures. Test doubles replace CUDA and MPS."""

import logging
from functools import partial

import numpy as np
import pytest
import torch
from builders import write_image
from training_jobs import build_config, build_sections, run_training

from codebrim_tools import api
from codebrim_tools.backends.device import select_device, select_scoring_device
from codebrim_tools.backends.torch_backend import TorchBackend
from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.modeling.yolo import YoloNetwork
from codebrim_tools.training.detector import trainer

OUT_OF_MEMORY_ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, other allocations: 1.20 GB)"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes"),
]


def raise_error(error, *_arguments, **_keywords):
    raise error


@pytest.fixture
def broken_gpu(monkeypatch):
    """PyTorch lists a CUDA device, but no tensor can be created on it."""

    def create_tensor(factory, *arguments, **keywords):
        if str(keywords.get("device")).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore details")
        return factory(*arguments, **keywords)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("ones", "zeros"):
        monkeypatch.setattr(torch, name, partial(create_tensor, getattr(torch, name)))


@pytest.mark.parametrize("name", [None, "auto"])
def test_a_failed_probe_falls_back_to_the_cpu_and_logs_the_cause(broken_gpu, caplog, monkeypatch, name):
    monkeypatch.setattr(logging.getLogger("codebrim_tools"), "handlers", [caplog.handler])
    assert select_device(name) == "cpu"
    assert "no kernel image" in caplog.text and "--device" not in caplog.text


def test_a_requested_device_has_no_fallback(broken_gpu):
    with pytest.raises(api.CodebrimError, match=r"--device cuda:1 cannot be used .*no kernel image"):
        select_device("1")


def test_a_distributed_process_has_no_fallback(broken_gpu, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(api.CodebrimError, match=r"^cuda:0 cannot be used .*one process per working GPU"):
        select_device()


def test_checkpoints_are_scored_on_the_cpu_if_darknet_has_filled_the_gpu(broken_gpu):
    assert select_scoring_device("cuda:0") == "cpu"


def test_training_needs_no_foreach_kernels(tmp_path, synthetic_dataset, monkeypatch):
    """The CPU gets the answers that PyTorch gives for MPS."""
    for name in ("_device_has_foreach_support", "_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_, **__: False)
    assert len(run_training(build_config(build_sections()), synthetic_dataset, tmp_path)) == 2


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS, ids=["cuda", "mps", "cudnn", "cpu"])
def test_out_of_memory_is_a_user_error_in_training_and_inference(tmp_path, synthetic_dataset, monkeypatch, error):
    config = build_config(build_sections())
    monkeypatch.setattr(YoloNetwork, "forward", partial(raise_error, error))
    with pytest.raises(api.CodebrimError, match=r"ran out of memory.*--batch"):
        run_training(config, synthetic_dataset, tmp_path)
    with pytest.raises(api.CodebrimError, match=r"ran out of memory.*--device cpu"):
        TorchBackend(config.graph, config.initial_weights, "cpu")(np.zeros((1, 64, 64, 3), np.uint8))


def test_other_runtime_errors_propagate(tmp_path, synthetic_dataset, monkeypatch):
    monkeypatch.setattr(YoloNetwork, "forward", partial(raise_error, RuntimeError("shape mismatch")))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        run_training(build_config(build_sections()), synthetic_dataset, tmp_path)


@pytest.mark.parametrize("method", ["extract_features", "apply_head"])
def test_out_of_memory_is_a_user_error_in_classifier_training(tmp_path, run_failing_command, monkeypatch, method):
    for index in range(16):
        write_image(tmp_path / "patches" / ("Positive", "Negative")[index % 2] / f"{index}.jpg", (32, 32), seed=index)
    original_method = getattr(CropNet, method)

    def fail_on_a_batch(net, inputs):
        return raise_error(OUT_OF_MEMORY_ERRORS[0]) if len(inputs) > 2 else original_method(net, inputs)

    monkeypatch.setattr(CropNet, method, fail_on_a_batch)
    assert "ran out of memory" in run_failing_command(
        "classify", "train", tmp_path / "patches", "--out", tmp_path / "classifier"
    )


def test_a_spawned_worker_gives_the_same_weights(tmp_path, synthetic_dataset, monkeypatch):
    config = build_config(build_sections("mosaic=1 hue=.1"))
    expected = run_training(config, synthetic_dataset, tmp_path / "no_workers")[-1].read_bytes()
    monkeypatch.setattr(trainer, "_count_loader_workers", lambda _: 1)
    monkeypatch.setattr(trainer, "DataLoader", partial(trainer.DataLoader, multiprocessing_context="spawn"))
    assert run_training(config, synthetic_dataset, tmp_path / "spawned")[-1].read_bytes() == expected
