"""`train`: a detector, with either engine, or only a segmenter."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from codebrim_tools.artifacts.run_directory import RunDirectory, RunRecord, RunSettings
from codebrim_tools.commands.evaluation_result import build_run_charts, plot_available_charts
from codebrim_tools.commands.verifier import DEFAULT_MINUTES
from codebrim_tools.converters.read import ReadOptions
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.output_directory import validate_output_directory
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.logging import logger
from codebrim_tools.system.summary import format_summary
from codebrim_tools.training import datasets as training_data
from codebrim_tools.training import segmenter_run
from codebrim_tools.training.config_file import build_options
from codebrim_tools.training.datasets import DataPaths
from codebrim_tools.training.detector.orchestration import train_run
from codebrim_tools.training.monitoring import TrainingCallback
from codebrim_tools.training.options import TrainingRequest, TrainOptions, validate_train_options

if TYPE_CHECKING:
    from codebrim_tools.report.figures import ChartFigure


@dataclass(frozen=True)
class TrainingResult:
    path: Path
    record: RunRecord | None  # None for a model that has only a segmenter
    notes: IssueLog  # the corrections and exclusions made while reading the data

    def __repr__(self) -> str:
        if not self.record:
            return format_summary(self, path=self.path)
        return format_summary(
            self, path=self.path, kept_iteration=self.record.best.iteration, val_map=self.record.best.map
        )

    def to_pandas(self) -> pd.DataFrame:
        """A row for each checkpoint, as in history.csv; none for a segmenter alone."""
        history, classes = (self.record.history, self.record.classes) if self.record else ([], [])
        index = pd.Index([scored.iteration for scored in history], name="iteration")
        rows = [[scored.loss, scored.map, *scored.ap] for scored in history]
        return pd.DataFrame(rows, index, ["loss", "map", *classes], float)

    def plot(self) -> "ChartFigure":
        """The loss, and each checkpoint's AP on `val`."""
        return plot_available_charts(build_run_charts(self.path), self.path)


def get_default_stage_minutes(settings: RunSettings) -> float:
    """For the verifier and the segmenter: half of the detector's time, or in proportion to a short run's iterations."""
    if settings.minutes:
        return max(min(settings.minutes / 2, 10), 0.05)
    return max(DEFAULT_MINUTES * min((settings.iterations or 0) / 1500, 1), 0.05)


def read_training_data(data: DataPaths, directory: Path, read: ReadOptions | None) -> dict[str, Dataset]:
    paths = training_data.list_data_paths(data)
    validate_output_directory(directory, paths, replaced_entries=())
    return training_data.read_datasets(paths, read)


def trains_only_segmenter(datasets: Mapping[str, Dataset], directory: Path, options: TrainOptions) -> bool:
    is_resumed = (directory / segmenter_run.RECORD_FILE).exists()
    has_detector_data = bool(training_data.select_detector_datasets(datasets))
    return is_resumed or not has_detector_data or segmenter_run.is_segmenter_only(options.weights)


def train_segmenter_only(
    datasets: Mapping[str, Dataset], directory: Path, options: TrainOptions, resume: bool
) -> tuple[TrainingResult, dict[str, Dataset]]:
    """Also returns `datasets` with their splits."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise CodebrimError("the segmenter trains in one process; start it without torchrun")
    issues = next(iter(datasets.values())).issues
    for line in issues.format_lines().values():
        logger.warning(line)
    datasets = segmenter_run.train_standalone_segmenter(directory, datasets, options, resume)
    return TrainingResult(directory, None, issues), datasets


def train_detector(datasets: Mapping[str, Dataset], directory: Path, request: TrainingRequest) -> TrainingResult | None:
    detector_datasets = training_data.select_detector_datasets(datasets)
    dataset = training_data.merge_datasets(detector_datasets)
    record = train_run(RunDirectory(directory), dataset, request)
    return TrainingResult(directory, record, dataset.issues) if record else None


def train(
    data: DataPaths,
    out: PathLike,
    options: TrainOptions | None = None,
    *,
    resume: bool = False,
    read: ReadOptions | None = None,
    config: PathLike | None = None,
    callback: TrainingCallback | None = None,
    **option_keywords: Any,
) -> TrainingResult | None:
    """Train a detector on one or several datasets into the run directory `out`, and fine-tune a base run's segmenter.

    `option_keywords` are fields of `TrainOptions`. They override `options`, which overrides the TOML file `config`.
    Only a segmenter is trained if `options.weights` has no detector, as `starter`, or if `data` has only cells.
    Under torchrun, every process but the first returns None.
    """
    options, read = build_options(TrainOptions, config, options, option_keywords, read)
    options, directory = validate_train_options(options), Path(out)
    datasets = read_training_data(data, directory, read)
    if trains_only_segmenter(datasets, directory, options):
        return train_segmenter_only(datasets, directory, options, resume)[0]
    result = train_detector(datasets, directory, TrainingRequest(options, resume, read, callback=callback))
    if result and result.record:
        run, settings = RunDirectory(directory), result.record.settings
        if segmenter_run.find_base_segmenter(settings.weights):
            datasets = segmenter_run.apply_run_splits(run, datasets)
            segmenter_run.update_segmenter_stage(run, datasets, get_default_stage_minutes(settings), options.device)
        elif names := [name for name, dataset in datasets.items() if training_data.has_cells(dataset)]:
            logger.warning("Cells train only the segmenter, which `run --resume` adds: %s", format_name_list(names))
    return result
