"""Training on one fold of a cross-validation."""

from dataclasses import replace

from codebrim_tools.converters import splits
from codebrim_tools.imaging.duplicates import SIGNATURE_SIZE, Signature, compute_signature
from codebrim_tools.imaging.image_io import ImageFile
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.training.options import parse_fold


def _compute_sample_signature(sample: Sample) -> Signature:
    assert sample.image
    return compute_signature(ImageFile(sample.image, sample.size).decode(SIGNATURE_SIZE).pixels)


def assign_fold(dataset: Dataset, fold: str | None, seed: int) -> Dataset:
    """`dataset` with `fold` as its test split, in place of its own splits; unchanged if `fold` is None."""
    if not fold:
        return dataset
    number, fold_count = parse_fold(fold)
    results = list(map_readable_images(_compute_sample_signature, dataset.samples, "comparing images", dataset.issues))
    dataset = dataset.with_readable_samples([replace(sample, split=None) for sample, _ in results])
    groups = splits.group_images(dataset, [signature for _, signature in results])
    return splits.make_folds(dataset, groups, fold_count, seed)[number - 1]
