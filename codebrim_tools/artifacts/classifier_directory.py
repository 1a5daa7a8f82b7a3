"""A classifier's directory. Each of several recipes or folds has a subdirectory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from codebrim_tools.storage.files import read_record
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.summary import summarize_fields

MODEL_FILE = "classifier.safetensors"
RECORD_FILE = "classifier.json"


@dataclass(frozen=True)
class ClassifierOptions:
    """`classify train`'s flags. None takes the recipe's or, on resuming, what the training was started with."""

    recipe: str | None = None  # default, cnn, a, b or c; or a comma-separated list
    model: str | None = None  # a timm backbone for the default recipe
    size: int | None = None
    epochs: int | None = None
    minutes: float | None = None
    batch: int | None = None
    lr: float | None = None
    views: int | None = None
    folds: int | None = None
    split: str | None = None
    limit: int | None = None
    seed: int | None = None  # of the initial weights, the batch order and the augmentation
    split_seed: int | None = None  # of `split`, `folds` and `limit`
    optimizer: str | None = None  # adamw, with cosine decay; adam or sgd, at a constant rate
    augment: str | None = None  # none, turns (flips and rotations), or full (also zoom and lighting)


class ClassifierTrainingRecord(msgspec.Struct, frozen=True, kw_only=True):
    """training.json: what a resumed training must agree with."""

    format: int = 1
    options: ClassifierOptions
    data: str  # a digest of the patches, their labels and their splits


class EpochRecord(msgspec.Struct, frozen=True):
    epoch: int
    loss: float
    accuracy: float
    val_loss: float
    val_accuracy: float
    seconds: float  # since the training began


class ClassifierRecord(msgspec.Struct, frozen=True, kw_only=True):
    """classifier.json. It is written last, so a directory that has it is finished."""

    format: int = 1
    name: str
    recipe: str
    backbone: str
    trainable: int
    device: str
    history: list[EpochRecord]
    kept_epoch: int
    scores: dict[str, Any]  # as `classify eval --json`
    photos: dict[str, list[str]]  # the digests of each split's images, and of their originals

    __repr__ = summarize_fields


def find_classifier_file(path: Path) -> Path:
    """The file of a classifier that is given as its directory or as that file."""
    if not path.is_dir():
        if not path.exists():
            raise CodebrimError(f"{path}: no such classifier; give the --out of `codebrim classify train`")
        return path
    for name in (MODEL_FILE, "verifier.safetensors"):
        if (path / name).exists():
            return path / name
    if subdirectories := sorted(str(file.parent) for file in path.glob(f"*/{MODEL_FILE}")):
        raise CodebrimError(f"{path}: holds several classifiers; name one of {format_name_list(subdirectories)}")
    raise CodebrimError(f"{path}: holds no finished classifier; train one, or continue with --resume")


def read_classifier_record(directory: Path) -> ClassifierRecord | None:
    return read_record(directory / RECORD_FILE, ClassifierRecord) if (directory / RECORD_FILE).exists() else None
