"""Preparing a new run in memory, so that every check precedes the first write."""

import shutil
from collections.abc import Collection
from importlib import metadata
from itertools import compress
from pathlib import Path

import numpy as np

from codebrim_tools import __version__
from codebrim_tools.artifacts.run_directory import MIN_BOX_COUNT, RunDirectory, RunRecord
from codebrim_tools.darknet_cfg.text import format_cfg
from codebrim_tools.darknet_cfg.weights import compute_file_size, encode_weights
from codebrim_tools.inference.detector import get_working_size
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.hardware import get_cpu_name
from codebrim_tools.system.logging import logger
from codebrim_tools.training.darknet.binary import Darknet
from codebrim_tools.training.detector import plan
from codebrim_tools.training.detector.fine_tuning import BaseModel, remap_classes, retain_base_classes
from codebrim_tools.training.detector.folds import assign_fold
from codebrim_tools.training.detector.staging import StagedDataset, stage_dataset, summarize_data
from codebrim_tools.training.options import TrainingRequest, is_cfg_path

_LIBRARIES = ("torch", "timm", "numpy", "opencv-python-headless", "albumentations", "pillow")


def _validate_disk_space(run: RunDirectory, staged: StagedDataset, weights_size: int, keep_checkpoints: bool) -> None:
    required = sum(len(sample.image.read()) for sample in staged.dataset.samples if sample.image)
    required += weights_size * (23 if keep_checkpoints else 18)  # three optimizer states, each 4 times the weights
    free = shutil.disk_usage(next(path for path in (run.path, *run.path.resolve().parents) if path.exists())).free
    if free < required:
        raise CodebrimError(f"{run.path}: the run needs {required / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free")


def _list_not_inspected(staged: StagedDataset, retained: Collection[str]) -> list[str]:
    dataset = staged.dataset
    box_counts = dict(zip(dataset.classes, dataset.select_split("train").count_labels().sum(0), strict=True))
    names = [name for name, box_count in box_counts.items() if box_count < MIN_BOX_COUNT and name not in retained]
    if rare := [name for name in names if box_counts[name]]:
        rare_names = format_name_list(rare, 20)
        logger.warning("Not inspected, having fewer than %d training boxes: %s", MIN_BOX_COUNT, rare_names)
    return names


def _refuse_unannotated_classes(staged: StagedDataset, not_inspected: Collection[str]) -> None:
    samples = staged.dataset.select_split("train").samples
    is_annotated = np.all([sample.annotations.get_annotated_classes() for sample in samples], 0)
    if names := [name for name in compress(staged.dataset.classes, ~is_annotated) if name not in not_inspected]:
        raise CodebrimError(
            f"some training images do not annotate {format_name_list(names, 10)}, and darknet cannot mask its loss, "
            "so it would train those defects as background; give --engine torch"
        )


def prepare_new_run(
    run: RunDirectory, dataset: Dataset, request: TrainingRequest, darknet: Darknet | None, device: str
) -> tuple[StagedDataset, RunRecord, dict[str, str | bytes]]:
    """The staged data, the record, and the initial files by name. Nothing is written to `run`."""
    options, classes = request.options, dataset.classes
    base_model = plan.read_base_model(options)
    base = base_model and BaseModel(Path(options.weights or ""), base_model)
    # A user's cfg fixes the class count, and --classes is an explicit selection.
    selects_classes = request.read_options and request.read_options.classes
    if base and not selects_classes and not is_cfg_path(options.model):
        classes = base.merge_classes(classes)
    training_plan = plan.make_plan(options, dataset, len(classes), base_model, darknet)
    settings, base_digests = training_plan.settings, base.read_digests() if base else {}
    weights, pretrained = plan.build_initial_weights(training_plan, classes)
    base_verifier = base.read_verifier() if base and request.keeps_base_verifier else None
    max_image_size = get_working_size(training_plan.graph)
    dataset = assign_fold(dataset, settings.fold, settings.get_split_seed())
    staged = stage_dataset(dataset, max_image_size, settings.split, settings.get_split_seed(), base_digests)
    staged, fine_tuning = remap_classes(staged, classes), None
    if base:
        staged, fine_tuning = retain_base_classes(staged, base, dataset.classes, device)
    _validate_disk_space(run, staged, compute_file_size(training_plan.graph), options.keep_checkpoints)
    training_plan = plan.complete_plan(training_plan, staged.dataset.select_split("train"))
    record = RunRecord(
        settings=training_plan.settings,
        classes=list(classes),
        not_inspected=_list_not_inspected(staged, fine_tuning.retained_thresholds if fine_tuning else ()),
        cfg_digest=training_plan.cfg_digest,
        pretrained_layers=pretrained,
        device=("cuda" if darknet.cuda else "cpu") if darknet else device,
        versions={"codebrim-tools": __version__, "cpu": get_cpu_name()}
        | {name: metadata.version(name) for name in _LIBRARIES},
        data=summarize_data(staged, base_digests),
        fine_tuning=fine_tuning,
        requested_recipe=options.get_recipe_values(),
    )
    files: dict[str, str | bytes] = {
        "model.cfg": format_cfg(training_plan.sections),
        "model.names": "".join(f"{name}\n" for name in classes),
        "checkpoints/0.weights": encode_weights(weights),
    }
    if darknet:
        _refuse_unannotated_classes(staged, record.not_inspected)
    return staged, record, files | ({run.base_verifier.name: base_verifier} if base_verifier else {})
