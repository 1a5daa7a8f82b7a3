"""Training a verifier. Its frozen layers dominate the cost, so their features go into a replay buffer."""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from codebrim_tools.artifacts.crop_model import split_outputs
from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.modeling.recipes import Recipe
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.logging import create_progress_bar
from codebrim_tools.training.classifier.trainer import ClassifierBatch, ClassifierTrainer
from codebrim_tools.training.verifier.examples import VerifierExamples

_CHUNK_SIZE = 32  # crops through the frozen layers at a time; one shape lets the libraries reuse their plans
_STEPS_PER_CHUNK = 2
_BUFFER_BYTES = 2000 << 20
_MIN_REFINEMENT_IOU = 0.25


def _compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Elementwise IoU of boxes (..., 4) that broadcast; 0 if the union is empty."""
    return box_iou(a[..., None, :], b[..., None, :])[..., 0, 0].nan_to_num()


def _compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """`targets` is `VerifierExamples.targets`."""
    class_logits, refined_logits, box_deltas = split_outputs(outputs)
    xyxy, ground_truth, is_annotated = targets[:, :1], targets[:, 1:].nan_to_num(), ~targets[:, 1:, 0].isnan()
    iou = torch.stack([_compute_iou(boxes, ground_truth) for boxes in (xyxy, xyxy + box_deltas.detach())])
    soft_labels = ((iou - 0.3) / 0.4).clamp(0, 1)  # 0.5 at IoU 0.5, the matching threshold
    logits = torch.stack([class_logits, refined_logits])
    class_loss = functional.binary_cross_entropy_with_logits(logits, soft_labels, reduction="none").mean(0)
    box_loss = functional.smooth_l1_loss(xyxy + box_deltas, ground_truth, reduction="none", beta=0.2).mean(2)
    return ((class_loss + box_loss * (iou[0] >= _MIN_REFINEMENT_IOU)) * is_annotated).sum(1).mean()


def _iter_chunks(stream: Iterator[VerifierExamples]) -> Iterator[tuple[Array, Array]]:
    """The crops and targets of `stream`, `_CHUNK_SIZE` at a time."""
    rows = (row for examples in stream for row in zip(examples.crops, examples.targets, strict=True))
    while True:
        crops, targets = zip(*islice(rows, _CHUNK_SIZE), strict=True)
        yield np.stack(crops), np.stack(targets)


def fit_verifier(net: CropNet, recipe: Recipe, stream: Iterator[VerifierExamples], seconds: float) -> int:
    """Train for `seconds`. Returns the number of crops."""
    crop_count = 0

    def iter_batches() -> Iterator[ClassifierBatch]:
        nonlocal crop_count
        start_time, progress = time.monotonic(), 0.0
        with create_progress_bar("verifier", 100, bar_format="{l_bar}{bar}| {remaining} left") as progress_bar:
            for crops, targets in _iter_chunks(stream):
                features = net.extract_features(crops).permute(0, 2, 3, 1)
                if not crop_count:
                    capacity = _BUFFER_BYTES // (2 * features.numel()) * _CHUNK_SIZE
                    feature_buffer = features.new_empty((capacity, *features.shape[1:]), dtype=torch.bfloat16)
                    target_buffer = torch.empty((capacity, *targets.shape[1:]), device=net.device)
                span = slice(crop_count % capacity, crop_count % capacity + _CHUNK_SIZE)
                feature_buffer[span], target_buffer[span] = features, torch.from_numpy(targets)
                crop_count += _CHUNK_SIZE
                for _ in range(_STEPS_PER_CHUNK):
                    rows = torch.randint(min(crop_count, capacity), (recipe.batch_size,))
                    inputs = feature_buffer[rows].permute(0, 3, 1, 2).to(features.dtype)
                    yield ClassifierBatch(inputs, target_buffer[rows], progress)
                progress = (time.monotonic() - start_time) / seconds
                if progress >= 1:
                    return
                progress_bar.update(int(100 * progress) - progress_bar.n)

    ClassifierTrainer(net, recipe, _compute_loss).train_batches(iter_batches())
    return crop_count
