from math import isnan

import numpy as np
import pytest
from scipy import stats

from codebrim_tools.eval.repeats import summarize_repeats


def summarize_lists(**scores):
    by_seed = {name: {f"seed-{seed}": value for seed, value in enumerate(row)} for name, row in scores.items()}
    return summarize_repeats(by_seed, "baseline")


def test_paired_test_equals_r_on_students_sleep_data():
    baseline = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    summary = summarize_lists(baseline=baseline, other=[1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])["other"]
    assert (summary.mean, summary.std, summary.difference) == pytest.approx((2.33, 2.002249, 1.58))
    assert (summary.difference_low, summary.difference_high) == pytest.approx((0.7001142, 2.4598858))
    assert summary.p_value == summary.p_holm == pytest.approx(0.002833, abs=1e-6)


def test_paired_test_equals_scipy_on_the_shared_repeats():
    baseline, other = np.random.default_rng(0).random((2, 6))
    scores = {
        "baseline": dict(zip("abcde", baseline, strict=False)),
        "other": dict(zip("fedcb", other[:0:-1], strict=True)),
    }
    summary, expected = summarize_repeats(scores, "baseline")["other"], stats.ttest_rel(other[1:5], baseline[1:5])
    assert (summary.run_count, summary.pair_count) == (5, 4)
    assert summary.p_value == pytest.approx(expected.pvalue)
    assert (summary.difference_low, summary.difference_high) == pytest.approx(tuple(expected.confidence_interval()))


def test_holm_adjustment_is_monotonic():
    summaries = summarize_lists(baseline=[0, 0, 0], a=[4, 5, 6], b=[4, 5, 6.1], c=[-1, 0, 2])
    assert summaries["a"].p_holm == summaries["b"].p_holm == pytest.approx(3 * summaries["a"].p_value)
    assert summaries["c"].p_holm == summaries["c"].p_value


@pytest.mark.parametrize("other", [[], [0.5], [0.1, 0.2, 0.3], [0.2, 0.3, 0.4]])
def test_p_value_is_undefined_without_varying_differences(other):
    summaries = summarize_lists(baseline=[0.1, 0.2, 0.3], other=other)
    assert isnan(summaries["other"].p_value) and isnan(summaries["baseline"].difference)
