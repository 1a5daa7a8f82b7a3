"""A training batch as a few tensors, which loader workers pass through shared, then pinned memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from codebrim_tools.modeling.losses import PaddedTargets, pad_targets
from codebrim_tools.training.detector.transforms import DetectionBatch


class TensorBatch(NamedTuple):
    pixels: Tensor  # (B, H, W, 3) uint8
    targets: PaddedTargets
    image_classes: Tensor | None  # (B, C) bool; None if every image annotates every class

    def copy_to_device(self, rows: slice, device: torch.device) -> "TensorBatch":
        """The images `rows`. From pinned memory, the copies are asynchronous."""

        def copy_rows(tensor: Tensor) -> Tensor:
            return tensor[rows].to(device, non_blocking=device.type != "mps")  # MPS does not keep the source alive

        image_classes = None if self.image_classes is None else copy_rows(self.image_classes)
        return TensorBatch(copy_rows(self.pixels), PaddedTargets(*map(copy_rows, self.targets)), image_classes)


def collate_batch(batch: DetectionBatch, not_inspected: Sequence[int] = ()) -> TensorBatch:
    """The classes `not_inspected` count as annotated."""
    is_annotated = torch.tensor(batch.annotated_classes)
    is_annotated[:, list(not_inspected)] = True
    targets = pad_targets([(torch.as_tensor(cxcywh), torch.as_tensor(labels)) for cxcywh, labels in batch.targets])
    return TensorBatch(torch.from_numpy(batch.pixels), targets, None if is_annotated.all() else is_annotated)
