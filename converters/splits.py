"""Seeded splits that keep groups of near-duplicates together and stratify every label."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from codebrim_tools.imaging.duplicates import Signature, find_duplicate_pairs, label_connected_components
from codebrim_tools.storage.sources import split_name
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import SPLITS, Dataset, Sample
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger

DEFAULT_SPLIT = "70/10/20"
HOLDOUT_FRACTION = 1 / 8  # of the training images, where there is no `val`: the same ratio as 70/10
COPY_SUFFIX = re.compile(r"(__tile_\d+_\d+|\.rf\.[0-9a-f]{16,})$")


def parse_split(split: str) -> list[float]:
    try:
        ratios = [float(ratio.strip().rstrip("%")) for ratio in re.split("[/:]", split)]
    except ValueError:
        ratios = []
    if len(ratios) != 3 or not all(0 <= ratio < math.inf for ratio in ratios) or not any(ratios):
        raise CodebrimError(f"--split {split}: give train/val/test as percentages (70/10/20) or counts (840/0/212)")
    return ratios


def compute_split_sizes(split: str, image_count: int) -> list[int]:
    ratios = parse_split(split)
    if not any(math.isclose(sum(ratios), total, rel_tol=1e-3 * (total == 1)) for total in (1, 10, 100, image_count)):
        raise CodebrimError(f"--split {split}: the values add up to neither 100 nor the {image_count} usable images")
    return apportion_counts(ratios, image_count)


def apportion_counts(ratios: list[float], total: int) -> list[int]:
    """Integers that sum to `total`, proportional to `ratios`. A nonzero ratio gets at least 1 if `total` allows."""
    exact = np.array(ratios) / sum(ratios) * total
    sizes = np.floor(exact + 1e-9).astype(int)
    sizes[np.argsort(sizes - exact, kind="stable")[: total - sizes.sum()]] += 1
    for index in np.flatnonzero((sizes == 0) & (exact > 0)):
        if sizes.max() > 1:
            sizes[sizes.argmax()] -= 1
            sizes[index] = 1
    return sizes.tolist()


def group_images(dataset: Dataset, signatures: list[Signature]) -> Array:
    """A group index for each image. Near-duplicates share one, as do an image's tiles and Roboflow's copies of it."""
    first_index: dict[str, int] = {}
    pairs = find_duplicate_pairs(signatures) if signatures else []
    for index, sample in enumerate(dataset.samples):
        directory, stem, _ = split_name(sample.name)
        pairs.append((index, first_index.setdefault(f"{directory}/{COPY_SUFFIX.sub('', stem)}", index)))
        if sample.original:
            pairs.append((index, first_index.setdefault(sample.original.digest, index)))
    return label_connected_components(len(dataset.samples), pairs)


def list_duplicate_groups(dataset: Dataset, groups: Array) -> list[list[Sample]]:
    """The groups that hold more than one image."""
    members: dict[int, list[Sample]] = {}
    for group, sample in zip(groups.tolist(), dataset.samples, strict=True):
        members.setdefault(group, []).append(sample)
    return [samples for samples in members.values() if len(samples) > 1]


def stratify_groups(counts: Array, groups: Array, sizes: list[int], seed: int) -> Array:
    """The subset index of each image, given its label `counts` (N, C). Sizes are met exactly where the groups allow."""
    rng = np.random.default_rng(seed)
    group_sizes = np.bincount(groups)
    # Balanced: each class's boxes, the images that show it, and the defect-free images.
    features = np.column_stack([counts, counts > 0, counts.sum(1) == 0]).astype(float)
    features = features[:, features.any(0)]
    weights = np.zeros((len(group_sizes), features.shape[1]))
    np.add.at(weights, groups, features / features.sum(0))

    subsets = np.zeros(len(group_sizes), int)
    capacity = np.array(sizes)
    order = rng.permutation(len(group_sizes))
    for group in order[np.argsort(-group_sizes[order], kind="stable")]:
        cumulative = np.cumsum(capacity * (capacity >= group_sizes[group]))
        total = cumulative[-1]
        subsets[group] = np.searchsorted(cumulative, rng.integers(total), "right") if total else capacity.argmax()
        capacity[subsets[group]] -= group_sizes[group]

    fractions = np.array(sizes) / sum(sizes)
    excess = np.array([weights[subsets == index].sum(0) - fraction for index, fraction in enumerate(fractions)])
    scale = 1 / np.maximum(fractions, 1e-9)
    for _ in range(400):  # swap groups of one size, the best of 256 random pairs each time
        a, b = rng.integers(len(group_sizes), size=(2, 256))
        delta = weights[b] - weights[a]
        change = scale[subsets[a]] * (delta * (2 * excess[subsets[a]] + delta)).sum(1)
        change += scale[subsets[b]] * (delta * (delta - 2 * excess[subsets[b]])).sum(1)
        change[(group_sizes[a] != group_sizes[b]) | (subsets[a] == subsets[b])] = 0
        best = change.round(12).argmin()
        if change[best] < -1e-12:
            excess[subsets[a[best]]] += delta[best]
            excess[subsets[b[best]]] -= delta[best]
            subsets[[a[best], b[best]]] = subsets[[b[best], a[best]]]
    return subsets[groups]


def compute_splits(
    label_counts: Array,
    groups: Array,
    seed: int,
    *,
    split: str | None = None,
    folds: int | None = None,
    source_splits: Sequence[str | None] = (),
    require_val: bool = False,
) -> list[dict[str, Array]]:
    """The row indices of each of SPLITS: one mapping, or one for each of `folds`, where each row is `test` once.

    `label_counts` is (N, C) and `groups` is (N,). The precedence is `folds`, `split`, the rows' `source_splits` if
    any is set, DEFAULT_SPLIT. With `folds` or `require_val`, an empty `val` is filled from `train`.
    """
    rows, label_counts = np.arange(len(groups)), label_counts.astype(int)

    def stratify_rows(subset: Array, sizes: list[int]) -> Array:
        return stratify_groups(label_counts[subset], np.unique(groups[subset], return_inverse=True)[1], sizes, seed)

    if folds:
        if not 2 <= folds <= groups.max() + 1:
            raise CodebrimError(f"--folds {folds}: give 2 to {groups.max() + 1}, the number of distinct images")
        row_folds = stratify_rows(rows, apportion_counts([1] * folds, len(rows)))
        assignments = [np.where(row_folds == fold, "test", "train") for fold in range(folds)]
    elif split or not any(source_splits):
        assignments = [np.array(SPLITS)[stratify_rows(rows, compute_split_sizes(split or DEFAULT_SPLIT, len(rows)))]]
    else:
        assignments = [np.array(source_splits)]
    partitions = [{name: rows[assignment == name] for name in SPLITS} for assignment in assignments]
    for partition in partitions if folds or require_val else ():
        if len(train := partition["train"]) and not len(partition["val"]):
            is_val = stratify_rows(train, apportion_counts([1 - HOLDOUT_FRACTION, HOLDOUT_FRACTION], len(train))) == 1
            partition.update(train=train[~is_val], val=train[is_val])
    return partitions


def _apply_partition(dataset: Dataset, partition: dict[str, Array]) -> Dataset:
    samples = list(dataset.samples)
    for split, rows in partition.items():
        for row in rows.tolist():
            samples[row] = replace(samples[row], split=split)
    return replace(dataset, samples=samples)


def split_dataset(dataset: Dataset, groups: Array, split: str, seed: int) -> Dataset:
    (partition,) = compute_splits(dataset.count_labels(), groups, seed, split=split)
    sizes, requested = [len(rows) for rows in partition.values()], compute_split_sizes(split, len(groups))
    if sizes != requested:
        logger.warning("Near-duplicates stay together, so the split is %d/%d/%d, not %d/%d/%d", *sizes, *requested)
    return _apply_partition(dataset, partition)


def hold_out_validation(dataset: Dataset, groups: Array, seed: int) -> Dataset:
    """Move HOLDOUT_FRACTION of `train` to `val`. The other samples keep their split."""
    source_splits = ["train" if sample.split == "train" else "other" for sample in dataset.samples]
    (partition,) = compute_splits(dataset.count_labels(), groups, seed, source_splits=source_splits, require_val=True)
    return _apply_partition(dataset, partition)


def make_folds(dataset: Dataset, groups: Array, folds: int, seed: int) -> list[Dataset]:
    partitions = compute_splits(dataset.count_labels(), groups, seed, folds=folds)
    return [_apply_partition(dataset, partition) for partition in partitions]
