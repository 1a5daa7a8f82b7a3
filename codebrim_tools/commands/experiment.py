"""`experiment`: every variant of a file with every seed or fold, and one table."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from codebrim_tools.artifacts.experiment_directory import RECORD_FILE, ExperimentRecord, Trial, get_variant_directory
from codebrim_tools.commands.experiment_tasks import ClassifierTask, DetectorTask
from codebrim_tools.report.charts import build_variant_chart
from codebrim_tools.report.experiment_tables import ExperimentTable
from codebrim_tools.report.figures import Chart, ChartFigure, plot_charts, write_charts
from codebrim_tools.storage.files import PathLike, format_json, read_record, write_file
from codebrim_tools.storage.output_directory import lock_output_directory, validate_output_directory
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.logging import logger
from codebrim_tools.system.summary import format_summary
from codebrim_tools.training.datasets import DataPaths, list_data_paths
from codebrim_tools.training.experiment_file import Experiment, read_experiment
from codebrim_tools.training.monitoring import TrainingCallback

Repeats = dict[str, tuple[int, int | None]]  # by name: the seed and the fold


@dataclass(frozen=True)
class ExperimentResult:
    path: Path
    table: ExperimentTable
    failures: list[str]  # a message for each run that failed
    unreadable: list[str]

    def __repr__(self) -> str:
        table = self.table
        counts = {"variants": len(table.summaries), "runs": len(table.trials), "failures": len(self.failures)}
        return format_summary(self, path=self.path, **counts)

    def to_pandas(self, runs: bool = False) -> pd.DataFrame:
        """table.csv, or with `runs` runs.csv."""
        return pd.DataFrame(self.table.list_run_rows() if runs else self.table.list_variant_rows()).set_index("variant")

    def build_charts(self) -> list[Chart]:
        scores = {name: list(row.values()) for name, row in self.table.scores.items() if row}
        return [build_variant_chart(scores, self.table.metric)]

    def plot(self) -> ChartFigure:
        return plot_charts(self.build_charts())


def _list_repeats(experiment: Experiment) -> Repeats:
    if experiment.folds:
        return {f"fold-{fold}": (experiment.seeds[0], fold) for fold in range(1, experiment.folds + 1)}
    return {f"seed-{seed}": (seed, None) for seed in experiment.seeds}


def _read_resumable_record(directory: Path, experiment: Experiment, data_digest: str) -> ExperimentRecord:
    """The stored record with the settings of `experiment`. A variant may change only if it has no directory."""
    path = directory / RECORD_FILE
    record = read_record(path, ExperimentRecord) if path.exists() else ExperimentRecord(data_digest=data_digest)
    if record.data_digest != data_digest and (record.trials or any(directory.glob("runs/*/*"))):
        raise CodebrimError(
            f"{directory}: cannot resume: images, labels or splits have changed; undo that, or change --out"
        )
    record.data_digest = data_digest
    for variant in experiment.variants:
        stored, settings = record.settings.get(variant.name, variant.settings), variant.settings
        if changed_keys := [key for key in stored | settings if stored.get(key) != settings.get(key)]:
            if (variant_directory := get_variant_directory(directory, variant.name)).exists():
                raise CodebrimError(
                    f"cannot resume: the variant {variant.name!r} has changed ({format_name_list(changed_keys)}); "
                    f"undo that, rename the variant, or delete {variant_directory}"
                )
            record.trials = [trial for trial in record.trials if trial.variant != variant.name]
        record.settings[variant.name] = settings
    return record


def _select_trials(record: ExperimentRecord, experiment: Experiment) -> list[Trial]:
    """The finished trials that the file still asks for, in its order."""
    trials = {(trial.variant, trial.repeat): trial for trial in record.trials}
    keys = ((variant.name, repeat) for variant in experiment.variants for repeat in _list_repeats(experiment))
    return [trials[key] for key in keys if key in trials]


def _validate_pairing(trial: Trial, finished: list[Trial]) -> None:
    for other in finished:
        if other.repeat == trial.repeat and other.images_digest != trial.images_digest:
            raise CodebrimError(
                f"it was scored on other images than {other.variant!r}, so they cannot be paired; "
                f"give `weights` that were not trained on this data's {trial.split} images"
            )


def _build_table(record: ExperimentRecord, experiment: Experiment, metric: str) -> ExperimentTable:
    published = {variant.name: variant.published for variant in experiment.variants}
    return ExperimentTable(metric, published, experiment.baseline, _select_trials(record, experiment))


def _train_missing_trials(task: DetectorTask | ClassifierTask, directory: Path, record: ExperimentRecord) -> list[str]:
    """Seed by seed, so that an interrupted experiment has complete pairs. Returns a message for each failure."""
    experiment, failures = task.experiment, []
    jobs = [(variant, *item) for item in _list_repeats(experiment).items() for variant in experiment.variants]
    for number, (variant, repeat, (seed, fold)) in enumerate(jobs, 1):
        finished_repeats = {trial.repeat for trial in record.trials if trial.variant == variant.name}
        if repeat in finished_repeats:
            continue
        logger.info("Run %d of %d: %s, %s", number, len(jobs), variant.name, repeat)
        try:
            trials = task.train_repeat(variant, get_variant_directory(directory, variant.name) / repeat, seed, fold)
            for trial in trials:
                _validate_pairing(trial, _select_trials(record, experiment))
        except CodebrimError as error:
            failures.append(f"variant {variant.name!r}, {repeat}: {error}")
            logger.warning("Failed: %s", failures[-1])
            continue
        record.trials += [trial for trial in trials if trial.repeat not in finished_repeats]
        write_file(directory / RECORD_FILE, format_json(record))
        _build_table(record, experiment, task.metric).write_files(directory)
    return failures


def experiment(
    file: PathLike,
    out: PathLike,
    *,
    data: DataPaths | None = None,
    device: str | None = None,
    darknet: str | None = None,
    callback: TrainingCallback | None = None,
) -> ExperimentResult:
    """Train and score the runs of the TOML `file` that `out` does not have yet, and write the table.

    `data`, `device` and `darknet` override the file. A run that fails is listed in `failures`, and the others continue.
    """
    definition, directory, issues = read_experiment(Path(file)), Path(out), IssueLog()
    if data:
        definition = replace(definition, data=list(map(Path, list_data_paths(data))))
    if not definition.data:
        raise CodebrimError(f"{file}: names no `data`; add that key, or give --data")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise CodebrimError("an experiment runs in one process; start it without torchrun")
    task = (
        DetectorTask(definition, device, darknet, callback, issues)
        if definition.task == "detector"
        else ClassifierTask(definition, device, callback, issues)
    )
    for variant in definition.variants:
        try:
            task.validate_variant(variant)
        except CodebrimError as error:
            raise CodebrimError(f"{file}, variant {variant.name!r}: {error}") from error
    validate_output_directory(directory, definition.data, record=RECORD_FILE)
    data_digest = task.compute_data_digest()

    with lock_output_directory(directory):
        record = _read_resumable_record(directory, definition, data_digest)
        write_file(directory / RECORD_FILE, format_json(record))
        failures = _train_missing_trials(task, directory, record)
        table = _build_table(record, definition, task.metric)
        if not table.trials:
            raise CodebrimError(f"{file}, {failures[0]}")
        result = ExperimentResult(directory, table, failures, list(dict.fromkeys(issues["unreadable"])))
        table.write_files(directory)
        write_charts(result.build_charts(), directory / "charts")
    return result
