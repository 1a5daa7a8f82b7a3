"""When and on what the segmenter is trained: as the last stage of a run, or as a model of its own."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.artifacts.segmenter_model import SEGMENTER_FILE, SegmenterFile, resolve_model_path
from codebrim_tools.inference.loading import load_model
from codebrim_tools.inference.options import InferenceOptions
from codebrim_tools.storage.files import compute_digest, format_json, read_record, write_file
from codebrim_tools.storage.output_directory import lock_output_directory, validate_output_directory
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.training import datasets as training_data
from codebrim_tools.training.detector.staging import split_original_images
from codebrim_tools.training.options import TrainOptions, merge_stored_options

DEFAULT_MINUTES = 10.0
RECORD_FILE = "segmenter.json"


class SegmenterSettings(msgspec.Struct, frozen=True):
    """The `TrainOptions` that apply to a segmenter without a detector."""

    minutes: float
    weights: str | None
    seed: int
    split: str | None
    split_seed: int


class SegmenterRecord(msgspec.Struct, kw_only=True):
    """What --resume needs of a model that has only a segmenter."""

    format: int = 1
    state: str = "training"  # then "finished"
    settings: SegmenterSettings
    data_digest: str  # of the names, source splits and labels


def find_base_segmenter(weights: str | None) -> SegmenterFile | None:
    return None if weights in (None, "none") else SegmenterFile.find(resolve_model_path(weights or ""))


def is_segmenter_only(weights: str | None) -> bool:
    """Whether --weights names a model that has a segmenter and no detector."""
    base = find_base_segmenter(weights)
    return base is not None and not RunDirectory(base.path.parent).exists()


def _train_segmenter(directory: Path, datasets: Mapping[str, Dataset], **keywords: Any) -> None:
    from codebrim_tools.training.segmenter.stage import train_segmenter  # its libraries are slow to import

    train_segmenter(directory, datasets, **keywords)


def _split_datasets(
    datasets: Mapping[str, Dataset], split: str | None, seed: int, base_digests: Mapping[str, Collection[str]]
) -> dict[str, Dataset]:
    merged = split_original_images(training_data.merge_datasets(datasets), split, seed, base_digests)
    return training_data.apply_splits(datasets, merged)


def _compute_data_digest(datasets: Mapping[str, Dataset]) -> str:
    rows = [
        (
            dataset.classes,
            sample.name,
            sample.split,
            sample.annotations.xyxy.tolist(),
            sample.annotations.labels.tolist(),
        )
        for dataset in datasets.values()
        for sample in dataset.samples
    ]
    return compute_digest(repr(rows).encode())


def _refuse_detector_options(options: TrainOptions) -> None:
    names = {field.name for field in fields(options)} - {*SegmenterSettings.__struct_fields__, "device"}
    if flags := [
        f"--{name.replace('_', '-')}" for name in sorted(names) if getattr(options, name) not in (None, False)
    ]:
        raise CodebrimError(
            f"{', '.join(flags)}: only for a detector, and this trains only a segmenter (its --weights have no "
            "detector, or DATA has only cells); omit that, and set the duration with --minutes"
        )


def _read_resumable_record(directory: Path, resume: bool) -> SegmenterRecord | None:
    validate_output_directory(directory, record=RECORD_FILE, fix="name a new directory for the model")
    if not (directory / RECORD_FILE).exists():
        return None
    if not resume:
        raise CodebrimError(f"{directory}: is a run already, and is never overwritten; add --resume, or change --out")
    return read_record(directory / RECORD_FILE, SegmenterRecord, 1)


def train_standalone_segmenter(
    directory: Path, datasets: Mapping[str, Dataset], options: TrainOptions, resume: bool
) -> dict[str, Dataset]:
    """Train only a segmenter into `directory`. Returns `datasets` with their splits."""
    _refuse_detector_options(options)
    if record := _read_resumable_record(directory, resume):
        options = merge_stored_options(options, msgspec.structs.asdict(record.settings))
    minutes, seed, split_seed = options.minutes or DEFAULT_MINUTES, options.seed or 0, options.split_seed or 0
    is_finished, base = record and record.state == "finished", find_base_segmenter(options.weights)
    if options.weights and not base and not is_finished:
        raise CodebrimError(f"--weights {options.weights}: has no {SEGMENTER_FILE}; give `starter`, or omit --weights")
    data_digest = _compute_data_digest(datasets)
    if record and record.data_digest != data_digest:
        raise CodebrimError("cannot resume: images, labels or splits have changed; undo that, or change --out")
    datasets = _split_datasets(datasets, options.split, split_seed, base.metadata.digests if base else {})
    if is_finished and SegmenterFile.find(directory):
        return datasets
    settings = SegmenterSettings(minutes, options.weights, seed, options.split, split_seed)
    with lock_output_directory(directory):
        if _read_resumable_record(directory, resume) != record:
            raise CodebrimError(f"{directory}: another process has worked on this run meanwhile; try again")
        record = SegmenterRecord(settings=settings, data_digest=data_digest)
        write_file(directory / RECORD_FILE, format_json(record))
        _train_segmenter(directory, datasets, minutes=minutes, device=options.device, seed=seed, base=base)
        record.state = "finished"
        write_file(directory / RECORD_FILE, format_json(record))
    return datasets


def apply_run_splits(run: RunDirectory, datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """`datasets` in the classes and splits of `run`. Cell datasets, which the detector has not seen, are split here."""
    record = run.read_record()
    stored = [image.to_sample(None, len(record.classes)) for image in run.read_images() if not image.is_replayed]
    detector_datasets = training_data.select_detector_datasets(datasets)
    result = training_data.apply_splits(detector_datasets, Dataset(tuple(record.classes), stored))
    if cell_datasets := {name: dataset for name, dataset in datasets.items() if name not in result}:
        settings, base = record.settings, find_base_segmenter(record.settings.weights)
        base_digests = base.metadata.digests if base else {}
        result |= _split_datasets(cell_datasets, settings.split, settings.get_split_seed(), base_digests)
    return training_data.align_classes(result, record.classes)


def update_segmenter_stage(
    run: RunDirectory, datasets: Mapping[str, Dataset], default_minutes: float, device: str | None
) -> None:
    """Train the segmenter of the finished `run`, unless it has one for the requested minutes."""
    with lock_output_directory(run.path):
        record = run.read_record()
        minutes = record.segmenter_minutes or default_minutes
        if record.applied_segmenter_minutes == minutes and SegmenterFile.find(run.path):
            return
        for name in ("report.html", "metrics.json"):
            (run.path / name).unlink(missing_ok=True)
        base, seed = find_base_segmenter(record.settings.weights), record.settings.seed
        detector = load_model(run.path, InferenceOptions(segment=False, device=device))
        _train_segmenter(run.path, datasets, minutes=minutes, device=device, seed=seed, base=base, detector=detector)
        record.applied_segmenter_minutes = minutes
        run.write_record(record)
