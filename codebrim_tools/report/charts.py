"""The charts of trainings, evaluations and experiments."""

from typing import TYPE_CHECKING

import numpy as np

from codebrim_tools.artifacts.classifier_directory import ClassifierRecord
from codebrim_tools.artifacts.run_directory import RunRecord
from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.eval.scores import compute_curves
from codebrim_tools.imaging.draw import PALETTE, get_class_color
from codebrim_tools.report.figures import Chart, Series

if TYPE_CHECKING:
    import pandas

    from codebrim_tools.eval.classification import Classification

_POINTS = {"marker": "o", "linestyle": ""}
_DOTTED = {"linestyle": ":", "linewidth": 1}


def _build_loss_chart(losses: "pandas.DataFrame") -> Chart:
    smoothed = losses.loss.rolling(max(1, len(losses) // 50), min_periods=1, center=True).mean()
    iterations = losses.iteration.to_numpy()
    series = [
        Series("loss", iterations, losses.loss.to_numpy(), {"color": "#c5d5e4", "linewidth": 0.7}, False),
        Series("moving average", iterations, smoothed.to_numpy(), {"color": PALETTE[1]}, False),
    ]
    limits = 0, 1.3 * float(losses.loss.quantile(0.97)) or 1
    return Chart("loss", "Iteration", "Training loss", series, {"ylim": limits})


def _build_checkpoint_chart(record: RunRecord) -> Chart:
    """AP per class at each checkpoint, as in the detection paper's figure 6."""
    iterations = [checkpoint.iteration for checkpoint in record.history]
    class_aps = np.array([checkpoint.ap for checkpoint in record.history], float).T
    series = [
        Series(name, iterations, 100 * aps, {"marker": "o", "markersize": 4, "color": get_class_color(index)})
        for index, (name, aps) in enumerate(zip(record.classes, class_aps, strict=True))
        if not np.isnan(aps).all()
    ]
    mean_aps = [100 * checkpoint.map for checkpoint in record.history]
    series.append(Series("mAP", iterations, mean_aps, {"color": "black", "linestyle": "--"}))
    settings = {"xticks": iterations, "ylim": (0, None)}
    return Chart("checkpoints", "Iteration", "AP@0.5 on val (%)", series, settings, record.best.iteration)


def build_training_charts(record: RunRecord, losses: "pandas.DataFrame") -> list[Chart]:
    return [*([_build_loss_chart(losses)] if len(losses) else []), _build_checkpoint_chart(record)]


def build_curve_charts(result: Evaluation) -> list[Chart]:
    """For each group of at most `len(PALETTE)` classes, a PR chart and then an F1 chart."""
    curves, names = compute_curves(result.scores.match_result), list(result.classes)
    detector_curves = compute_curves(result.alone.match_result) if result.alone else []

    def build_chart(chart_name: str, labels: list[int], x: str, y: str) -> Chart:
        series = []
        for index, label in enumerate(labels):
            name, style = names[label], {"color": get_class_color(label if len(names) <= len(PALETTE) else index)}
            style["drawstyle"] = "steps-post" if x == "score" else "default"  # constant between two scores
            if detector_curves:
                points = getattr(detector_curves[label], x), getattr(detector_curves[label], y)
                series.append(Series(f"{name} (detector alone)", *points, style | _DOTTED, False))
            series.append(Series(name, getattr(curves[label], x), getattr(curves[label], y), style))
            metrics = result.classes[name]
            point = [metrics.threshold if x == "score" else metrics.recall], [getattr(metrics, y)]
            series.append(Series(f"{name} (threshold in use)", *point, style | _POINTS, False))
        xlabel = "Threshold" if x == "score" else x.title()
        return Chart(chart_name, xlabel, y.title(), series, {"xlim": (0, 1), "ylim": (0, 1.02)})

    labels, charts = [label for label, curve in enumerate(curves) if curve.ground_truth_count], []
    for number, start in enumerate(range(0, len(labels), len(PALETTE)), 1):
        group, suffix = labels[start : start + len(PALETTE)], f"-{number}" * (number > 1)
        charts.append(build_chart(f"precision-recall{suffix}", group, "recall", "precision"))
        charts.append(build_chart(f"f1{suffix}", group, "score", "f1"))
    return charts


def build_learning_charts(record: ClassifierRecord) -> list[Chart]:
    """Accuracy and loss by epoch."""
    charts, epochs = [], [entry.epoch for entry in record.history]
    for ylabel, metric, factor in (("Accuracy (%)", "accuracy", 100), ("Loss", "loss", 1)):
        series = []
        for split, prefix, color in (("train", "", PALETTE[1]), ("val", "val_", PALETTE[0])):
            values = [factor * getattr(entry, prefix + metric) for entry in record.history]
            series.append(Series(split, epochs, values, {"marker": "o", "markersize": 3, "color": color}))
        charts.append(Chart(metric, "Epoch", ylabel, series, kept_x=record.kept_epoch))
    return charts


def build_classifier_charts(result: "Classification", record: ClassifierRecord | None = None) -> list[Chart]:
    """The learning curves of `record`, then the ROC curves if `result` has any."""
    series = [
        Series(name, *rates, {"color": get_class_color(result.data.classes.index(name))})
        for name, rates in result.roc_curves.items()
    ]
    chance = Series("chance", [0, 1], [0, 1], {"color": "#999"} | _DOTTED, False)
    roc_charts = [Chart("roc", "False positive rate", "True positive rate", [*series, chance])] if series else []
    return [*(build_learning_charts(record) if record else []), *roc_charts]


def build_variant_chart(scores: dict[str, list[float]], metric: str) -> Chart:
    """Each run's score in 0..1, and the mean, for each variant in `scores`."""
    names = [name for name, values in scores.items() for _ in values]
    percentages = [100 * value for values in scores.values() for value in values]
    means = [100 * float(np.mean(values)) for values in scores.values()]
    series = [
        Series("run", percentages, names, _POINTS | {"color": PALETTE[1], "alpha": 0.6}),
        Series("mean", means, list(scores), _POINTS | {"color": "black", "marker": "|", "markersize": 16}),
    ]
    return Chart("variants", f"{metric} (%)", "Variant", series, {"ylim": (len(scores) - 0.5, -0.5)})
