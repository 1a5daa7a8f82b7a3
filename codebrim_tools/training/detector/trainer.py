"""The built-in training loop."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from codebrim_tools.artifacts.detector_recipe import DetectorRecipe
from codebrim_tools.backends.distributed import ProcessGroup
from codebrim_tools.darknet_cfg.graph import Graph
from codebrim_tools.darknet_cfg.hyperparameters import (
    Hyperparameters,
    LayerUpdate,
    list_unapplied_keys,
    read_hyperparameters,
)
from codebrim_tools.darknet_cfg.schedule import CHECKPOINTS, list_checkpoint_iterations
from codebrim_tools.darknet_cfg.text import Section
from codebrim_tools.darknet_cfg.weights import Weights, encode_weights
from codebrim_tools.modeling.losses import DetectionLoss
from codebrim_tools.modeling.precision import LossScaler, create_autocast
from codebrim_tools.modeling.yolo import YoloNetwork, to_network_input
from codebrim_tools.storage.files import write_file
from codebrim_tools.structures.boxes import Size
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.hardware import report_out_of_memory
from codebrim_tools.system.logging import create_progress_bar, logger
from codebrim_tools.system.parallel import count_cores
from codebrim_tools.training.checkpoint import Checkpoint
from codebrim_tools.training.detector.cfg_transforms import CfgBatches, sample_input_size
from codebrim_tools.training.detector.tensor_batch import TensorBatch, collate_batch
from codebrim_tools.training.detector.transforms import DetectionBatches
from codebrim_tools.training.monitoring import TrainingMonitor
from codebrim_tools.training.optimization import TrainingState, compute_lr_multiplier, create_optimizer

FULL_SIZE_PROGRESS = 0.7  # the fraction of the run after which the input has its full size
_INITIAL_LR_MULTIPLIER = 0.02  # at the start of the warm-up
_RESIZE_INTERVAL = 10  # iterations between input sizes under a cfg's `random`
_LOSS_READ_INTERVAL = 20  # iterations between reads of the losses from a GPU, each of which waits for it
_OUT_OF_MEMORY_ADVICE = "train with a smaller --batch or --size"


@dataclass(frozen=True)
class DetectorTrainingConfig:
    graph: Graph
    initial_weights: Weights
    pretrained: frozenset[int]  # the layers of `initial_weights` that are not random
    batch: int  # over all processes
    learning_rate: float
    iterations: int
    seconds: float | None  # a time limit, which replaces `iterations`
    seed: int
    annotated_classes: tuple[bool, ...] | None = None  # per class, whether the data annotates it; None means all
    sections: list[Section] | None = None  # of a user's cfg, whose hyperparameters apply; None for a generated one
    not_inspected: tuple[int, ...] = ()  # classes that are never reported, so their annotation does not matter
    recipe: DetectorRecipe = field(default_factory=DetectorRecipe)


def _count_frozen_layers(config: DetectorTrainingConfig) -> int:
    """Pretrained layers up to `freeze_stride`: early features are generic, and the most expensive to train."""
    if config.graph.backbone:  # it is one layer, and freezes its own first modules
        return 0
    for index, conv in config.graph.convs.items():
        if index not in config.pretrained or conv.shape[2] * config.recipe.freeze_stride < config.graph.size[0]:
            return index
    return 0


def _get_progressive_size(graph: Graph, start_scale: float, progress: float) -> Size:
    """Early steps learn as much from a smaller input, and cost a fraction."""
    scale = min(1.0, start_scale + (1 - start_scale) * progress / FULL_SIZE_PROGRESS)
    if min(graph.size) < 192 or any(length % 32 for length in graph.size):
        return graph.size
    return round(graph.size[0] * scale / 32) * 32, round(graph.size[1] * scale / 32) * 32


def _get_cfg_input_size(config: DetectorTrainingConfig, cfg: Hyperparameters, iteration: int) -> Size:
    if cfg.max_input_scale == 1:
        return config.graph.size
    rng = np.random.default_rng([config.seed, 2, iteration // _RESIZE_INTERVAL])
    return sample_input_size(config.graph.size, cfg.max_input_scale, cfg.resize_step, rng)


def _disable_opencv_threads(_worker: int) -> None:
    cv2.setNumThreads(0)  # OpenCV's thread pool does not survive a fork


def _count_loader_workers(device: str) -> int:
    return 0 if device == "cpu" else min(12, count_cores() - 1)  # on a CPU the step itself needs every core


def _group_parameters(
    network: YoloNetwork, config: DetectorTrainingConfig, cfg: Hyperparameters | None
) -> list[dict[str, Any]]:
    """The optimizer's parameter groups. Their order indexes the stored moments, so it is independent of `cfg`."""
    parameters_by_kind: dict[tuple[bool, bool], list[tuple[LayerUpdate, Tensor]]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            layer_index = int(name.split(".")[1])
            update = cfg.layer_updates[layer_index] if cfg else LayerUpdate()
            kind = layer_index in config.pretrained, parameter.ndim > 1
            parameters_by_kind.setdefault(kind, []).append((update, parameter))
    groups = []
    for (is_pretrained, is_kernel), entries in parameters_by_kind.items():
        default_multiplier = config.recipe.pretrained_lr if is_pretrained else 1.0
        decay = (cfg.weight_decay if cfg else config.recipe.weight_decay) if is_kernel else 0.0
        for update, group in itertools.groupby(entries, key=lambda entry: entry[0]):
            multiplier = default_multiplier if update.lr_multiplier is None else update.lr_multiplier
            schedule = {"lr_multiplier": multiplier, "first_iteration": update.first_iteration}
            groups.append({"params": [entry[1] for entry in group], "weight_decay": decay, **schedule})
    return groups


class DetectorTrainer:
    def __init__(self, config: DetectorTrainingConfig, device: torch.device, process_group: ProcessGroup) -> None:
        self.device, self.recipe = device, config.recipe
        self.network = YoloNetwork(config.graph, config.initial_weights, _count_frozen_layers(config)).to(device)
        if self.network.backbone and 0 in config.pretrained and self.recipe.freeze_stride:
            self.network.backbone.freeze_layers(self.recipe.freeze_stride)
        self.loss = DetectionLoss(config.graph, config.annotated_classes, self.recipe).to(device)
        self.hyperparameters = cfg = read_hyperparameters(config.sections, config.graph) if config.sections else None
        self.subdivisions = math.ceil(cfg.subdivisions / process_group.size) if cfg else 1
        betas, epsilon = (cfg.betas, cfg.epsilon) if cfg else ((self.recipe.momentum, 0.99), 1e-8)
        groups = _group_parameters(self.network, config, cfg)
        optimizer = create_optimizer(self.recipe.optimizer, groups, betas, epsilon)
        self.state = TrainingState(self.network, optimizer, has_average=True)
        self.scaler = LossScaler(optimizer, device.type)
        self.average = self.state.average
        self.module = DistributedDataParallel(self.network) if process_group.size > 1 else self.network

    def _accumulate_gradients(self, batch: TensorBatch, rows: slice) -> Tensor:
        """Backpropagate the images `rows` of `batch`. Returns their contribution to the batch's loss."""
        pixels, targets, image_classes = batch.copy_to_device(rows, self.device)
        with create_autocast(self.device.type):
            heads = self.module(to_network_input(pixels))
        loss = self.loss(heads, (pixels.shape[2], pixels.shape[1]), targets, image_classes)
        loss = loss * (len(pixels) / len(batch.pixels))
        self.scaler.backward(loss)
        return loss.detach()

    def step(
        self, batch: TensorBatch, learning_rate: float, iteration: int, schedule_iteration: float = math.inf
    ) -> Tensor:
        """One optimizer step, without host synchronization. Layers that the cfg freezes are not updated."""
        chunk_size = math.ceil(len(batch.pixels) / self.subdivisions)
        starts = range(0, len(batch.pixels), chunk_size)
        losses = [self._accumulate_gradients(batch, slice(start, start + chunk_size)) for start in starts]
        with self.scaler.unscale_gradients():
            self.state.step(learning_rate, schedule_iteration, max_gradient_norm=10.0)
        self.state.update_average(iteration, self.recipe.average_span)
        return torch.stack(losses).sum()


def _create_loader(
    batches: DetectionBatches, keys: Iterator[Any], not_inspected: Sequence[int], device: str
) -> DataLoader[Any]:
    worker_count = _count_loader_workers(device)
    batches.cache_limit //= max(worker_count, 1)
    return DataLoader(
        batches,
        None,
        sampler=keys,
        num_workers=worker_count,
        collate_fn=partial(collate_batch, not_inspected=not_inspected),
        pin_memory=device.startswith("cuda"),
        worker_init_fn=_disable_opencv_threads,
    )


def _read_losses(losses: list[Tensor], last_iteration: int, process_group: ProcessGroup) -> list[tuple[int, float]]:
    """The iterations up to `last_iteration` and their `losses`, averaged over the processes. Waits for the device."""
    mean_losses = process_group.compute_mean(torch.stack(losses).tolist())
    points = list(enumerate(mean_losses, last_iteration - len(losses) + 1))
    for iteration, loss in points:
        if not math.isfinite(loss):
            raise CodebrimError(f"the loss became NaN at iteration {iteration}; train again with a lower --lr")
    return points


def iter_checkpoints(
    config: DetectorTrainingConfig,
    samples: Sequence[Sample],
    directory: Path,
    state: bytes | None,
    device: str,
    process_group: ProcessGroup,
    monitor: TrainingMonitor | None = None,
) -> Iterator[Checkpoint]:
    """Train from the initial weights, or resume from `state`. Rank 0 writes and yields checkpoints in `directory`.

    Under `config.seconds` the clock also runs while the caller scores a checkpoint.
    """
    with report_out_of_memory(device, "train a smaller --model, or use another --device"):
        trainer = DetectorTrainer(config, torch.device(device), process_group)
        iteration, elapsed = trainer.state.restore(state) if state else (0, 0.0)
    cfg, recipe = trainer.hyperparameters, config.recipe
    unapplied = config.sections and list_unapplied_keys(config.sections, _count_frozen_layers(config))
    if unapplied and process_group.rank == 0:
        logger.warning("The built-in engine does not apply these cfg keys: %s", ", ".join(unapplied))
    start_time = time.monotonic() - elapsed
    progress = elapsed / config.seconds if config.seconds else iteration / config.iterations
    checkpoint_iterations = list_checkpoint_iterations(config.iterations)

    def iter_keys() -> Iterator[tuple[int, Size, float]]:
        for index in range(iteration, 1 << 40):
            fraction = progress if config.seconds else index / config.iterations
            size = (
                _get_cfg_input_size(config, cfg, index)
                if cfg
                else _get_progressive_size(config.graph, recipe.start_scale, fraction)
            )
            strength = 1.0 if fraction < recipe.mild_after else 0.4
            yield index * process_group.size + process_group.rank, size, strength

    batch_size = config.batch // process_group.size
    batches = DetectionBatches(samples, config.graph.size, config.graph.letterbox, batch_size, config.seed, recipe)
    if cfg:
        batches = CfgBatches(samples, config.graph, batch_size, config.seed, cfg.augmentation)
    loader = _create_loader(batches, iter_keys(), config.not_inspected, device)
    losses: list[tuple[int, float]] = []
    unread_losses: list[Tensor] = []
    learning_rates: dict[int, float] = {}  # of the unread losses, by iteration
    bar_format = "{l_bar}{bar}| {remaining} left{postfix}"
    with create_progress_bar("training", 100, initial=int(100 * progress), bar_format=bar_format) as progress_bar:
        for batch in loader:
            iteration += 1
            torch.manual_seed(config.seed + iteration)  # for dropout
            # Under a time limit, the elapsed fraction of the time is the fraction of `max_batches`.
            schedule_iteration = max(1, progress * cfg.schedule.max_batches) if cfg and config.seconds else iteration
            if cfg:
                learning_rate = cfg.schedule.compute_rate(config.learning_rate, schedule_iteration)
            else:
                schedule = _INITIAL_LR_MULTIPLIER, recipe.final_lr, recipe.schedule, recipe.warmup
                learning_rate = config.learning_rate * compute_lr_multiplier(progress, *schedule)
            learning_rates[iteration] = learning_rate
            with report_out_of_memory(device, _OUT_OF_MEMORY_ADVICE):
                unread_losses.append(trainer.step(batch, learning_rate, iteration, schedule_iteration))
            previous_progress = progress
            (elapsed,) = process_group.compute_mean([time.monotonic() - start_time])
            progress = min(1.0, elapsed / config.seconds if config.seconds else iteration / config.iterations)
            starts_interval = int(progress * CHECKPOINTS) > int(previous_progress * CHECKPOINTS)
            is_checkpoint = starts_interval if config.seconds else iteration in checkpoint_iterations
            if is_checkpoint or device == "cpu" or len(unread_losses) == _LOSS_READ_INTERVAL:
                losses += (points := _read_losses(unread_losses, iteration, process_group))
                metrics = {step: {"train/loss": loss, "train/lr": learning_rates.pop(step)} for step, loss in points}
                if monitor:
                    monitor.report_metrics(metrics)
                unread_losses.clear()
                progress_bar.set_postfix_str(f"iteration {iteration}, loss {losses[-1][1]:.2f}", refresh=False)
            progress_bar.update(int(100 * progress) - progress_bar.n)
            if is_checkpoint:
                if process_group.rank == 0:
                    path = directory / f"{iteration}.weights"
                    write_file(path.with_suffix(".state"), trainer.state.serialize(iteration, elapsed))
                    write_file(path, encode_weights(trainer.average.export_weights(), iteration * config.batch))
                    yield Checkpoint(iteration, path, losses, progress == 1)
                losses = []
            if progress == 1:
                return
