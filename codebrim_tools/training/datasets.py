"""Several datasets in one training: reading, merging, and assigning each one its own splits."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from codebrim_tools.converters import splits
from codebrim_tools.converters.merging import align_datasets
from codebrim_tools.converters.read import ReadOptions, read_dataset
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.sources import escape_surrogates
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.logging import logger

DataPaths = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class MergedDataset(Dataset):
    """Each sample's name starts with the name of its dataset and a slash."""


def list_data_paths(data: DataPaths) -> list[PathLike]:
    paths = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not paths:
        raise CodebrimError("`data` is empty; give at least one dataset")
    return paths


def read_datasets(paths: Sequence[PathLike], options: ReadOptions | None) -> dict[str, Dataset]:
    """The datasets by file name, with one class list and one `IssueLog`. Equal file names are numbered."""
    datasets: dict[str, Dataset] = {}
    issues = IssueLog()
    resolved_paths = [Path(path).resolve() for path in paths]
    for path, resolved_path in zip(paths, resolved_paths, strict=True):
        if resolved_paths.count(resolved_path) > 1:
            raise CodebrimError(f"{path}: is given twice; give each dataset once")
        name = escape_surrogates(resolved_path.name)
        candidates = itertools.chain([name], (f"{name}-{index}" for index in itertools.count(2)))
        dataset = read_dataset(path, options)
        for kind, entries in dataset.issues.items():
            issues[kind] += entries
        datasets[next(key for key in candidates if key not in datasets)] = replace(dataset, issues=issues)
    return align_classes(datasets) if len(datasets) > 1 else datasets


def align_classes(datasets: Mapping[str, Dataset], classes: Sequence[str] = ()) -> dict[str, Dataset]:
    return dict(zip(datasets, align_datasets(list(datasets.values()), classes), strict=True))


def has_cells(dataset: Dataset) -> bool:
    return any(sample.annotations.has_cells for sample in dataset.samples)


def has_masks(dataset: Dataset) -> bool:
    return any(sample.annotations.masks is not None and any(sample.annotations.masks) for sample in dataset.samples)


def select_detector_datasets(datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """The datasets without cells; none if the cells are the only labels."""
    selected = {name: dataset for name, dataset in datasets.items() if not has_cells(dataset)}
    has_boxes = any(dataset.find_used_classes().any() for dataset in selected.values())
    return selected if has_boxes or len(selected) == len(datasets) else {}


def get_merged_name(datasets: Mapping[str, Dataset], dataset_name: str, sample_name: str) -> str:
    """The name that a sample has in `merge_datasets(datasets)`."""
    return escape_surrogates(f"{dataset_name}/{sample_name}" if len(datasets) > 1 else sample_name)


def merge_datasets(datasets: Mapping[str, Dataset]) -> Dataset:
    """One dataset of `datasets`, which share their classes and their `IssueLog`."""
    first = next(iter(datasets.values()))
    if len(datasets) == 1:
        return first
    samples = [
        replace(sample, name=get_merged_name(datasets, name, sample.name))
        for name, dataset in datasets.items()
        for sample in dataset.samples
    ]
    return MergedDataset(first.classes, samples, issues=first.issues)


def apply_splits(datasets: Mapping[str, Dataset], merged: Dataset) -> dict[str, Dataset]:
    """`datasets` with the samples and splits of `merged`, which derives from `merge_datasets(datasets)`."""
    split_by_name, result = {sample.name: sample.split for sample in merged.samples}, {}
    for name, dataset in datasets.items():
        pairs = (
            (sample, split_by_name.get(get_merged_name(datasets, name, sample.name))) for sample in dataset.samples
        )
        result[name] = replace(dataset, samples=[replace(sample, split=split) for sample, split in pairs if split])
    return result


def assign_splits(dataset: Dataset, groups: Array, split: str | None, seed: int) -> Dataset:
    """Split each source dataset that has no splits, or every one if `split` is given, and hold out a missing `val`.

    `groups` (N,) are those of near-duplicates. A val image that duplicates a training image does not count.
    """
    is_merged, samples = isinstance(dataset, MergedDataset), list(dataset.samples)
    sources = np.array([sample.name.partition("/")[0] if is_merged else "" for sample in samples])
    for source in dict.fromkeys(sources.tolist()):
        rows = np.flatnonzero(sources == source)
        subset = replace(dataset, samples=[samples[row] for row in rows])
        subset_groups = np.unique(groups[rows], return_inverse=True)[1]
        if split or not subset.has_splits:
            subset = splits.split_dataset(subset, subset_groups, split or splits.DEFAULT_SPLIT, seed)
        split_names = np.array([sample.split or "" for sample in subset.samples])
        train_groups = subset_groups[split_names == "train"]
        if len(train_groups) and np.isin(subset_groups[split_names == "val"], train_groups).all():
            subset = splits.hold_out_validation(subset, subset_groups, seed)
            held_out_count = len(subset.select_split("val").samples) - np.count_nonzero(split_names == "val")
            message = "%s has no separate val split, so %d training images are held out as one"
            logger.info(message, source or "The data", held_out_count)
        for row, sample in zip(rows, subset.samples, strict=True):
            samples[row] = sample
    return replace(dataset, samples=samples)
