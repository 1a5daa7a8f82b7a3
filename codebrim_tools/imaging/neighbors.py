"""Approximate nearest neighbors from a seeded forest of random projection trees."""

from collections.abc import Iterable, Iterator

import numpy as np

from codebrim_tools.structures.boxes import Array

MAX_EXHAUSTIVE_COUNT = 4096  # up to here, comparing all pairs costs about as much as the forest
_TREE_COUNT = 12


def list_buckets(descriptors: Array, bucket_size: int) -> Iterator[Array]:
    """Sorted rows of `descriptors` (N, D), at most `bucket_size` each. Near rows share a bucket in some tree."""
    rows = np.arange(len(descriptors))
    if len(rows) <= MAX_EXHAUSTIVE_COUNT:
        yield rows
        return
    rng, pending = np.random.default_rng(0), [rows] * _TREE_COUNT
    while pending:
        if len(rows := pending.pop()) <= bucket_size:
            yield np.sort(rows)
            continue
        sample = descriptors[rng.choice(rows, 16)]
        direction = rng.standard_normal(len(sample), np.float32) @ (sample - sample.mean(0))
        order = np.argsort(descriptors[rows] @ direction, kind="stable")
        pending += np.array_split(rows[order], 2)


def select_best_neighbors(blocks: Iterable[tuple[Array, Array, Array]], neighbor_count: int) -> set[tuple[int, int]]:
    """Sorted pairs of each row with its most similar columns, from `blocks` of (rows, columns, similarities)."""
    chunks = []
    for rows, columns, similarity in blocks:
        nearest = np.argpartition(-similarity, min(neighbor_count, len(columns) - 1), 1)[:, :neighbor_count]
        values = np.take_along_axis(similarity, nearest, 1)
        chunks.append((np.repeat(rows, nearest.shape[1]), columns[nearest].ravel(), values.ravel()))
    rows, columns, values = map(np.concatenate, zip(*chunks, strict=True))
    distinct = np.unique(rows * (columns.max() + 1) + columns, return_index=True)[1]
    order = distinct[np.lexsort((-values[distinct], rows[distinct]))]
    rows, columns = rows[order], columns[order]
    is_kept = np.arange(len(rows)) - np.searchsorted(rows, rows) < neighbor_count
    return set(map(tuple, np.sort(np.column_stack([rows, columns])[is_kept], 1).tolist()))
