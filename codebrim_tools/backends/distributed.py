"""The processes that `torchrun` started, or a single process."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    def compute_mean(self, values: list[float]) -> list[float]:
        """The mean over all processes, so that each takes the same decisions."""
        if self.size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(total)
        return (total / self.size).tolist()

    def gather_objects(self, value: Any) -> list[Any]:
        """Return every process's `value` on rank 0, and an empty list on the other ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size * (self.rank == 0)
        distributed.gather_object(value, values or None)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """Return the `value` of rank 0 on every rank."""
        objects = [value]
        if self.size > 1:
            distributed.broadcast_object_list(objects, device=torch.device("cpu"))
        return objects[0]


@contextmanager
def join_process_group(device: str) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup()
        return
    on_gpu = device.startswith("cuda")
    if on_gpu:
        torch.cuda.set_device(device)
    # The others wait while the first process stages images and scores checkpoints.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(hours=2))
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
        # A process that exits while gloo's threads still free its last tensors aborts, and torchrun then ends the
        # first process before it has scored the final checkpoint. So all wait, and release the model's group.
        distributed.barrier()
        gc.collect()
    finally:
        distributed.destroy_process_group()
