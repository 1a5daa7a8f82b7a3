"""`run` and `demo`: the full pipeline, from a dataset to a report."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from codebrim_tools.artifacts.crop_model import VerifierOptions
from codebrim_tools.artifacts.run_directory import RunDirectory
from codebrim_tools.artifacts.segmenter_model import SegmenterFile
from codebrim_tools.commands.evaluation_result import EvaluationResult, plot_available_charts
from codebrim_tools.commands.run_report import write_run_report
from codebrim_tools.commands.train import (
    TrainingResult,
    get_default_stage_minutes,
    read_training_data,
    train_detector,
    train_segmenter_only,
    trains_only_segmenter,
)
from codebrim_tools.commands.verifier import resolve_paths, train_verifier, update_thresholds
from codebrim_tools.converters.read import ReadOptions
from codebrim_tools.eval.operating import validate_threshold_options
from codebrim_tools.modeling.recipes import VGG16
from codebrim_tools.report.figures import ChartFigure
from codebrim_tools.storage.download import fetch_hub_weights
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, validate_minimums
from codebrim_tools.system.logging import logger
from codebrim_tools.system.summary import format_summary
from codebrim_tools.training import segmenter_run
from codebrim_tools.training.config_file import build_options
from codebrim_tools.training.datasets import DataPaths, has_cells, has_masks
from codebrim_tools.training.demo_dataset import draw_dataset
from codebrim_tools.training.monitoring import TrainingCallback
from codebrim_tools.training.options import TrainingRequest, TrainOptions, validate_train_options
from codebrim_tools.training.verifier.extra_patches import read_extra_patches


@dataclass(frozen=True)
class RunResult:
    training: TrainingResult
    evaluation: EvaluationResult
    report: Path

    def __repr__(self) -> str:
        return format_summary(self, report=self.report, split=self.evaluation.split, map=self.evaluation.map)

    def to_pandas(self) -> pd.DataFrame:
        return self.evaluation.to_pandas()

    def plot(self) -> ChartFigure:
        """The charts of the training and of the evaluation."""
        return plot_available_charts(self.evaluation.build_charts(), self.training.path)


def update_verifier(training: TrainingResult, device: str | None) -> None:
    """Make the run's verifier follow the recorded request. It is trained only if other thresholds do not suffice."""
    run, record = RunDirectory(training.path), training.record
    assert record
    requested, applied = record.verifier_options, record.applied_verifier_options
    precision, recall = requested.precision, requested.recall
    has_changed = requested.minutes not in (None, applied.minutes) or requested.extra != applied.extra
    if has_changed or not run.verifier.exists():
        (run.path / "report.html").unlink(missing_ok=True)
        minutes = requested.minutes or get_default_stage_minutes(record.settings)
        result = train_verifier(
            run.path, minutes=minutes, extra=requested.extra, precision=precision, recall=recall, device=device
        )
        training.notes["unreadable"] += result.notes["unreadable"]
    elif (precision, recall) != (applied.precision, applied.recall):
        (run.path / "report.html").unlink(missing_ok=True)
        update_thresholds(run, precision, recall)


def run(
    data: DataPaths,
    out: PathLike,
    options: TrainOptions | None = None,
    *,
    verify: bool = True,
    verifier_minutes: float | None = None,
    segment: bool = True,
    segmenter_minutes: float | None = None,
    extra: Sequence[PathLike] = (),
    precision: float | None = None,
    recall: float | None = None,
    resume: bool = False,
    read: ReadOptions | None = None,
    config: PathLike | None = None,
    callback: TrainingCallback | None = None,
    **option_keywords: Any,
) -> RunResult | None:
    """Train every stage that one or several datasets support, score the model, and write its report.

    `config`, `callback` and `option_keywords` are those of `train`.
    Only a segmenter is trained if `options.weights` has no detector, as `starter`, or if `data` has only cells.
    Under torchrun, every process but the first returns None.
    """
    validate_minimums(verifier_minutes=(verifier_minutes, 0.01), segmenter_minutes=(segmenter_minutes, 0.01))
    options, read = build_options(TrainOptions, config, options, option_keywords, read)
    options, directory = validate_train_options(options), Path(out)
    validate_threshold_options(None, precision, recall)
    if not verify and (extra or precision or recall):
        raise CodebrimError("--extra, --precision and --recall are the verifier's; leave out them or --no-verify")
    if not segment and segmenter_minutes:
        raise CodebrimError("--segmenter-minutes and --no-segment exclude each other; give one")
    datasets, report = read_training_data(data, directory, read), directory / "report.html"
    if trains_only_segmenter(datasets, directory, options):
        if verifier_minutes or segmenter_minutes or extra or precision or recall or not segment:
            raise CodebrimError(
                "--verifier-minutes, --segmenter-minutes, --extra, --precision, --recall and --no-segment need a "
                "detector, and this trains only a segmenter; omit them, and set the duration with --minutes"
            )
        result, datasets = train_segmenter_only(datasets, directory, options, resume)
        return RunResult(result, write_run_report(directory, options.device, verify, datasets), report)

    run_directory = RunDirectory(directory)
    weights = options.weights or (run_directory.read_record().settings.weights if run_directory.exists() else None)
    has_segmenter = segment and bool(
        any(has_masks(dataset) or has_cells(dataset) for dataset in datasets.values())
        or segmenter_run.find_base_segmenter(weights)
        or SegmenterFile.find(directory)
    )
    if segmenter_minutes and not has_segmenter:
        raise CodebrimError("--segmenter-minutes: DATA has no masks or cells to train a segmenter on; omit it")
    # A mistake in the patches, or a failed download, should stop the run now, not after the training.
    if extra:
        read_extra_patches(extra, next(iter(datasets.values())).classes, IssueLog())
    if verify and not run_directory.verifier.exists() and os.environ.get("RANK", "0") == "0":
        fetch_hub_weights(f"timm/{VGG16}")
    verifier_options = VerifierOptions(verifier_minutes, resolve_paths(extra), precision, recall)
    request = TrainingRequest(options, resume, read, verify, verifier_options, segmenter_minutes, callback)
    training = train_detector(datasets, directory, request)
    if training is None:
        return None
    assert training.record
    if verify:
        update_verifier(training, options.device)
    if not has_segmenter:
        return RunResult(training, write_run_report(directory, options.device, verify), report)
    datasets = segmenter_run.apply_run_splits(run_directory, datasets)
    default_minutes = get_default_stage_minutes(training.record.settings)
    segmenter_run.update_segmenter_stage(run_directory, datasets, default_minutes, options.device)
    return RunResult(training, write_run_report(directory, options.device, verify, datasets), report)


def demo(out: PathLike | None = None, *, photos: int = 300, minutes: float = 1.5) -> RunResult | None:
    """`run` on drawn images, with `minutes` for the detector. `out` is by default runs/demo, then runs/demo-2."""
    validate_minimums(photos=(photos, 20), minutes=(minutes, 0.01))
    candidates = (Path("runs", f"demo-{index}".removesuffix("-1")) for index in range(1, 1 << 30))
    out = out or next(path for path in candidates if not path.exists())
    logger.info("Drawing %d images", photos)
    with tempfile.TemporaryDirectory() as directory:
        draw_dataset(Path(directory), photos)
        options = TrainOptions(engine="torch", model="yolov4-resnet18", size=192, batch=8, minutes=minutes)
        return run(directory, out, options, verifier_minutes=max(minutes / 3, 0.01))
