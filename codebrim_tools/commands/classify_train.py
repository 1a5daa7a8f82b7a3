"""`classify train`: one classifier, or one for each recipe and fold."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from codebrim_tools.artifacts.classifier_directory import (
    RECORD_FILE,
    ClassifierOptions,
    ClassifierRecord,
    ClassifierTrainingRecord,
    read_classifier_record,
)
from codebrim_tools.backends.device import select_device
from codebrim_tools.converters.patches import limit_patches, read_patches
from codebrim_tools.converters.read import ReadOptions
from codebrim_tools.eval.classification import Classification
from codebrim_tools.modeling.crop_network import get_crop_size
from codebrim_tools.report.charts import build_classifier_charts, build_learning_charts
from codebrim_tools.report.figures import ChartFigure, plot_charts, write_charts
from codebrim_tools.report.pages import render_classifier_page, render_classifiers_page
from codebrim_tools.storage.files import PathLike, compute_digest, format_json, read_record, write_file
from codebrim_tools.storage.output_directory import lock_output_directory, validate_output_directory
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.summary import format_summary
from codebrim_tools.training.classifier import plan
from codebrim_tools.training.classifier.fold import CHECKPOINT_FILE, FoldTrainer
from codebrim_tools.training.classifier.patch_store import load_patches, split_patches
from codebrim_tools.training.config_file import CONFIG_FILE, build_options, write_config
from codebrim_tools.training.monitoring import TrainingCallback


@dataclass(frozen=True)
class ClassifierTraining:
    path: Path
    records: list[ClassifierRecord]  # one for each recipe and fold
    notes: IssueLog

    def __repr__(self) -> str:
        return format_summary(self, path=self.path, accuracy=[round(r.scores["accuracy"], 4) for r in self.records])

    def to_pandas(self) -> pd.DataFrame:
        """A row for each recipe and fold."""
        keys = ("split", "accuracy", "precision", "recall", "f1", "auc", "rmse")
        rows = [
            {"recipe": r.recipe, "kept_epoch": r.kept_epoch} | {key: r.scores[key] for key in keys}
            for r in self.records
        ]
        return pd.DataFrame(rows, pd.Index([record.name for record in self.records], name="name"))

    def plot(self) -> ChartFigure:
        """Accuracy and loss by epoch, in a row for each of `records`."""
        pairs = ((record.name, chart) for record in self.records for chart in build_learning_charts(record))
        return plot_charts([replace(chart, settings={"title": name}) for name, chart in pairs])


def _read_training_record(path: Path, data: PathLike, resume: bool) -> ClassifierTrainingRecord | None:
    """The training that `resume` continues; None if the directory of `path` is new or empty."""
    fix = "add --resume, or name a new directory" if path.exists() else "name a new directory"
    validate_output_directory(path.parent, [data], record=path.name if resume else None, fix=fix)
    return read_record(path, ClassifierTrainingRecord) if path.exists() else None


def _write_results(directory: Path, result: Classification, record: ClassifierRecord) -> ClassifierRecord:
    write_charts(charts := build_classifier_charts(result, record), directory / "charts", with_pdf=False)
    write_file(directory / "report.html", render_classifier_page(result, charts, record))
    write_file(directory / RECORD_FILE, format_json(record))
    for path in [directory / CHECKPOINT_FILE, *directory.glob(".*.partial")]:
        path.unlink(missing_ok=True)
    return record


def train_classifier(
    data: PathLike,
    out: PathLike,
    options: ClassifierOptions | None = None,
    *,
    resume: bool = False,
    device: str | None = None,
    read: ReadOptions | None = None,
    config: PathLike | None = None,
    callback: TrainingCallback | None = None,
    **option_keywords: Any,
) -> ClassifierTraining:
    """Train into the directory `out`, and score on `test`.

    `option_keywords` are fields of `ClassifierOptions`. They override `options`, which overrides the file `config`.
    """
    options, read = build_options(ClassifierOptions, config, options, option_keywords, read)
    out, device = Path(out), select_device(device)
    record_path = out / "training.json"
    stored = _read_training_record(record_path, data, resume)
    options = plan.resolve_options(options, stored)
    recipes, split_seed = plan.build_recipes(options), options.split_seed or 0
    crop_sizes = {name: get_crop_size(recipe) for name, recipe in recipes.items()}
    source = read_patches(data, read)
    source = limit_patches(source, options.limit, split_seed) if options.limit else source
    first_size, *other_sizes = dict.fromkeys(crop_sizes.values())
    store = load_patches(plan.drop_unused_classes(source, data), first_size, find_duplicates=True)
    stores = {first_size: store} | {size: load_patches(store.data, size) for size in other_sizes}
    partitions = split_patches(store, options.split, options.folds, split_seed)
    plan.validate_partitions(store, partitions, data)
    content = [store.data.classes, store.digests, [(p.labels, p.window) for p in store.data.patches], partitions]
    digest = compute_digest(format_json(content).encode())
    if stored and stored.data != digest:
        raise CodebrimError("cannot resume: patches, labels or splits have changed; undo that, or name a new directory")

    records = {}
    with lock_output_directory(out):
        if _read_training_record(record_path, data, resume) != stored:  # the data was read without the lock
            raise CodebrimError(f"{out}: another process has started a training here; name a new directory")
        write_file(record_path, format_json(ClassifierTrainingRecord(options=options, data=digest)))
        if not (out / CONFIG_FILE).exists():
            write_config(out, plan.fill_recipe_defaults(options, recipes), read)
        for fold, partition in enumerate(partitions, 1):
            trainer = FoldTrainer(partition, options, device, callback)
            for name in sorted(recipes, reverse=True):  # c, b, a: each freezes more layers than the previous one
                directory = out / "-".join([name] * (len(recipes) > 1) + [f"fold-{fold}"] * (len(partitions) > 1))
                records[list(recipes).index(name), fold] = read_classifier_record(directory) or _write_results(
                    directory, *trainer.train_recipe(stores[crop_sizes[name]], name, recipes[name], directory)
                )
        ordered = [records[key] for key in sorted(records)]
        if len(ordered) > 1:
            write_file(out / "report.html", render_classifiers_page(ordered))
    return ClassifierTraining(out, ordered, source.issues)
