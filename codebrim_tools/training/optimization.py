"""The learning rate schedule, the optimizer step and the resumable state of every trainer."""

import copy
import math
from typing import Any, Generic, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

ModelT = TypeVar("ModelT", bound=nn.Module)

_WARM_UP_FRACTION = 0.03
_DECAY_STEPS = (0.8, 0.9)  # of the run, as in darknet's cfgs


def compute_lr_multiplier(progress: float, initial: float, final: float, schedule: str, warmup: float) -> float:
    """At `progress` in 0..1: a linear rise from `initial` over `warmup`, times the decay of `schedule`."""
    progress = min(progress, 1)
    decays = {
        "cosine": final + (1 - final) / 2 * (1 + math.cos(math.pi * progress)),
        "linear": 1 - (1 - final) * progress,
        "step": 0.1 ** sum(progress >= step for step in _DECAY_STEPS),
        "constant": 1.0,
    }
    return (min(1, initial + progress / warmup) if warmup else 1) * decays[schedule]


def compute_cosine_multiplier(progress: float, initial: float, final: float) -> float:
    return compute_lr_multiplier(progress, initial, final, "cosine", _WARM_UP_FRACTION)


def create_optimizer(
    name: str, groups: list[dict[str, Any]], betas: tuple[float, float], epsilon: float = 1e-8
) -> torch.optim.Optimizer:
    """`name` is adamw, adam or sgd, whose momentum is `betas[0]`. Each of `groups` gives its `weight_decay`."""
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=betas[0], fused=True)
    optimizer_type = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return optimizer_type(groups, betas=(float(betas[0]), float(betas[1])), eps=epsilon, fused=True)


class TrainingState(Generic[ModelT]):
    """A model, its optimizer and its running average, which is the model itself unless `has_average`.

    A parameter group may have the keys `lr_multiplier`, and `first_iteration`, before which it is frozen.
    """

    def __init__(self, model: ModelT, optimizer: torch.optim.Optimizer, has_average: bool = False) -> None:
        self.model, self.optimizer = model, optimizer
        self.average = copy.deepcopy(model) if has_average else model
        self._tensors: list[list[Tensor]] = [[*net.parameters(), *net.buffers()] for net in (self.average, model)]

    def step(self, learning_rate: float, iteration: float = math.inf, max_gradient_norm: float | None = None) -> None:
        """Apply the accumulated gradients, then clear them."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_multiplier", 1.0)
            if iteration < group.get("first_iteration", 0):
                for parameter in group["params"]:
                    parameter.grad = None
        if max_gradient_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), max_gradient_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def update_average(self, iteration: int, span: float = 0.1) -> None:
        """Call after each step, counting from 1. The average covers about the last `span` of the iterations."""
        weight = min(1.0, 4 / span / iteration) if span else 1.0
        if iteration % 4 == 0 or iteration < 100 or weight == 1:
            averages, values = ([tensor for tensor in row if tensor.is_floating_point()] for row in self._tensors)
            torch._foreach_lerp_(averages, values, weight)

    def get_moments(self) -> dict[str, Tensor]:
        """The optimizer's tensors, keyed by `<parameter index>.<name>`."""
        state = self.optimizer.state_dict()["state"]
        return {f"{index}.{key}": value for index, moments in state.items() for key, value in moments.items()}

    def restore_moments(self, moments: dict[str, Tensor]) -> None:
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for name, value in moments.items():
            index, _, key = name.partition(".")
            # A fused optimizer assumes that each moment has the memory layout of its parameter.
            moment = torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value
            state.setdefault(int(index), {})[key] = moment
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def _get_model_tensors(self) -> dict[str, Tensor]:
        rows = self._tensors[:1] if self.average is self.model else self._tensors
        return {f"{row}.{index}": tensor for row, tensors in enumerate(rows) for index, tensor in enumerate(tensors)}

    def serialize(self, iteration: int, elapsed_seconds: float) -> bytes:
        """The content of a safetensors file for `restore`. Its keys are a stored format."""
        tensors = self._get_model_tensors() | {f"adam.{name}": value for name, value in self.get_moments().items()}
        tensors["clock"] = torch.tensor([iteration, elapsed_seconds], dtype=torch.float64)
        return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})

    @torch.no_grad()
    def restore(self, content: bytes) -> tuple[int, float]:
        """Returns the `iteration` and `elapsed_seconds` that were serialized."""
        stored = safetensors.torch.load(content)
        for name, tensor in self._get_model_tensors().items():
            tensor.copy_(stored[name])
        self.restore_moments({name.removeprefix("adam."): stored[name] for name in stored if name.startswith("adam.")})
        return int(stored["clock"][0]), float(stored["clock"][1])
