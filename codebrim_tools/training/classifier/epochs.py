"""Training a classifier, epoch by epoch, so that it can resume after a kill."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from codebrim_tools.artifacts.classifier_directory import EpochRecord
from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.modeling.recipes import Recipe
from codebrim_tools.storage.files import decode_json, write_file
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.hardware import report_out_of_memory
from codebrim_tools.system.logging import create_progress_bar, logger
from codebrim_tools.training.classifier.trainer import OUT_OF_MEMORY_ADVICE, ClassifierBatch, ClassifierTrainer
from codebrim_tools.training.classifier.views import PatchViews
from codebrim_tools.training.monitoring import TrainingCallback, TrainingMonitor

_MAX_SAVE_FRACTION = 0.05  # of the training time, for checkpoints: VGG16's are over a gigabyte
_BYTES_PER_SECOND = 5e8


@dataclass(frozen=True)
class ClassifierTrainingConfig:
    recipe: Recipe
    train: PatchViews
    val: PatchViews
    labels: Array  # (N, C) for every row of the views' pixels
    multi_label: bool
    seconds: float | None  # the time limit
    seed: int
    checkpoint: Path
    callback: TrainingCallback | None = None


class _EpochMetrics:
    """Accumulates the loss and the accuracy over batches."""

    def __init__(self, multi_label: bool) -> None:
        self.multi_label, self.sums = multi_label, np.zeros(3)
        self.loss: Callable[..., Tensor] = binary_cross_entropy_with_logits if multi_label else cross_entropy

    def update(self, logits: Tensor, targets: Tensor) -> None:
        correct = ((logits >= 0) == targets).all(1) if self.multi_label else logits.argmax(1) == targets.argmax(1)
        self.sums += self.loss(logits, targets).item() * len(logits), correct.sum().item(), len(logits)

    def pop_means(self) -> tuple[float, float]:
        """The mean loss and the accuracy since the last call."""
        (loss, correct_count, count), self.sums = self.sums.tolist(), np.zeros(3)
        return loss / count, correct_count / count


def select_best_epoch(history: list[EpochRecord], recipe: Recipe) -> EpochRecord:
    """The last epoch if the learning rate decays to 0, else the best on `val`."""
    return history[-1] if recipe.optimizer == "adamw" else max(history, key=lambda e: (e.val_accuracy, -e.val_loss))


def _save_checkpoint(path: Path, history: list[EpochRecord], **groups: dict[str, Tensor]) -> None:
    tensors = {f"{key}/{name}": value.cpu().contiguous() for key in groups for name, value in groups[key].items()}
    write_file(path, safetensors.torch.save(tensors, {"history": msgspec.json.encode(history).decode()}))


def _restore_checkpoint(path: Path, trainer: ClassifierTrainer) -> tuple[list[EpochRecord], dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = {"weights": {}, "moments": {}, "best": {}}
    with safetensors.safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 - not a mapping
            group, _, name = key.partition("/")
            groups[group][name] = file.get_tensor(key)
        history = decode_json(file.metadata()["history"], list[EpochRecord])
    trainer.restore(groups["weights"], groups["moments"])
    logger.info("Resuming after epoch %d", len(history))
    return history, groups["best"]


def fit_classifier(net: CropNet, config: ClassifierTrainingConfig) -> list[EpochRecord]:
    """Leaves `net` with the weights of the epoch that `select_best_epoch` returns."""
    recipe, metrics = config.recipe, _EpochMetrics(config.multi_label)
    trainer = ClassifierTrainer(net, recipe, metrics.loss)
    history, best = _restore_checkpoint(config.checkpoint, trainer) if config.checkpoint.exists() else ([], {})
    monitor, save_time = TrainingMonitor(config.checkpoint.parent, len(history), config.callback), time.monotonic()
    start_time = save_time - (history[-1].seconds if history else config.train.seconds + config.val.seconds)

    def get_progress(epochs: float) -> float:
        return max(epochs / (recipe.epochs or np.inf), (time.monotonic() - start_time) / (config.seconds or np.inf))

    def iter_batches(views: PatchViews, order: Array, epoch: int, training: bool) -> Iterator[ClassifierBatch]:
        chunks = np.array_split(order, -(-len(order) // recipe.batch_size))  # BatchNorm needs 2 or more patches
        with create_progress_bar(f"epoch {epoch + 1}", len(chunks)) as progress_bar:
            for index, indices in enumerate(chunks):
                progress = get_progress(epoch + index / len(chunks))
                if training and index and progress >= 1:
                    return
                targets = net.to_tensor(config.labels[views.rows[indices]]).float()
                yield ClassifierBatch(views.get_features(net, indices, epoch), targets, progress)
                progress_bar.update()

    for epoch in itertools.count(len(history)):
        if epoch and get_progress(epoch) >= 1:
            break
        torch.manual_seed(config.seed + epoch)  # for dropout
        order = np.random.default_rng([config.seed, epoch]).permutation(len(config.train))
        trainer.train_batches(iter_batches(config.train, order, epoch, training=True), metrics.update)
        train_means = metrics.pop_means()
        with torch.no_grad(), report_out_of_memory(net.device, OUT_OF_MEMORY_ADVICE):
            for batch in iter_batches(config.val, np.arange(len(config.val)), epoch, training=False):
                metrics.update(net.apply_head(batch.features), batch.targets)
        record = EpochRecord(epoch + 1, *train_means, *metrics.pop_means(), time.monotonic() - start_time)
        history.append(record)
        logger.info("Epoch %d: loss %.3f, val accuracy %.2f%%", record.epoch, record.loss, 100 * record.val_accuracy)
        if select_best_epoch(history, recipe) is record:
            best = {name: tensor.clone() for name, tensor in trainer.get_trainable_weights().items()}
        write_seconds = 4 * sum(tensor.nbytes for tensor in best.values()) / _BYTES_PER_SECOND
        if get_progress(epoch + 1) < 1 and (time.monotonic() - save_time) * _MAX_SAVE_FRACTION > write_seconds:
            groups = {"weights": trainer.get_trainable_weights(), "moments": trainer.get_moments(), "best": best}
            _save_checkpoint(config.checkpoint, history, **groups)
            save_time = time.monotonic()
        train_metrics = {"train/loss": record.loss, "train/accuracy": record.accuracy}
        monitor.report_metrics(
            {record.epoch: train_metrics | {"val/loss": record.val_loss, "val/accuracy": record.val_accuracy}}
        )
    net.load_state_dict(best, strict=False)
    return history
