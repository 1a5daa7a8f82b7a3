"""The training loop of each of the segmenter's networks."""

import copy
import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from codebrim_tools.modeling.precision import LossScaler, create_autocast
from codebrim_tools.modeling.segmenter import ContextNetwork, DetailNetwork
from codebrim_tools.storage.files import write_file
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.hardware import report_out_of_memory
from codebrim_tools.system.logging import create_progress_bar
from codebrim_tools.system.parallel import count_cores
from codebrim_tools.training.optimization import TrainingState, compute_cosine_multiplier
from codebrim_tools.training.segmenter.losses import apply_pseudo_labels, compute_mask_loss
from codebrim_tools.training.segmenter.targets import BAG, UNANNOTATED
from codebrim_tools.training.segmenter.views import SegmenterViews

Network = ContextNetwork | DetailNetwork

_REPLAY_SHAPE = (2, 8)  # the steps for each new view, and their batch size
_REPLAY_TOKENS = 16
_REPLAY_BYTES = 3 << 30
_SELF_TRAINING_PROGRESS = 0.3  # from which the detail network's running average labels the pixels inside bags
_CHECKPOINT_SECONDS = 60
_TRANSFORMER_LR_MULTIPLIER, _LAYER_DECAY = 0.06, 0.87
_FINE_TUNING_LR_MULTIPLIER = 0.2


@dataclass(frozen=True)
class NetworkTrainingConfig:
    seconds: float
    device: str
    checkpoint_path: Path
    is_fine_tuning: bool = False  # the initial network is trained, and must keep what the data does not annotate

    @property
    def trains_encoders(self) -> bool:
        """Only on CUDA. Elsewhere the context network's encoders are frozen, and each view is encoded once."""
        return self.device.startswith("cuda")


def _create_optimizer(network: Network) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        multiplier = 1.0
        if name.startswith("encoder.") and isinstance(network, DetailNetwork):
            multiplier = 0.5
        elif name.startswith("encoder."):
            layer = int(name.split(".")[2]) if ".blocks." in name else 11 if name.startswith("encoder.norm") else 0
            multiplier = _TRANSFORMER_LR_MULTIPLIER * _LAYER_DECAY ** (11 - layer)
        groups.setdefault((multiplier, 0.05 * (parameter.ndim > 1)), []).append(parameter)
    parameter_groups = [
        {"params": parameters, "lr_multiplier": multiplier, "weight_decay": decay}
        for (multiplier, decay), parameters in groups.items()
    ]
    return torch.optim.AdamW(parameter_groups, betas=(0.9, 0.99), fused=True)


def _iter_batches(views: SegmenterViews, first_index: int, device: str) -> Iterator[list[Tensor]]:
    """Workers are forked, so that they share the staged images; on a CPU the step itself needs every core."""
    worker_count = min(count_cores() - 1, 12) if device.startswith("cuda") and sys.platform == "linux" else 0
    loader = DataLoader(
        views,
        None,
        sampler=range(first_index, 1 << 30),
        num_workers=worker_count,
        worker_init_fn=lambda _: cv2.setNumThreads(0),
        multiprocessing_context="fork" if worker_count else None,
        pin_memory=bool(worker_count),
    )
    return ([tensor.to(device, non_blocking=True) for tensor in batch] for batch in loader)


def _crop_replayed_view(view: list[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """A random part of a view's feature maps and targets: many small steps teach more than a few large ones."""
    token_count = view[2].shape[-1]
    top, left = np.clip(rng.integers(-3, token_count - _REPLAY_TOKENS + 4, 2), 0, token_count - _REPLAY_TOKENS)
    scales = (tensor.shape[-1] // token_count for tensor in view)
    return [
        tensor[..., top * scale :, left * scale :][..., : _REPLAY_TOKENS * scale, : _REPLAY_TOKENS * scale]
        for tensor, scale in zip(view, scales, strict=True)
    ]


def _replay_views(network: ContextNetwork, batches: Iterator[list[Tensor]], seed: int) -> Iterator[list[Tensor]]:
    """Yield batches of random earlier views, with their three feature maps in place of both images."""
    rng, history = np.random.default_rng(seed), deque[list[Tensor]]()
    for images, _, targets in batches:
        with torch.no_grad():
            history.append([*(feature.half() for feature in network.extract_features(images)), targets])
        if len(history) * sum(tensor.nbytes for tensor in history[0]) > _REPLAY_BYTES:
            history.popleft()
        for indices in rng.integers(len(history), size=_REPLAY_SHAPE):
            rows = [_crop_replayed_view(history[index], rng) for index in indices]
            yield [torch.cat(column) for column in zip(*rows, strict=True)]


def _compute_loss(
    network: Network, teacher: Network | None, batch: list[Tensor], thin_classes: Tensor, config: NetworkTrainingConfig
) -> Tensor:
    *inputs, targets = batch

    def predict(model: Network, images: Tensor) -> Tensor:
        with create_autocast(targets.device.type):
            if isinstance(model, DetailNetwork):
                return model(images).float()
            features = model.extract_features(images) if config.trains_encoders else [x.float() for x in inputs]
            return model.decode_features(features).float()

    outputs, pixel_targets, loss = predict(network, inputs[0]), targets, targets.new_zeros((), dtype=torch.float32)
    if teacher and config.is_fine_tuning:
        teacher_logits = predict(teacher, inputs[1])
        pixel_targets = apply_pseudo_labels(targets, teacher_logits)
        drift = functional.smooth_l1_loss(outputs, teacher_logits, reduction="none")
        loss = (drift * (targets == UNANNOTATED) * (1 + 10 * teacher_logits.sigmoid())).mean()
    elif teacher and len(rows := (targets == BAG).flatten(1).any(1).nonzero()[:, 0]):
        pseudo_labels = apply_pseudo_labels(targets[rows], predict(teacher, inputs[1][rows]))
        pixel_targets = targets.index_copy(0, rows, pseudo_labels.to(targets.dtype))
    return loss + compute_mask_loss(outputs, targets, pixel_targets, thin_classes)


def train_network(network: Network, views: SegmenterViews, config: NetworkTrainingConfig) -> tuple[Network, int]:
    """Train for `config.seconds`, resuming from an intact checkpoint. Returns the average and the iteration count."""
    network.to(config.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    initial_network = copy.deepcopy(network).requires_grad_(False) if config.is_fine_tuning else None
    state = TrainingState(network, _create_optimizer(network), has_average=True)
    scaler = LossScaler(state.optimizer, torch.device(config.device).type)
    state.average.requires_grad_(False)
    iteration, elapsed_seconds = 0, 0.0
    with suppress(FileNotFoundError, SafetensorError):
        iteration, elapsed_seconds = state.restore(config.checkpoint_path.read_bytes())
    batches = _iter_batches(views, iteration, config.device)
    network.train()
    if isinstance(network, ContextNetwork) and not config.trains_encoders:
        network.encoder.eval()
        network.edge_encoder.eval()
        batches = _replay_views(network, batches, views.seed)
    for module in network.modules():
        if config.is_fine_tuning and isinstance(module, nn.BatchNorm2d):
            module.eval()  # the statistics of a few images would change the other classes' outputs
    thin_classes = torch.from_numpy(views.thin_classes[views.class_indices]).to(config.device)
    base_rate = (1e-3 if config.trains_encoders and views.is_context else 2e-3) * (
        _FINE_TUNING_LR_MULTIPLIER if config.is_fine_tuning else 1
    )
    start_time, saved_seconds = time.monotonic() - elapsed_seconds, elapsed_seconds
    with (
        create_progress_bar("training the segmenter", 100) as progress_bar,
        report_out_of_memory(config.device, "train with --device cpu"),
    ):
        while elapsed_seconds < config.seconds:
            iteration, progress = iteration + 1, elapsed_seconds / config.seconds
            is_self_training = not views.is_context and progress >= _SELF_TRAINING_PROGRESS
            if is_self_training and isinstance(network, DetailNetwork) and not config.trains_encoders:
                network.freeze_first_layers()
            teacher = initial_network or (state.average if is_self_training else None)
            loss = _compute_loss(network, teacher, next(batches), thin_classes, config)
            scaler.backward(loss)
            with scaler.unscale_gradients():
                state.step(base_rate * compute_cosine_multiplier(progress, 0.05, 0.02), max_gradient_norm=5.0)
            state.update_average(iteration)
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds >= min(saved_seconds + _CHECKPOINT_SECONDS, config.seconds):
                if not math.isfinite(loss.item()):
                    raise CodebrimError(f"the segmenter's loss became NaN at iteration {iteration}; try another --seed")
                write_file(config.checkpoint_path, state.serialize(iteration, saved_seconds := elapsed_seconds))
            progress_bar.update(int(100 * progress) - progress_bar.n)
    return state.average, iteration
