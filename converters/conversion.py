"""Writing a dataset in another format: resizing, tiling, splitting, and the label files."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from codebrim_tools.converters import coco, label_studio, mask_directories, splits, voc, yolo, yolo_segmentation
from codebrim_tools.converters.originals import embed_original
from codebrim_tools.converters.output_files import SUMMARY_FILE, OutputWriter, assign_output_names, compute_fingerprint
from codebrim_tools.converters.tiles import generate_tiles
from codebrim_tools.imaging.duplicates import SIGNATURE_SIZE, Signature, compute_signature
from codebrim_tools.imaging.image_io import ImageFile, encode_jpeg, limit_image_size
from codebrim_tools.storage.files import compute_digest, format_json
from codebrim_tools.structures.dataset import ANNOTATED_FILE, Dataset, OriginalImage, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.fork import map_halves
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.system.summary import summarize_fields

LABEL_FORMATS = {
    "yolo": yolo,
    "voc": voc,
    "coco": coco,
    "yolo-seg": yolo_segmentation,
    "masks": mask_directories,
    "label-studio": label_studio,
}
BOX_FORMATS, MASK_FORMATS = ("yolo", "voc"), ("yolo-seg", "masks")  # those that hold only boxes, or only masks
_POOL = "pool"  # the subdirectory that holds images until their split is known


class ConversionOptions(NamedTuple):
    format: str
    split: str | None
    folds: int | None
    seed: int
    max_image_size: int | None
    tile_size: int | None
    labels_only: bool


@dataclass(frozen=True)
class Conversion:
    """What was written. With folds, the counts are those of the first."""

    source_format: str
    format: str
    photos: dict[str, int]  # image count of each split, tiles included
    labels: dict[str, dict[str, int]]  # for each class and split
    split_by: str
    notes: IssueLog

    __repr__ = summarize_fields


def _get_pool_path(sample: Sample) -> str:
    return f"{_POOL}/{sample.name}"


def _write_images(
    sample: Sample, file: ImageFile, writer: OutputWriter, get_path: Callable[[Sample], str], options: ConversionOptions
) -> list[Sample]:
    """Write the image of `sample` and its tiles. Returns the samples of those files."""
    size, content = limit_image_size(sample.size, options.max_image_size), file.as_jpeg(options.max_image_size)
    outputs = [sample]
    if size != sample.size:
        outputs = [replace(sample, size=size, annotations=sample.annotations.rescale_to(sample.size, size))]
    if options.tile_size or content is not file.data:  # a byte-for-byte copy keeps its digest and its comment
        original = sample.original or OriginalImage(compute_digest(file.data), sample.size)
        if content is not file.data:
            content = embed_original(content, size, original)
        scale = max(original.size) / max(sample.size)
        for tile, window in generate_tiles(sample, options.tile_size) if options.tile_size else ():
            tile_original = replace(original, size=(round(tile.size[0] * scale), round(tile.size[1] * scale)))
            jpeg = encode_jpeg(file.decode(None).pixels[window])
            writer.write_file(get_path(tile), embed_original(jpeg, tile.size, tile_original))
            outputs.append(tile)
    writer.write_file(get_path(sample), content)
    return outputs


def write_label_files(dataset: Dataset, label_format: str, writer: OutputWriter, prefix: str, issues: IssueLog) -> None:
    def write_files(files: Iterable[tuple[str, str | bytes]]) -> dict[str, int]:
        for name, content in files:
            writer.write_file(prefix + name, content)
        return writer.checksums

    if generate_files := getattr(LABEL_FORMATS[label_format], "generate_sample_files", None):
        # Masks are read from the source on demand.
        can_fork = all(sample.image.source.is_fork_safe for sample in dataset.samples if sample.image)
        _, checksums = map_halves(lambda chunk: write_files(generate_files(dataset, chunk)), dataset.samples, can_fork)
        writer.checksums |= checksums
    write_files(LABEL_FORMATS[label_format].generate_dataset_files(dataset, issues))


def write_conversion(dataset: Dataset, directory: Path, options: ConversionOptions) -> Conversion:
    """Write the images, labels and summary of `dataset` to the empty `directory`."""
    issues, label_format, writer = dataset.issues, LABEL_FORMATS[options.format], OutputWriter(directory)
    split, folds, seed = options.split or splits.DEFAULT_SPLIT, options.folds, options.seed
    if any(sample.image for sample in dataset.samples):
        issues["missing_photo"] += [sample.name for sample in dataset.samples if not sample.image]
        dataset = replace(dataset, samples=[sample for sample in dataset.samples if sample.image])
    needs_split = bool(options.split or folds or not dataset.has_splits)
    splits.compute_split_sizes(split, len(dataset.samples))  # reject a bad --split before any image is converted
    names = assign_output_names(dataset, keep_suffix=options.labels_only)
    get_path = _get_pool_path if needs_split else label_format.get_image_path

    def convert_sample(index: int) -> tuple[list[Sample], Signature | None]:
        sample = dataset.samples[index].with_name(names[index])
        if not sample.image or (options.labels_only and not needs_split):
            return [sample], None
        file = ImageFile(sample.image, sample.size)
        signature = compute_signature(file.decode(SIGNATURE_SIZE).pixels) if needs_split else None
        return [sample] if options.labels_only else _write_images(sample, file, writer, get_path, options), signature

    if options.labels_only and not needs_split:  # no image is read, so threads would only add overhead
        converted = {index: convert_sample(index) for index in range(len(names))}
    else:
        converted = dict(map_readable_images(convert_sample, range(len(names)), "converting", issues))
    dataset = dataset.with_readable_samples([dataset.samples[index] for index in converted])
    if options.format in BOX_FORMATS and dataset.has_masks:
        for sample in dataset.samples:
            issues["masks_lost"] += [sample.name] * (len(sample.annotations) - sample.annotations.count_plain_boxes())
    variants, split_by = [dataset], "the source's own splits"
    if needs_split:
        groups = splits.group_images(dataset, [signature for _, signature in converted.values() if signature])
        for group in splits.list_duplicate_groups(dataset, groups):
            issues["duplicate_photo"].append(", ".join(sample.name for sample in group))
        split_by = f"{f'{folds} folds' if folds else split}, seed {seed}"
        if folds:
            variants = splits.make_folds(dataset, groups, folds, seed)
        else:
            variants = [splits.split_dataset(dataset, groups, split, seed)]
    for fold, variant in reversed(list(enumerate(variants, 1))):
        prefix = f"fold{fold}/" if folds else ""
        samples = [
            output if output.split == sample.split else replace(output, split=sample.split)
            for sample, (outputs, _) in zip(variant.samples, converted.values(), strict=True)
            for output in outputs
        ]
        output_dataset = replace(variant, samples=samples)
        for sample in samples if needs_split and not options.labels_only else ():
            writer.transfer_file(_get_pool_path(sample), prefix + label_format.get_image_path(sample), move=fold == 1)
        write_label_files(output_dataset, options.format, writer, prefix, issues if fold == 1 else IssueLog())
        if dataset.states_annotated_classes:
            is_annotated = np.all([sample.annotations.get_annotated_classes() for sample in samples], 0)
            names_text = "".join(f"{name}\n" for name in compress(dataset.classes, is_annotated))
            writer.write_file(prefix + ANNOTATED_FILE, names_text)
    shutil.rmtree(directory / _POOL, ignore_errors=True)
    result = Conversion(dataset.format, options.format, *output_dataset.count_by_split(), split_by, issues)
    summary = vars(result) | {"notes": issues.list_entries(), "fingerprint": compute_fingerprint(writer.checksums)}
    writer.write_file(SUMMARY_FILE, format_json(summary))
    return result
