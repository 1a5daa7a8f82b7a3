from dataclasses import replace

import numpy as np
from builders import create_texture

from codebrim_tools.imaging import duplicates, neighbors


def test_the_index_finds_mirrored_and_rotated_copies(monkeypatch):
    rng, signature = np.random.default_rng(0), duplicates.compute_signature(create_texture((64, 64)))
    originals = rng.standard_normal((600, 16, 16), np.float32)
    copies = [np.rot90(image[:: index % 2 * 2 - 1], index // 2) for index, image in enumerate(originals)]
    thumbnails = np.concatenate([originals, copies + rng.normal(0, 0.1, originals.shape)])
    signatures = [replace(signature, thumbnail=image / np.linalg.norm(image)) for image in thumbnails]
    monkeypatch.setattr(neighbors, "MAX_EXHAUSTIVE_COUNT", 0)
    identical_pairs, _ = duplicates._propose_pairs(signatures)
    assert {(a, b) for a, b in identical_pairs if a != b} == {(index, index + 600) for index in range(600)}


def test_comparisons_grow_linearly():
    descriptors = np.random.default_rng(0).standard_normal((40_000, 4), np.float32)
    small, large = (
        sum(len(bucket) ** 2 for bucket in neighbors.list_buckets(descriptors[:count], 256)) for count in (5000, 40_000)
    )
    assert large <= 8.1 * small
