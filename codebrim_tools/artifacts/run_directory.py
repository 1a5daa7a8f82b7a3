"""The run directory. `run.json` is the one record of what a run has achieved; the other files follow from it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from codebrim_tools.artifacts.crop_model import VerifierOptions
from codebrim_tools.artifacts.detector_recipe import RecipeValues
from codebrim_tools.storage.files import decode_json, format_json, read_record, write_file
from codebrim_tools.storage.sources import DirectorySource, FileRef
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import SPLITS, Dataset, OriginalImage, Sample
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.summary import summarize_fields

if TYPE_CHECKING:
    import pandas

FORMAT = 1
LOSS_COLUMNS = {"iteration": int, "loss": float}
MIN_BOX_COUNT = 5  # a class with fewer training boxes is not inspected


class RunSettings(msgspec.Struct, frozen=True):
    """Training options with every default filled in."""

    engine: str
    model: str
    size: int | None  # None: a user's cfg keeps its own
    iterations: int | None
    minutes: float | None
    weights: str | None
    batch: int
    lr: float
    seed: int
    split: str | None
    gpus: str | None
    keep_checkpoints: bool = False
    split_seed: int | None = None  # None in a run whose split was drawn with `seed`
    epochs: float | None = None  # from which `iterations` was derived
    fold: str | None = None
    recipe: RecipeValues = {}  # the fields of `DetectorRecipe` that apply; an absent one has its default

    def get_split_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed


class ScoredCheckpoint(msgspec.Struct, frozen=True):
    """A checkpoint, scored on `val`."""

    iteration: int
    loss: float | None
    map: float
    ap: list[float | None]
    thresholds: list[float]
    weights_digest: str | None = None
    state_digest: str | None = None  # of the built-in engine's optimizer state


def get_best_checkpoint(history: list[ScoredCheckpoint]) -> ScoredCheckpoint:
    return max(history, key=lambda scored: (scored.map, scored.iteration))


def count_scored_boxes(dataset: Dataset) -> Array:
    """(C,): the boxes of each class that are neither difficult nor crowd."""
    counts = (s.annotations.labels[~(s.annotations.difficult | s.annotations.crowd)].sum(0) for s in dataset.samples)
    return sum(counts, np.zeros(len(dataset.classes), int))


class DataSummary(msgspec.Struct, frozen=True):
    """What inference and evaluation need of a run's data. It holds no image name and no annotation."""

    digests: dict[str, list[str]]  # per split: of the files, of their originals, and of a base model's images
    trained_size: int = msgspec.field(name="trained_side")  # 75th percentile of the longer side, in original pixels
    duplicates: dict[str, list[str]] = {}  # per split: the digests of the images that were excluded as duplicates


class FineTuning(msgspec.Struct, frozen=True):
    """What a fine-tuned run retains of its base model."""

    data_classes: list[str]  # the classes that the run's data annotates
    retained_thresholds: dict[str, float]  # the base model's, for its classes with too few boxes in that data


class RunRecord(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    state: str = "training"  # then "finished" or "failed"
    settings: RunSettings
    classes: list[str]
    not_inspected: list[str]  # classes with too few training boxes
    cfg_digest: str | None  # of a user's cfg
    pretrained_layers: list[int]
    device: str
    versions: dict[str, str]
    history: list[ScoredCheckpoint] = []
    data: DataSummary | None = None  # None: only photos.json has it
    fine_tuning: FineTuning | None = None
    requested_recipe: RecipeValues = {}  # the part of `settings.recipe` that was given, for a run that starts again
    verifier_options: VerifierOptions = VerifierOptions()  # the latest request
    applied_verifier_options: VerifierOptions = VerifierOptions()  # those of the stored verifier
    segmenter_minutes: float | None = None  # the latest request
    applied_segmenter_minutes: float | None = None  # of the stored segmenter, once its training has ended

    __repr__ = summarize_fields

    @property
    def best(self) -> ScoredCheckpoint:
        return get_best_checkpoint(self.history)

    def get_not_inspected_indices(self) -> tuple[int, ...]:
        return tuple(index for index, name in enumerate(self.classes) if name in self.not_inspected)

    def get_retained_thresholds(self, val: Dataset) -> dict[int, float]:
        """By class index, the base model's thresholds of the retained classes that `val` is too small to tune."""
        thresholds = self.fine_tuning.retained_thresholds if self.fine_tuning else {}
        is_rare = count_scored_boxes(val) < MIN_BOX_COUNT
        return {i: thresholds[name] for i, name in enumerate(self.classes) if name in thresholds and is_rare[i]}

    def apply_retained_thresholds(self, thresholds: list[float], val: Dataset) -> list[float]:
        retained = self.get_retained_thresholds(val)
        return [retained.get(index, threshold) for index, threshold in enumerate(thresholds)]


class StoredImage(msgspec.Struct, frozen=True):
    """An image of the run's data. Boxes are in pixels of the upright original, whose bytes have `digest`."""

    name: str
    file: str  # the staged copy, below data/
    digest: str
    split: str
    size: tuple[int, int]
    boxes: list[tuple[float, float, float, float]]
    labels: list[list[int]]
    difficult: list[bool]
    crowd: list[bool]
    original: OriginalImage | None = None  # of an image that `convert` derived
    is_replayed: bool = False  # it comes from the base model's data
    annotated_classes: list[int] | None = None  # the indices of those whose absence is known; None for all

    @property
    def digests(self) -> set[str]:
        return {self.digest, self.original.digest} if self.original else {self.digest}

    @classmethod
    def from_sample(cls, sample: Sample, file: str, digest: str) -> "StoredImage":
        annotations = sample.annotations
        boxes = [(x1, y1, x2, y2) for x1, y1, x2, y2 in annotations.xyxy.tolist()]
        labels = [np.flatnonzero(row).tolist() for row in annotations.labels]
        flags = annotations.difficult.tolist(), annotations.crowd.tolist()
        is_annotated = annotations.get_annotated_classes()
        annotated_classes = None if is_annotated.all() else np.flatnonzero(is_annotated).tolist()
        identity = sample.name, file, digest, sample.split or "", sample.size
        return cls(*identity, boxes, labels, *flags, sample.original, annotated_classes=annotated_classes)

    def to_sample(self, image: FileRef | None, class_count: int) -> Sample:
        labels = np.zeros((len(self.boxes), class_count), bool)
        for row, class_indices in zip(labels, self.labels, strict=True):
            row[class_indices] = True
        flags = np.array(self.difficult, bool), np.array(self.crowd, bool)
        annotations = Annotations(np.reshape(self.boxes, (-1, 4)), labels, *flags, np.full(len(labels), np.nan))
        if self.annotated_classes is not None:
            annotations = replace(annotations, annotated_classes=np.isin(range(class_count), self.annotated_classes))
        return Sample(self.name, image, self.size, annotations, self.split, original=self.original)


def summarize_images(images: list[StoredImage]) -> DataSummary:
    """The scale is that of the run's training images, without the replayed ones."""
    training_images = [image for image in images if image.split == "train" and not image.is_replayed]
    sizes = sorted(max((image.original or image).size) for image in training_images)
    digests = {
        split: sorted({digest for image in images if image.split == split for digest in image.digests})
        for split in SPLITS
    }
    return DataSummary(digests, sizes[len(sizes) * 3 // 4])


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights, self.tuning = path / "model.weights", path / "tuning.json"
        self.checkpoints, self.data = path / "checkpoints", path / "data"
        self.verifier = path / "verifier.safetensors"
        # A copy of the base model's verifier, until it has been fitted to the fine-tuned detector.
        self.base_verifier = path / "base_verifier.safetensors"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def read_record(self) -> RunRecord:
        if not self.exists():
            raise CodebrimError(f"{self.path}: not a run directory (no run.json); give the --out of `codebrim train`")
        return read_record(self.path / "run.json", RunRecord, FORMAT)

    def write_record(self, record: RunRecord) -> None:
        write_file(self.path / "run.json", format_json(record))

    def read_losses(self) -> "pandas.DataFrame":
        """The points of loss.csv; none if it is missing or damaged, since it only feeds a chart."""
        import pandas

        with suppress(FileNotFoundError, ValueError):
            return pandas.read_csv(self.path / "loss.csv", usecols=[*LOSS_COLUMNS], dtype=LOSS_COLUMNS)
        return pandas.DataFrame(columns=[*LOSS_COLUMNS])

    def read_images(self) -> list[StoredImage]:
        path = self.path / "photos.json"
        try:
            return decode_json(path.read_bytes(), list[StoredImage])
        except (OSError, msgspec.DecodeError) as error:
            raise CodebrimError(f"{path}: missing or damaged ({error}); restore it from a copy") from error

    def read_data_summary(self) -> DataSummary:
        return self.read_record().data or summarize_images(self.read_images())

    def read_digests(self, split: str) -> set[str]:
        """See `DataSummary.digests`. An excluded duplicate counts for the split that it duplicates."""
        return set(self.read_data_summary().digests.get(split, ()))

    def read_trained_size(self) -> int:
        return self.read_data_summary().trained_size

    def write_images(self, images: list[StoredImage]) -> None:
        write_file(self.path / "photos.json", msgspec.json.encode(images))

    def read_dataset(self) -> Dataset:
        """The run's data, with its staged copies as images."""
        classes, source = tuple(self.read_record().classes), DirectorySource(self.data)
        if not self.data.is_dir():
            raise CodebrimError(f"{self.data}: the run's images were removed; `codebrim train --resume` puts them back")
        samples = [image.to_sample(FileRef(source, image.file), len(classes)) for image in self.read_images()]
        return Dataset(classes, samples)


def find_run(path: Path) -> RunDirectory | None:
    """The run whose directory is `path`, or that wrote the weights file `path`."""
    if path.is_dir():
        return RunDirectory(path)
    if path.parent.name == "checkpoints" and path.suffix == ".weights":
        run = RunDirectory(path.parent.parent)
    elif path.name in ("model.weights", "last.weights"):
        run = RunDirectory(path.parent)
    else:
        return None
    return run if run.exists() else None
