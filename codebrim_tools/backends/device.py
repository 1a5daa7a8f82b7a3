"""Choosing where PyTorch runs."""

import os

import torch

from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger

_MIN_FREE_BYTES = 3 << 30  # to score a checkpoint on a GPU that darknet is using


def _probe_device(name: str) -> str | None:
    """The reason why device `name` cannot run a kernel, or None if it can."""
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, ImportError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0].split(". ")[0][:100] or type(error).__name__
    return None


def select_device(name: str | None = None) -> str:
    """The device `name`, which must work. Without a name: CUDA or MPS if present and working, else the CPU."""
    is_automatic = name in (None, "auto")
    if is_automatic:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    assert name is not None
    if name.isdigit():
        name = f"cuda:{name}"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    cause = _probe_device(name)
    if cause is None:
        return name
    if not is_automatic:
        raise CodebrimError(f"--device {name} cannot be used ({cause}); try cpu, cuda, cuda:N or mps")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # a process on the CPU cannot join the others' NCCL group
        raise CodebrimError(f"{name} cannot be used ({cause}); start one process per working GPU, or pass --device cpu")
    logger.warning("%s cannot be used (%s); using the CPU", name, cause)
    return "cpu"


def select_scoring_device(device: str) -> str:
    """The device for scoring checkpoints while darknet trains: `device`, unless darknet has filled its memory."""
    if device.startswith("cuda") and (_probe_device(device) or torch.cuda.mem_get_info(device)[0] < _MIN_FREE_BYTES):
        return "cpu"
    return device
