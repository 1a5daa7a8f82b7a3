"""`convert`: any dataset to another label format."""

from pathlib import Path

from codebrim_tools.converters.conversion import (
    LABEL_FORMATS,
    MASK_FORMATS,
    Conversion,
    ConversionOptions,
    write_conversion,
)
from codebrim_tools.converters.output_files import SUMMARY_FILE, list_replaceable_entries
from codebrim_tools.converters.read import ReadOptions, read_dataset
from codebrim_tools.storage import output_directory
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures.dataset import Dataset
from codebrim_tools.system.errors import CodebrimError, validate_minimums
from codebrim_tools.system.logging import logger


def _validate_label_kind(dataset: Dataset, data: PathLike, to: str) -> None:
    if dataset.has_cells:
        raise CodebrimError(
            f"{data}: labels cells or whole patches, which are not boxes and cannot be converted; "
            "give it to `train`, `eval` or `classify` as it is"
        )
    if not dataset.classes:
        raise CodebrimError(f"{data}: holds only clean images, so it names no class; name them with --classes")
    if to in MASK_FORMATS and not dataset.has_masks and dataset.find_used_classes().any():
        raise CodebrimError(f"{data}: has boxes but no masks or polygons, which --to {to} needs; use --to yolo or coco")


def convert(
    data: PathLike,
    out: PathLike,
    *,
    to: str = "yolo",
    split: str | None = None,
    folds: int | None = None,
    seed: int = 0,
    max_side: int | None = None,
    tiles: int | None = None,
    labels_only: bool = False,
    read: ReadOptions | None = None,
) -> Conversion:
    """Write `data` to the directory `out`, atomically. Its splits are kept unless `split` or `folds` is set."""
    if to not in LABEL_FORMATS:
        raise CodebrimError(f"--to {to}: choose one of {', '.join(LABEL_FORMATS)}")
    if split and folds is not None:
        raise CodebrimError("--split and --folds exclude each other; give one")
    if labels_only and (tiles or max_side):
        raise CodebrimError("--tiles and --max-side change images, which --labels-only does not write; leave one out")
    validate_minimums(max_side=(max_side, 16), tiles=(tiles, 32), folds=(folds, 2), seed=(seed, 0))
    directory, options = Path(out), ConversionOptions(to, split, folds, seed, max_side, tiles, labels_only)
    entries = output_directory.list_visible_entries(directory)
    output_directory.validate_output_directory(directory, [data], record=SUMMARY_FILE, replaced_entries=entries)
    with output_directory.lock_output_directory(directory, create=False):
        stale_names = list_replaceable_entries(directory)
        dataset = read_dataset(data, read, require_images=not labels_only)
        _validate_label_kind(dataset, data, to)
        if to.startswith("yolo") and "images" in directory.resolve().parts:
            logger.warning("%s lies in a directory named `images`, so Ultralytics will not find its labels", out)
        with output_directory.write_directory_atomically(directory, stale_names) as staging_directory:
            result = write_conversion(dataset, staging_directory, options)
            list_replaceable_entries(directory)  # a user may have edited the previous conversion meanwhile
    return result
