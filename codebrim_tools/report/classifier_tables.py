"""Tables of classifiers' scores, in percent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from codebrim_tools.report.tables import Table, format_percent

if TYPE_CHECKING:
    from codebrim_tools.artifacts.classifier_directory import ClassifierRecord

# On the papers' data: Özgenel's 40,000 patches for the small CNN, and 6,952 bridge patches for the schemes.
PAPER_ACCURACY = {"cnn": 0.9943, "a": 0.9110, "b": 0.9462, "c": 0.9713}
PAPER_REMARK = "The papers' figures come from their own data, so they are not comparable with these."
_MEASURES = ("precision", "recall", "f1", "auc")


def build_class_table(scores: dict[str, Any]) -> Table:
    """`scores` is `Classification.as_dict`."""
    rows = [
        [name, str(metrics["patches"]), *(format_percent(metrics[key], 2) for key in _MEASURES)]
        for name, metrics in [*scores["classes"].items(), ("Mean", scores)]
    ]
    return [["Class", "Patches", "Precision", "Recall", "F1", "AUC"], *rows]


def build_comparison_table(records: list[ClassifierRecord]) -> Table:
    """Table 2 of the VGG16 paper, with the trainable parameters."""
    heading = ["Model", "Trainable", "Epochs", "Best train", "Best val", records[0].scores["split"].title(), "RMSE"]
    rows = [[*heading, "Time", "Paper's test"]]
    for record in records:
        best = [max(getattr(epoch, key) for epoch in record.history) for key in ("accuracy", "val_accuracy")]
        minutes, seconds = divmod(round(record.history[-1].seconds), 60)
        row = [record.name, f"{record.trainable:,}", str(len(record.history))]
        row += [format_percent(value, 2) for value in (*best, record.scores["accuracy"])]
        row += [f"{record.scores['rmse']:.2f}", f"{minutes} min {seconds:02d} s"]
        rows.append([*row, format_percent(PAPER_ACCURACY.get(record.recipe), 2)])
    return rows if PAPER_ACCURACY.keys() & {record.recipe for record in records} else [row[:-1] for row in rows]


def format_fold_means(records: list[ClassifierRecord]) -> list[str]:
    """A line for each recipe that was trained in folds, and `PAPER_REMARK` if a recipe has a paper's figure."""
    by_recipe: dict[str, list[float]] = {}
    for record in records:
        by_recipe.setdefault(record.recipe, []).append(100 * record.scores["accuracy"])
    return [
        f"{recipe}: mean accuracy {np.mean(values):.2f}%, deviation {np.std(values, ddof=1):.2f}, "
        f"in {len(values)} folds."
        for recipe, values in by_recipe.items()
        if len(values) > 1
    ] + [PAPER_REMARK] * bool(PAPER_ACCURACY.keys() & by_recipe.keys())
