"""Statistics over repeated trainings: mean, standard deviation, and paired t-tests against a baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

_MIN_DEVIATION = 1e-12  # below it, the differences are equal up to rounding, and t is undefined


@dataclass(frozen=True)
class RepeatSummary:
    """NaN stands for undefined. The fields from `pair_count` on compare with the baseline, on the shared repeats."""

    run_count: int
    mean: float
    std: float  # of the sample, with n - 1
    pair_count: int = 0
    difference: float = math.nan
    difference_low: float = math.nan  # of the 95% interval
    difference_high: float = math.nan
    p_value: float = math.nan  # two-sided
    p_holm: float = math.nan  # adjusted for the number of variants that are tested


def _summarize_scores(scores: Mapping[str, float], baseline: Mapping[str, float]) -> RepeatSummary:
    values = np.array(list(scores.values()))
    mean, std = values.mean() if scores else math.nan, values.std(ddof=1) if len(values) > 1 else math.nan
    differences = np.array([score - baseline[repeat] for repeat, score in scores.items() if repeat in baseline])
    summary = RepeatSummary(len(values), float(mean), float(std), len(differences))
    if len(differences):
        summary = replace(summary, difference=float(differences.mean()))
    if len(differences) < 2 or differences.std() < _MIN_DEVIATION:
        return summary
    test = stats.ttest_1samp(differences, 0)
    low, high = map(float, test.confidence_interval(0.95))
    return replace(summary, difference_low=low, difference_high=high, p_value=float(test.pvalue))


def summarize_repeats(scores: Mapping[str, Mapping[str, float]], baseline: str) -> dict[str, RepeatSummary]:
    """`scores` is by variant, then by seed or fold. `baseline` is one of the variants."""
    summaries = {
        name: _summarize_scores(row, {} if name == baseline else scores[baseline]) for name, row in scores.items()
    }
    tested = [name for name, summary in summaries.items() if not math.isnan(summary.p_value)]
    p_holm = 0.0
    for rank, name in enumerate(sorted(tested, key=lambda name: summaries[name].p_value)):
        p_holm = min(1.0, max(p_holm, (len(tested) - rank) * summaries[name].p_value))
        summaries[name] = replace(summaries[name], p_holm=p_holm)
    return summaries
