"""The pairs of images that may overlap: a bounded number for each image."""

from collections.abc import Sequence

import numpy as np

from codebrim_tools.measurement.features import ImageFeatures
from codebrim_tools.structures.boxes import Array
from codebrim_tools.system.parallel import map_in_threads

Position = tuple[float, float]  # latitude, longitude

_SEQUENCE_NEIGHBOR_COUNT = 2
_POSITION_NEIGHBOR_COUNT = 4
_DESCRIPTOR_NEIGHBOR_COUNT = 8
_INDEXED_FEATURE_COUNT = 256
_INDEX_DIMENSION = 32
_MIN_VOTE_COUNT = 3
_MAX_DISTANCE_RATIO = 0.6  # of squared distances, relative to the last neighbor


def _find_position_pairs(positions: Sequence[Position | None], queries: Array, targets: Array) -> set[tuple[int, int]]:
    from scipy.spatial import KDTree

    latitudes, longitudes = np.radians([position or (np.nan, np.nan) for position in positions]).T
    vectors = np.stack([np.cos(longitudes), np.sin(longitudes), np.tan(latitudes)], 1) * np.cos(latitudes)[:, None]
    queries, targets = (indices[np.isfinite(latitudes[indices])] for indices in (queries, targets))
    if not (len(queries) and len(targets)):
        return set()
    neighbor_ranks = range(1, min(_POSITION_NEIGHBOR_COUNT + 1, len(targets)) + 1)
    neighbors = targets[KDTree(vectors[targets]).query(vectors[queries], list(neighbor_ranks))[1]]
    return {(query, target) for query, row in zip(queries.tolist(), neighbors.tolist(), strict=True) for target in row}


def _find_descriptor_pairs(features: Sequence[ImageFeatures], queries: Array, targets: Array) -> set[tuple[int, int]]:
    """Each descriptor votes for the images of its distinctly nearest neighbors in an approximate index."""
    import cv2

    descriptors = [image_features.descriptors[:_INDEXED_FEATURE_COUNT] for image_features in features]
    owners = np.repeat(targets, [len(descriptors[target]) for target in targets])
    if len(owners) < 2 * _INDEX_DIMENSION:
        return set()
    database = np.concatenate([descriptors[target] for target in targets])
    basis = np.linalg.eigh(np.cov(database[:: len(database) // 5000 + 1].T))[1][:, -_INDEX_DIMENSION:]
    basis = basis.astype(np.float32)
    projected = np.concatenate([descriptors[target] @ basis for target in targets])
    cv2.setRNGSeed(0)
    index = cv2.flann.Index(projected, {"algorithm": 1, "trees": 4})

    def find_pairs(query: int) -> list[tuple[int, int]]:
        neighbors, distances = index.knnSearch(descriptors[query] @ basis, 10, params={"checks": 32})
        votes = owners[neighbors[distances < _MAX_DISTANCE_RATIO * distances[:, -1:]]]
        images, counts = np.unique(votes[votes != query], return_counts=True)
        best = np.argsort(-counts, kind="stable")[:_DESCRIPTOR_NEIGHBOR_COUNT]
        return [(query, image) for image in images[best[counts[best] >= _MIN_VOTE_COUNT]].tolist()]

    textured_queries = [query for query in queries.tolist() if len(descriptors[query])]
    return {pair for pairs in map_in_threads(find_pairs, textured_queries, "finding overlaps") for pair in pairs}


def find_candidate_pairs(
    features: Sequence[ImageFeatures], positions: Sequence[Position | None] | None = None
) -> list[tuple[int, int]]:
    """Pairs (i, j) with i < j within one survey, whose `features` are in capture order."""
    indices = np.arange(len(features))
    pairs = {(i, j) for j in range(len(features)) for i in range(max(j - _SEQUENCE_NEIGHBOR_COUNT, 0), j)}
    pairs |= _find_descriptor_pairs(features, indices, indices)
    if positions and any(positions):
        pairs |= _find_position_pairs(positions, indices, indices)
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})


def find_cross_survey_pairs(
    features: Sequence[ImageFeatures], previous_count: int, positions: Sequence[Position | None] | None = None
) -> list[tuple[int, int]]:
    """Pairs (i, j) with i < `previous_count` <= j, where `features` lists the previous survey's images first."""
    previous, current = np.split(np.arange(len(features)), [previous_count])
    pairs = set()
    for queries, targets in ((previous, current), (current, previous)):
        pairs |= _find_descriptor_pairs(features, queries, targets)
        if positions:
            pairs |= _find_position_pairs(positions, queries, targets)
    return sorted({(min(pair), max(pair)) for pair in pairs})
