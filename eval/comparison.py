"""Paired differences between models that were scored on the same images."""

from dataclasses import dataclass

from codebrim_tools.eval import bootstrap
from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.structures.boxes import Array


@dataclass(frozen=True)
class Difference:
    """`other` minus `baseline`, with its 95% interval."""

    baseline: float
    other: float
    difference: float
    interval: tuple[float, float]
    verdict: str  # better, worse, noise or undefined

    @classmethod
    def from_resamples(cls, baseline: float, other: float, resampled: Array) -> "Difference":
        low, high = bootstrap.compute_interval(resampled)
        verdict = "better" if low > 0 else "worse" if high < 0 else "noise" if low <= high else "undefined"
        return cls(baseline, other, other - baseline, (low, high), verdict)


@dataclass(frozen=True)
class Comparison:
    baseline: str
    other: str
    protocol: str
    split: str
    photos: int
    map: Difference
    classes: dict[str, Difference]


def compare_pair(baseline: Evaluation, other: Evaluation) -> Comparison:
    """Both must be of the same images and classes, in the same order: they then share every resample."""
    a, b = baseline.resampled_aps, other.resampled_aps
    classes = {
        name: Difference.from_resamples(score.ap, other.classes[name].ap, resampled)
        for (name, score), resampled in zip(baseline.classes.items(), b - a, strict=True)
    }
    overall = Difference.from_resamples(baseline.map, other.map, bootstrap.resample_map(b) - bootstrap.resample_map(a))
    image_count = len(baseline.dataset.samples)
    names = baseline.source, other.source, baseline.protocol.name, baseline.split
    return Comparison(*names, image_count, overall, classes)
