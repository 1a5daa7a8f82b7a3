"""The name, thresholds, precision and recall of the model that a survey report lists."""

import msgspec

from codebrim_tools.artifacts.segmenter_model import resolve_model_path
from codebrim_tools.eval.operating import measure_counts, measure_threshold
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.storage.files import PathLike, decode_json
from codebrim_tools.storage.sources import escape_surrogates
from codebrim_tools.structures.operating_points import ClassMeasurement
from codebrim_tools.survey.records import ModelCard


class _ClassMetrics(msgspec.Struct):
    threshold: float
    ground_truth_count: int = msgspec.field(name="truths")
    true_positives: int
    false_positives: int


class _Metrics(msgspec.Struct):
    """The fields of a run's metrics.json that a `ModelCard` needs."""

    split: str
    image_count: int = msgspec.field(name="photos")
    verified: bool
    classes: dict[str, _ClassMetrics]


def _read_test_metrics(predictor: Predictor) -> _Metrics | None:
    """The run's metrics, if they were measured on the test split with the stages and thresholds of `predictor`."""
    if not predictor.run or predictor.segmenter:
        return None
    try:
        metrics = decode_json((predictor.run.path / "metrics.json").read_bytes(), _Metrics)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    actual = metrics.split, metrics.verified, {name: counts.threshold for name, counts in metrics.classes.items()}
    expected = "test", bool(predictor.verifier_stage), dict(zip(predictor.classes, predictor.thresholds, strict=True))
    return metrics if actual == expected else None


def build_model_card(predictor: Predictor, model: PathLike) -> ModelCard:
    points, classes = predictor.operating_points, predictor.classes
    metadata = predictor.segmenter.metadata if predictor.segmenter else None
    dataset = None  # a run does not record the name of its dataset
    if metrics := _read_test_metrics(predictor):
        measured = {name: measure_counts(*msgspec.structs.astuple(counts)) for name, counts in metrics.classes.items()}
        source: str | None = f"{metrics.image_count} test images"
    else:
        measured = {
            name: measure_threshold(points, index, threshold) if points else ClassMeasurement(threshold, None, None)
            for index, (name, threshold) in enumerate(zip(classes, predictor.thresholds, strict=True))
        }
        source = f"the {points.image_count} validation images that it was tuned on" if points else None
        if metadata:
            dataset = metadata.validation_name or None
    inspected = {name: measurement for name, measurement in measured.items() if name not in predictor.not_inspected}
    return ModelCard(
        name=escape_surrogates(resolve_model_path(model).resolve().name),
        digest=predictor.identity,
        verified=bool(predictor.verifier_stage),
        int8=predictor.int8,
        classes=classes,
        inspected=inspected,
        measured_on=source,
        dataset=dataset,
        has_segmenter=bool(metadata),
        metrics=metadata.metrics if metadata else [],
    )
