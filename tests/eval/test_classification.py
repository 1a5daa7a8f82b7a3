"""Classifier and heatmap metrics against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

from codebrim_tools.eval.classification import Classification
from codebrim_tools.eval.localization import MapAccumulator
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.patches import Patch, PatchDataset


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_scikit_learn(seed, multi_label):
    rng = np.random.default_rng(seed)
    ground_truth = rng.random((80, 3)) < 0.5 if multi_label else np.eye(3, dtype=bool)[rng.integers(3, size=80)]
    scores = (rng.random((80, 3)) + 0.3 * ground_truth) / 1.3
    scores = scores if multi_label else scores / scores.sum(1, keepdims=True)
    patches = [Patch("", None, tuple(np.flatnonzero(row)), "") for row in ground_truth]
    actual = Classification(
        "", "all", PatchDataset(("a", "b", "c"), patches, multi_label, IssueLog()), scores
    ).as_dict()
    expected, predicted = (ground_truth, scores >= 0.5) if multi_label else (ground_truth.argmax(1), scores.argmax(1))
    assert actual["accuracy"] == metrics.accuracy_score(expected, predicted)
    assert actual["f1"] == pytest.approx(metrics.f1_score(expected, predicted, average="macro"))
    assert actual["precision"] == pytest.approx(metrics.precision_score(expected, predicted, average="macro"))
    assert actual["auc"] == pytest.approx(metrics.roc_auc_score(expected, scores, multi_class="ovr"))
    if not multi_label:
        assert np.allclose(
            actual["confusion"]["shares"], metrics.confusion_matrix(expected, predicted, normalize="true")
        )
        assert actual["rmse"] == pytest.approx(metrics.root_mean_squared_error(np.ones(80), scores[ground_truth]))


def test_map_scores_agree_with_scikit_learn():
    rng, accumulator = np.random.default_rng(0), MapAccumulator()
    masks = rng.random((3, 20, 20)) < 0.3
    heatmaps = (rng.random(masks.shape) * 150 + 100 * masks).astype(np.uint8)
    for heatmap, mask in zip(heatmaps, masks, strict=True):
        accumulator.add(heatmap, mask)
    scores, predicted = accumulator.compute_scores(0.5), heatmaps.ravel() / 255 >= 0.5
    assert scores["iou"] == pytest.approx(metrics.jaccard_score(masks.ravel(), predicted))
    assert (scores["f1"], scores["pointing"]) == (pytest.approx(metrics.f1_score(masks.ravel(), predicted)), 1)
