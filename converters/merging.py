"""Giving several datasets one class list."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import map_class_names
from codebrim_tools.structures.dataset import Dataset


def _align_dataset(dataset: Dataset, classes: tuple[str, ...], is_known: Array) -> Dataset:
    """`is_known` marks the columns of `dataset` that its samples may annotate."""
    columns = np.array(map_class_names(dataset.classes, classes), int)
    projection = columns[:, None] == np.arange(len(classes))
    samples = []
    for sample in dataset.samples:
        annotated = (sample.annotations.get_annotated_classes() & is_known) @ projection | sample.is_clean
        annotations = replace(
            sample.annotations, labels=sample.annotations.labels @ projection, annotated_classes=annotated
        )
        samples.append(replace(sample, annotations=annotations, coco_categories=None))
    return replace(dataset, classes=classes, samples=samples, states_annotated_classes=True)


def align_datasets(datasets: Sequence[Dataset], classes: Sequence[str] = ()) -> list[Dataset]:
    """The `datasets` with one class list, which starts with `classes`, and with each sample's `annotated_classes` set.

    Names are matched in their normalized form. A single dataset annotates the classes that it names. One of several
    annotates, and adds to the list, only those for which it has a label, unless it states them. A clean sample
    annotates every class.
    """
    merged, known_columns = list(classes), []
    for dataset in datasets:
        is_known = dataset.find_used_classes() | (len(datasets) == 1)
        for sample in dataset.samples if dataset.states_annotated_classes else ():
            is_known |= sample.annotations.get_annotated_classes() & (not sample.is_clean)
        known_columns.append(is_known)
        previous = tuple(merged)
        names = list(compress(dataset.classes, is_known))
        merged += [name for name, column in zip(names, map_class_names(names, previous), strict=True) if column < 0]
    return [
        _align_dataset(dataset, tuple(merged), known) for dataset, known in zip(datasets, known_columns, strict=True)
    ]
