import numpy as np
import pytest

from codebrim_tools.eval.matching import _iterate_candidates
from codebrim_tools.structures.boxes import compute_iou


@pytest.mark.parametrize("seed", range(3))
def test_indexed_candidates_are_few_and_include_every_overlap(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 1000, (2, 1500, 2))
    xyxy, target_xyxy = np.concatenate([corners, corners + rng.uniform(0, 40, corners.shape)], 2)
    keys, target_keys = rng.choice(4, (2, 1500), p=[0.02, 0.6, 0.03, 0.35])
    sources, targets = np.hstack(
        [np.stack(chunk) for chunk in _iterate_candidates(keys, xyxy, target_keys, target_xyxy, True)]
    )
    counts = np.zeros((1500, 1500), int)
    np.add.at(counts, (sources, targets), 1)
    is_same_group = keys[:, None] == target_keys
    assert (counts[is_same_group & (compute_iou(xyxy[:, None], target_xyxy) > 0)] == 1).all()
    assert not counts[~is_same_group].any()
    assert counts.sum() < is_same_group.sum() / 50
