"""A training step never reads a tensor's values on the host, and scales its loss in float16."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from training_jobs import build_config, build_sections

from codebrim_tools.backends.distributed import ProcessGroup
from codebrim_tools.modeling import precision
from codebrim_tools.training.detector.tensor_batch import collate_batch
from codebrim_tools.training.detector.trainer import DetectorTrainer
from codebrim_tools.training.detector.transforms import DetectionBatch
from codebrim_tools.training.optimization import TrainingState


class SynchronizationRecorder(TorchDispatchMode):
    """Records the operators that wait for a GPU: reads of values, value-dependent shapes, and copies of host data."""

    def __init__(self):
        super().__init__()
        self.operators, self.operator_count = [], 0

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        self.operator_count += 1
        is_synchronizing = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_, torch.ops.aten.index_put):
            is_synchronizing = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if is_synchronizing or operator.overloadpacket == torch.ops.aten.lift_fresh:
            self.operators.append(str(operator))
        return operator(*arguments, **keywords or {})


@pytest.fixture
def float16(monkeypatch):
    monkeypatch.setattr(precision, "select_compute_dtype", lambda _: torch.float16)


def test_the_recorder_detects_each_kind_of_synchronization():
    values = torch.ones(3)
    with SynchronizationRecorder() as recorder:
        _ = values.sum().item(), values.nonzero(), values[values > 0], torch.tensor([1.0]), values + 1
    assert len(recorder.operators) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("is_fully_annotated", [True, False])
def test_a_training_step_has_no_host_synchronization(monkeypatch, dtype, is_fully_annotated):
    monkeypatch.setattr(precision, "select_compute_dtype", lambda _: dtype)
    config = build_config(build_sections("subdivisions=2"))
    trainer, labels = DetectorTrainer(config, torch.device("cpu"), ProcessGroup()), np.eye(5, dtype=np.float32)
    targets = [(np.full((count, 4), 20, np.float32), labels[:count]) for count in (2, 0, 1, 3)]
    pixels = np.random.default_rng(0).integers(0, 255, (4, 32, 32, 3), np.uint8)
    batch = collate_batch(DetectionBatch(pixels, targets, labels[:4].astype(bool) | is_fully_annotated))
    trainer.step(batch, 0.001, 1)  # creates the grids and the optimizer's moments
    with SynchronizationRecorder() as recorder:
        loss = trainer.step(batch, 0.001, 2)
    assert recorder.operators == [] and recorder.operator_count > 100 and loss.isfinite()


def run_scaled_step(state, scaler, gradient):
    """One step whose float16 activation has the gradient `gradient`."""
    scaler.backward(state.model.weight.half().float().sum() * gradient)
    with scaler.unscale_gradients():
        state.step(1.0, max_gradient_norm=10.0)
    return state.model.weight.item()


def create_state(optimizer_class, **keywords):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = optimizer_class(model.parameters(), fused=True, **keywords)
    return TrainingState(model, optimizer), precision.LossScaler(optimizer, "cpu")


def test_scaling_keeps_a_gradient_that_underflows_in_float16(float16):
    assert run_scaled_step(*create_state(torch.optim.SGD), gradient=2.0**-27) == -(2.0**-27)


@pytest.mark.parametrize(
    ("optimizer_class", "keywords"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9})]
)
def test_an_overflow_skips_the_step_and_halves_the_scale(float16, optimizer_class, keywords):
    state, scaler = create_state(optimizer_class, **keywords)
    assert run_scaled_step(state, scaler, gradient=100) == 0
    assert run_scaled_step(state, scaler, gradient=100) == pytest.approx(-10 if keywords else -1)


@pytest.mark.parametrize(("has_bfloat16", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_cuda_without_bfloat16_computes_in_float16(monkeypatch, has_bfloat16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert precision.select_compute_dtype("cuda") == expected
