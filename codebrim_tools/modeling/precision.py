"""Mixed precision for training, and exact float32 for inference."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from codebrim_tools.system.hardware import cpu_has_bfloat16

_INITIAL_LOSS_SCALE = 2.0**10  # from PyTorch's 2**16, a short run would lose its first steps to overflows
_SCALE_GROWTH_INTERVAL = 200


def select_compute_dtype(device_type: str) -> torch.dtype:
    """bfloat16 where the hardware computes it, float16 on other CUDA devices, else float32."""
    if device_type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device_type == "cpu" and cpu_has_bfloat16() else torch.float32


def create_autocast(device_type: str) -> torch.autocast:
    """An autocast context for `select_compute_dtype`. Training in it requires a `LossScaler`."""
    dtype = select_compute_dtype(device_type)
    if dtype == torch.float32:
        return torch.autocast(device_type, torch.bfloat16, enabled=False)
    return torch.autocast(device_type, dtype)


class LossScaler:
    """Dynamic loss scaling for a fused `optimizer`, without host synchronization. A no-op except in float16."""

    def __init__(self, optimizer: torch.optim.Optimizer, device_type: str) -> None:
        self._optimizer, self._is_enabled = optimizer, select_compute_dtype(device_type) == torch.float16
        self._scaler = torch.amp.GradScaler(
            device_type, _INITIAL_LOSS_SCALE, growth_interval=_SCALE_GROWTH_INTERVAL, enabled=self._is_enabled
        )

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    @contextmanager
    def unscale_gradients(self) -> Iterator[None]:
        """Wraps clipping and the optimizer step. The optimizer skips its update if a gradient has overflowed."""
        if self._is_enabled:
            self._scaler.unscale_(self._optimizer)
            gradients = []
            for group in self._optimizer.param_groups:
                for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                    gradients.append(parameter.grad)
                    # Fused SGD leaves `momentum_buffer` uninitialized if its first step is skipped.
                    if group.get("momentum") and not (state := self._optimizer.state[parameter]):
                        state["momentum_buffer"] = torch.zeros_like(parameter)
            has_overflow = ~torch.nn.utils.get_total_norm(gradients).isfinite()
            self._optimizer.found_inf = has_overflow.float()  # type: ignore[attr-defined]  # read by fused kernels
        yield
        self._scaler.update()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """cuDNN rounds the operands of float32 convolutions to 10 mantissa bits by default."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous_precision
