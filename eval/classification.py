"""Scoring a classifier."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import metrics

from codebrim_tools.eval.protocols import compute_defined_mean
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.patches import PatchDataset


def decide_labels(probabilities: Array, multi_label: bool) -> Array:
    """(N, C) bool: the predicted labels."""
    return probabilities >= 0.5 if multi_label else np.eye(probabilities.shape[1], dtype=bool)[probabilities.argmax(1)]


@dataclass(frozen=True)
class Classification:
    """NaN stands for undefined. Means over classes leave out those that no patch has."""

    source: str
    split: str
    data: PatchDataset  # with the model's classes
    probabilities: Array  # (N, C)
    warnings: tuple[str, ...] = ()

    @cached_property
    def ground_truth(self) -> Array:
        return self.data.build_label_matrix()

    @cached_property
    def predicted_labels(self) -> Array:
        return decide_labels(self.probabilities, self.data.multi_label)

    @property
    def accuracy(self) -> float:
        """With `multi_label`, the fraction of patches whose labels are all correct."""
        return float((self.ground_truth == self.predicted_labels).all(1).mean())

    @property
    def patch_errors(self) -> Array:
        """(N,): 1 minus the probability of the true class; with `multi_label`, the RMS error over the classes."""
        squares = (self.ground_truth - self.probabilities) ** 2
        return np.sqrt(squares.mean(1) if self.data.multi_label else (squares * self.ground_truth).sum(1))

    @property
    def confusion(self) -> Array:
        """(C, C): the fraction of the patches of each true class (row) that got each predicted label (column)."""
        with np.errstate(invalid="ignore"):
            return self.ground_truth.T.astype(float) @ self.predicted_labels / self.ground_truth.sum(0)[:, None]

    @cached_property
    def roc_curves(self) -> dict[str, tuple[Array, Array]]:
        """False and true positive rates, for each class that some patches have and some do not."""
        columns = zip(self.data.classes, self.ground_truth.T, self.probabilities.T, strict=True)
        return {name: metrics.roc_curve(y, score)[:2] for name, y, score in columns if 0 < y.sum() < len(y)}

    @cached_property
    def classes(self) -> dict[str, dict[str, float]]:
        scores = metrics.precision_recall_fscore_support(self.ground_truth, self.predicted_labels, zero_division=np.nan)
        return {
            name: {"precision": precision, "recall": recall, "f1": f1, "patches": int(count)}
            | {"auc": float(metrics.auc(*self.roc_curves[name])) if name in self.roc_curves else np.nan}
            for name, (precision, recall, f1, count) in zip(self.data.classes, np.array(scores).T.tolist(), strict=True)
        }

    def as_dict(self) -> dict[str, Any]:
        """What `classify eval --json` writes, with NaN for null."""
        present = [row for row in self.classes.values() if row["patches"]]
        keys = "precision", "recall", "f1"
        means = {key: float(np.nan_to_num([row[key] for row in present]).mean()) for key in keys}
        return {
            "source": self.source,
            "split": self.split,
            "patches": len(self.ground_truth),
            "multi_label": self.data.multi_label,
            "accuracy": self.accuracy,
            **({"exact_match": self.accuracy} if self.data.multi_label else {}),
            **means,
            "auc": compute_defined_mean(np.array([row["auc"] for row in present])),
            "rmse": float(np.sqrt((self.patch_errors**2).mean())),
            "classes": self.classes,
            "confusion": {"labels": self.data.classes, "shares": self.confusion.tolist()},
            "unreadable": self.data.issues["unreadable"],
            "excluded": self.data.issues.count_excluded(),
            "warnings": self.warnings,
        }
