import pytest
import safetensors.torch
import torch
from torch import nn

from codebrim_tools.training.optimization import TrainingState, compute_cosine_multiplier


def create_state(has_average):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
    groups = [{"params": model[0].parameters(), "lr_multiplier": 0.5}, {"params": model[1].parameters()}]
    return TrainingState(model, torch.optim.AdamW(groups, fused=True), has_average)


def run_steps(state, iterations):
    for iteration in iterations:
        inputs = torch.rand(2, 2, 5, 5, generator=torch.Generator().manual_seed(iteration))
        state.model(inputs).exp().mean().backward()
        state.step(0.01)
        state.update_average(iteration)


@pytest.mark.parametrize("has_average", [True, False])
def test_a_restored_state_continues_identically(has_average):
    expected, resumed = create_state(has_average), create_state(has_average)
    run_steps(expected, range(41, 45))
    assert resumed.restore(expected.serialize(44, 1.5)) == (44, 1.5)
    for state in (expected, resumed):
        run_steps(state, range(45, 48))
    assert resumed.serialize(47, 0) == expected.serialize(47, 0)
    assert torch.equal(resumed.average[0].weight, resumed.model[0].weight) != has_average
    assert [group["lr"] for group in resumed.optimizer.param_groups] == [0.005, 0.01]


def test_the_stored_keys():
    state = create_state(True)
    run_steps(state, [1])
    assert safetensors.torch.load(state.serialize(1, 0)).keys() == {
        *(f"{row}.{index}" for row in range(2) for index in range(7)),
        *(f"adam.{index}.{key}" for index in range(4) for key in ("step", "exp_avg", "exp_avg_sq")),
        "clock",
    }


def test_the_schedule_warms_up_then_decays():
    multipliers = [compute_cosine_multiplier(progress, 0.05, 0.2) for progress in (0, 0.5, 1, 1.5)]
    assert multipliers == pytest.approx([0.05, 0.6, 0.2, 0.2])
