"""Staging: images upright and shrunk once, under generated names, with their splits assigned."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

from codebrim_tools.artifacts.run_directory import DataSummary, RunDirectory, StoredImage, summarize_images
from codebrim_tools.converters import splits, yolo
from codebrim_tools.converters.originals import identify_image
from codebrim_tools.imaging.duplicates import SIGNATURE_SIZE, Signature, compute_signature
from codebrim_tools.imaging.image_io import ImageFile
from codebrim_tools.storage.cache import get_cache_directory
from codebrim_tools.storage.files import compute_digest, compute_file_digest, write_file
from codebrim_tools.storage.sources import FileRef, escape_surrogates
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads, map_readable_images
from codebrim_tools.training.datasets import assign_splits

_SEEN_VAL_WARNING = "The base model was trained on the val images, so val figures overstate the fine-tuned model"


@dataclass(frozen=True)
class StagedDataset:
    dataset: Dataset  # its images are the cached copies, where there are some; sizes and boxes are the sources'
    images: list[StoredImage]  # one for each sample
    duplicates: list[tuple[StoredImage, str]]  # the excluded val and test images, each with the split it duplicates
    uncached: dict[str, int]  # by `StoredImage.file`, the size limit of each image that is still its source file

    def append_images(self, pairs: list[tuple[Sample, StoredImage]]) -> "StagedDataset":
        dataset = replace(self.dataset, samples=[*self.dataset.samples, *(sample for sample, _ in pairs)])
        return replace(self, dataset=dataset, images=[*self.images, *(image for _, image in pairs)])


def _cache_image(file: ImageFile, content_digest: str, max_image_size: int) -> FileRef | None:
    """The staged copy of `file`, verified against its checksum or else rebuilt; None if the cache is unwritable."""
    try:
        path = get_cache_directory("photos") / f"{content_digest}-{min(max_image_size, max(file.size))}.jpg"
    except (OSError, CodebrimError):
        file.decode(max_image_size)  # an undecodable image must be reported now
        return None
    checksum_path = path.with_suffix(".digest")
    with suppress(OSError):
        if checksum_path.read_bytes() == compute_file_digest(path).encode():
            return FileRef.from_path(path)
    jpeg = file.as_jpeg(max_image_size)
    with suppress(OSError, CodebrimError):
        write_file(path, jpeg)
        write_file(checksum_path, compute_digest(jpeg))
        return FileRef.from_path(path)
    return None


def _find_duplicates(
    dataset: Dataset, groups: Array, digests: list[set[str]], base_digests: Mapping[str, Collection[str]]
) -> dict[int, str]:
    """By sample index, the split of which a val or test image is a near-duplicate: train, or for a test image val."""
    duplicates: dict[int, str] = {}
    for source_split, later_splits in (("train", ("val", "test")), ("val", ("test",))):
        indices = [index for index, sample in enumerate(dataset.samples) if sample.split == source_split]
        seen_groups = set(groups[indices].tolist())
        seen_digests = set(base_digests.get(source_split, ())).union(*(digests[index] for index in indices))
        for index, sample in enumerate(dataset.samples):
            if sample.split in later_splits and (groups[index] in seen_groups or digests[index] & seen_digests):
                duplicates.setdefault(index, source_split)
    return duplicates


def _warn_of_duplicates(names: list[str]) -> None:
    if names:
        message = "%d val or test images duplicate images of another split, and are left out: %s"
        logger.warning(message, len(names), format_name_list(names))


def stage_dataset(
    dataset: Dataset,
    max_image_size: int,
    split: str | None,
    split_seed: int,
    base_digests: Mapping[str, Collection[str]] | None = None,
    keep_val_duplicates: bool = False,
) -> StagedDataset:
    """Shrink the images to `max_image_size`, assign splits, and exclude val and test images that the model has seen.

    `base_digests` are the images of the model that is fine-tuned, by split. The cache is keyed by content.
    """

    def stage_sample(sample: Sample) -> tuple[FileRef | None, str, Signature]:
        assert sample.image
        file = ImageFile(sample.image, sample.size)
        digest, signature = compute_digest(file.data), compute_signature(file.decode(SIGNATURE_SIZE).pixels)
        return _cache_image(file, digest, max_image_size), digest, signature

    results = map_readable_images(stage_sample, dataset.samples, "staging images", dataset.issues)
    staged = [(sample, *result) for sample, result in results]
    samples = [replace(s, name=escape_surrogates(s.name), image=copy or s.image) for s, copy, _, _ in staged]
    dataset = dataset.with_readable_samples(samples)
    _, copies, file_digests, signatures = zip(*staged, strict=True)
    groups = splits.group_images(dataset, list(signatures))
    dataset = assign_splits(dataset, groups, split, split_seed)
    originals = [sample.original for sample in dataset.samples]
    digests = [{digest, item.digest if item else digest} for item, digest in zip(originals, file_digests, strict=True)]

    def find_duplicates(seen_digests: Mapping[str, Collection[str]]) -> dict[int, str]:
        duplicates = _find_duplicates(dataset, groups, digests, seen_digests)
        return {i: s for i, s in duplicates.items() if dataset.samples[i].split == "test" or not keep_val_duplicates}

    def select_distinct() -> Dataset:
        return replace(dataset, samples=[s for index, s in enumerate(dataset.samples) if index not in duplicates])

    duplicates = find_duplicates(base_digests or {})
    if not select_distinct().select_split("val").count_labels().any() and base_digests:
        # The base model was trained on all of them, and checkpoints must still be chosen on something.
        logger.warning(_SEEN_VAL_WARNING)
        duplicates = {i: source for i, source in duplicates.items() if dataset.samples[i].split == "test"}
        duplicates |= {i: source for i, source in find_duplicates({}).items() if dataset.samples[i].split == "val"}
    for name in ("train", "val"):
        if not select_distinct().select_split(name).count_labels().any():
            raise CodebrimError(f"the {name} split holds no labelled box; add images, or give another --split")
    files = [f"{sample.split}/{index:06d}.jpg" for index, sample in enumerate(dataset.samples, 1)]
    images = list(map(StoredImage.from_sample, dataset.samples, files, file_digests))
    _warn_of_duplicates([images[index].name for index in duplicates])
    return StagedDataset(
        select_distinct(),
        [image for index, image in enumerate(images) if index not in duplicates],
        [(images[index], source_split) for index, source_split in duplicates.items()],
        {image.file: max_image_size for image, copy in zip(images, copies, strict=True) if not copy},
    )


def split_original_images(
    dataset: Dataset, split: str | None, split_seed: int, base_digests: Mapping[str, Collection[str]]
) -> Dataset:
    """As `stage_dataset`, but the samples keep their images and need no boxes."""

    def inspect_sample(sample: Sample) -> tuple[Signature, set[str]]:
        assert sample.image
        file = ImageFile(sample.image, sample.size)
        return compute_signature(file.decode(SIGNATURE_SIZE).pixels), set(identify_image(file.data).aliases)

    results = list(map_readable_images(inspect_sample, dataset.samples, "comparing images", dataset.issues))
    dataset = dataset.with_readable_samples([replace(s, name=escape_surrogates(s.name)) for s, _ in results])
    signatures, digests = map(list, zip(*(result for _, result in results), strict=True))
    groups = splits.group_images(dataset, signatures)
    dataset = assign_splits(dataset, groups, split, split_seed)
    duplicates = _find_duplicates(dataset, groups, digests, base_digests)
    val_indices = {index for index, sample in enumerate(dataset.samples) if sample.split == "val"}
    if (
        base_digests and val_indices and val_indices <= duplicates.keys()
    ):  # thresholds must still be chosen on something
        logger.warning(_SEEN_VAL_WARNING)
        duplicates = {index: source for index, source in duplicates.items() if index not in val_indices}
        duplicates |= _find_duplicates(dataset, groups, digests, {})
    _warn_of_duplicates([dataset.samples[index].name for index in duplicates])
    dataset = replace(dataset, samples=[s for index, s in enumerate(dataset.samples) if index not in duplicates])
    for name in ("train", "val"):
        if not dataset.select_split(name).samples:
            raise CodebrimError(f"the {name} split holds no image; add images, or give another --split")
    return dataset


def summarize_data(staged: StagedDataset, base_digests: dict[str, set[str]]) -> DataSummary:
    summary = summarize_images(staged.images)
    digests = {split: {*values, *base_digests.get(split, ())} for split, values in summary.digests.items()}
    duplicates: dict[str, list[str]] = {}
    for image, source_split in staged.duplicates:
        digests[source_split] |= image.digests
        duplicates.setdefault(image.split, []).append(image.digest)
    return DataSummary({split: sorted(values) for split, values in digests.items()}, summary.trained_size, duplicates)


def copy_into_run(staged: StagedDataset, run: RunDirectory) -> None:
    """Make the run's data/ a YOLO dataset of exactly the `staged` images. Some of them may be there already."""

    def copy_image(pair: tuple[Sample, StoredImage]) -> Sample:
        sample, image = pair
        assert sample.image
        file, max_image_size = ImageFile(sample.image, sample.size), staged.uncached.get(image.file)
        write_file(run.data / image.file, file.as_jpeg(max_image_size) if max_image_size else file.data)
        boxes = replace(sample.annotations, masks=None, annotated_classes=None)  # darknet reads no polygons
        return replace(sample, name=image.file.partition("/")[2], annotations=boxes)

    pairs = list(zip(staged.dataset.samples, staged.images, strict=True))
    samples = list(map_in_threads(copy_image, pairs, "copying images"))
    image_paths = {run.data / image.file for image in staged.images}
    for path in list(run.data.rglob("*")):
        if path.is_file() and path not in image_paths:
            path.unlink()
    for name, content in yolo.write_labels(replace(staged.dataset, samples=samples), IssueLog()):
        (run.data / name).write_text(str(content), "utf-8")


def describe_data_difference(previous: list[StoredImage], current: list[StoredImage]) -> str | None:
    """A description of the first difference between `previous` and `current`, or None."""
    old, new = ({image.name: image for image in images} for images in (previous, current))
    common_names = sorted(old.keys() & new.keys())
    get_labels = attrgetter("boxes", "labels", "difficult", "crowd", "annotated_classes")
    for description, names in (
        ("images were removed", sorted(old.keys() - new.keys())),
        ("images were added", sorted(new.keys() - old.keys())),
        ("images have changed", [name for name in common_names if old[name].digest != new[name].digest]),
        ("labels have changed", [name for name in common_names if get_labels(old[name]) != get_labels(new[name])]),
        ("images are in another split", [name for name in common_names if old[name].split != new[name].split]),
    ):
        if names:
            return f"{description}: {format_name_list(names, 3)}"
    return None
