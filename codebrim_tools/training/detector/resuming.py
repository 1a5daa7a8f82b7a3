"""Continuing a run that has a checkpoint: its data must be unchanged, and its settings follow accepted options."""

from dataclasses import replace
from pathlib import Path

import msgspec

from codebrim_tools.artifacts.run_directory import RunDirectory, RunRecord, StoredImage
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.text import Section
from codebrim_tools.inference.detector import get_working_size
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.training.detector import plan, staging
from codebrim_tools.training.detector.fine_tuning import locate_replayed_images, remove_additions
from codebrim_tools.training.detector.folds import assign_fold
from codebrim_tools.training.detector.staging import StagedDataset
from codebrim_tools.training.options import TrainOptions


def restage_data(dataset: Dataset, record: RunRecord, images: list[StoredImage], max_image_size: int) -> StagedDataset:
    """Stage `dataset` for a run that has begun with `images`. The result lacks the replayed images."""
    data_classes = record.fine_tuning.data_classes if record.fine_tuning else record.classes
    if list(dataset.classes) != data_classes:
        raise CodebrimError(f"the classes were {', '.join(data_classes)}, and are now {', '.join(dataset.classes)}")
    settings, images = record.settings, [image for image in images if not image.is_replayed]
    base_digests = record.data.digests if record.data and record.fine_tuning else None  # they include the base model's
    # A run without `split_seed` has scored checkpoints on its val duplicates, and later scores must be comparable.
    keep_val_duplicates = settings.split_seed is None
    split, split_seed = settings.split, settings.get_split_seed()
    dataset = assign_fold(dataset, settings.fold, split_seed)
    staged = staging.stage_dataset(dataset, max_image_size, split, split_seed, base_digests, keep_val_duplicates)
    excluded_names = {image.name for image, _ in staged.duplicates}
    images = [image for image in images if image.name not in excluded_names]
    previous_images = remove_additions(images, record.classes, data_classes)
    if difference := staging.describe_data_difference(previous_images, staged.images):
        raise CodebrimError(difference)
    # Stored labels include the pseudo-labels.
    stored = {image.name: image for image in images}
    images = [msgspec.structs.replace(stored[new.name], file=new.file, original=new.original) for new in staged.images]
    pairs = zip(images, staged.dataset.samples, strict=True)
    samples = [image.to_sample(sample.image, len(record.classes)) for image, sample in pairs]
    return replace(staged, dataset=replace(dataset, classes=tuple(record.classes), samples=samples), images=images)


def append_replayed(staged: StagedDataset, images: list[StoredImage], files: dict[str, FileRef]) -> StagedDataset:
    class_count, replayed = len(staged.dataset.classes), [image for image in images if image.is_replayed]
    return staged.append_images([(image.to_sample(files[image.file], class_count), image) for image in replayed])


def apply_changed_options(record: RunRecord, options: TrainOptions, sections: list[Section]) -> None:
    """Update `record` and the run's cfg `sections` with the options that `merge_resume_options` has accepted."""
    settings, net = record.settings, sections[0]
    if options.size != settings.size:
        net.set_options(width=options.size, height=options.size)
    if options.batch and options.batch != settings.batch:
        chunk_size = net.get_int("batch") // net.get_int("subdivisions", 1)
        plan.set_batch_size(net, options.batch, max(1, chunk_size * options.batch // settings.batch))
    if options.lr != settings.lr and settings.engine == "darknet":
        net.set_options(learning_rate=options.lr)
    names = ("size", "batch", "lr", "gpus", "model", "weights", "split", "keep_checkpoints")
    record.settings = msgspec.structs.replace(settings, **{name: getattr(options, name) for name in names})


def restage_run(run: RunDirectory, record: RunRecord, dataset: Dataset, sections: list[Section]) -> StagedDataset:
    """Check that the data and a user's cfg are those of `record`, and complete a record without a data summary."""
    cfg, images = Path(record.settings.model), run.read_images()
    if record.cfg_digest and cfg.exists() and plan.compute_cfg_digest(cfg) != record.cfg_digest:
        raise CodebrimError(f"cannot resume: {cfg} has changed; undo that, or train into a new directory")
    try:
        staged = restage_data(dataset, record, images, get_working_size(build_graph(sections)))
    except CodebrimError as error:
        raise CodebrimError(f"cannot resume: {error}; undo that, or train into a new directory") from error
    record.data = record.data or staging.summarize_data(staged, {})
    return append_replayed(staged, images, locate_replayed_images(run, images, record.settings.weights))
