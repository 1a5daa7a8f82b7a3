"""Reading DATA: detect the format, pair labels with images, and normalize the boxes."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from codebrim_tools.converters import mask_directories, yolo
from codebrim_tools.converters.formats import parse_labels
from codebrim_tools.converters.mask_files import MaskSource
from codebrim_tools.converters.normalization import normalize_annotations
from codebrim_tools.converters.originals import read_header_and_original
from codebrim_tools.converters.pairing import ImageIndex
from codebrim_tools.converters.record import (
    MAX_FRACTION,
    NORMALIZED_PROBLEM,
    ParseContext,
    ParsedBox,
    ParsedDataset,
    ParsedImage,
)
from codebrim_tools.converters.source_splits import find_split_lists, read_split_lists
from codebrim_tools.converters.split_names import get_directory_split
from codebrim_tools.imaging.image_io import ImageHeader
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.sources import DirectorySource, FileRef, FileSource, open_source
from codebrim_tools.structures.class_names import map_class_names
from codebrim_tools.structures.dataset import ANNOTATED_FILE, Dataset, OriginalImage, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError, UnreadableImageError, format_name_list
from codebrim_tools.system.fork import MIN_FORKED_FILES, run_in_background


@dataclass(frozen=True)
class ReadOptions:
    """How to read DATA."""

    format: str | None = None  # needed only where a directory holds labels in several formats
    classes: str | None = None  # `A,B=C+D`: keep A, then C and D merged as B
    negatives: bool = False  # take images without labels as defect-free


def _open_dataset_source(path: Path) -> tuple[FileSource, str | None]:
    """The source that holds the images and labels, and the label or settings file that the user named, if any."""
    source, entry_file = open_source(path)
    directory = source.path.resolve()
    if entry_file and directory.name.lower() == "annotations":
        return DirectorySource(directory.parent), f"{directory.name}/{entry_file}"
    if entry_file and entry_file.lower().endswith((".yaml", ".yml")):
        setting = yolo.read_yaml_settings(ParseContext(source, IssueLog()), entry_file).get("path")
        if os.path.isdir(root := directory / (setting if isinstance(setting, str) else "")):
            return DirectorySource(root), str(directory / entry_file)
    return source, entry_file


def _list_source_classes(class_spec: str | None) -> list[str]:
    """The source classes that `class_spec` names, for a dataset whose files name none."""
    items = class_spec.split(",") if class_spec else []
    return list(dict.fromkeys(name.strip() for item in items for name in item.rpartition("=")[2].split("+")))


def _read_annotated_classes(context: ParseContext, parsed: ParsedDataset) -> list[str] | None:
    """The classes that ANNOTATED_FILE lists, in the spelling of the labels. Others are added to `parsed.classes`."""
    files = [
        name for name in context.source.list_by_suffix(ANNOTATED_FILE) if Path(name).name.lower() == ANNOTATED_FILE
    ]
    if not files:
        return None
    if len(files) > 1:
        raise context.make_error(files[1], f"a dataset has one {ANNOTATED_FILE}; give each directory as a dataset")
    names = list(dict.fromkeys(context.source.read_names(files[0])))
    columns = map_class_names(names, parsed.classes)
    names = [parsed.classes[column] if column >= 0 else name for name, column in zip(names, columns, strict=True)]
    parsed.classes = list(dict.fromkeys(parsed.classes + names))
    return names


def _find_box_masks(context: ParseContext, index: ImageIndex, parsed: ParsedDataset) -> dict[str, dict[str, str]]:
    """The mask files of each image of a dataset of boxes."""
    files = (
        [] if parsed.has_cells or parsed.format == "masks" else mask_directories.list_directory_masks(context.source)
    )
    if not files:
        return {}
    return mask_directories.pair_mask_files(replace(context, issues=IssueLog()), files, index, parsed.classes)


def select_classes(known: list[str], class_spec: str | None) -> tuple[tuple[str, ...], dict[str, int]]:
    """The dataset's classes, and the column of each source class that is kept."""
    classes: dict[str, int] = {}
    if class_spec is None:  # macOS stores `é` as two characters
        all_columns = {name: classes.setdefault(unicodedata.normalize("NFC", name), len(classes)) for name in known}
        return tuple(classes), all_columns
    columns: dict[str, int] = {}
    for item in map(str.strip, class_spec.split(",")):
        new, renamed, old = (item, "", item) if item in known else item.partition("=")
        old_names = [item] if not renamed else [old.strip()] if old.strip() in known else old.split("+")
        for name in map(str.strip, old_names):
            (column,) = map_class_names([name], known)
            name = known[column] if column >= 0 else name
            if name not in known or name in columns or not new.strip():
                problem = "is given twice" if name in columns else f"is not one of {format_name_list(known, 20)}"
                raise CodebrimError(f"--classes: `{name}` {problem}; write it as Kept,New=Old1+Old2")
            columns[name] = classes.setdefault(new.strip(), len(classes))
    return tuple(classes), columns


def _validate_records(context: ParseContext, parsed: ParsedDataset) -> None:
    """Reject pixel coordinates that are really fractions, and archive names that keep labels from their images."""
    boxes_by_file: defaultdict[str, list[ParsedBox]] = defaultdict(list)
    for record in parsed.records:
        if record.frame != "relative":
            boxes_by_file[record.origin if record.is_listed else parsed.records[0].origin] += record.boxes
    for name, boxes in boxes_by_file.items():
        if all(max(box.xyxy) <= MAX_FRACTION for box in boxes) and any(box.xyxy[2] % 1 for box in boxes):
            raise context.make_error(name, NORMALIZED_PROBLEM)
    if context.source.legacy_names and not all(record.image for record in parsed.records):
        unmatched = context.source.legacy_names & set(context.source.image_names) - {r.image for r in parsed.records}
        if unmatched:
            problem = "the encoding of the member names is a legacy code page, such as GBK, and not UTF-8"
            raise context.make_error(min(unmatched), f"{problem}; unpack the archive on the computer that made it")


def _read_metadata(image: FileRef) -> tuple[ImageHeader, OriginalImage | None] | str:
    """The header and the recorded original of `image`, or why it cannot be read."""
    try:
        return read_header_and_original(image)
    except UnreadableImageError as error:
        return str(error)


def _get_sample_name(record: ParsedImage) -> str:
    return record.image or (record.filename if record.is_listed else record.origin.rpartition(".")[0])


def _assign_source_splits(
    context: ParseContext, index: ImageIndex, parsed: ParsedDataset, all_names: list[str], only_listed: bool
) -> None:
    lists = parsed.lists or (
        {}
        if any(record.split for record in parsed.records)
        else find_split_lists(context, index, parsed.format == "masks")
    )
    listed = {}
    if lists:
        listed = read_split_lists(context, lists, index if all_names == index.names else ImageIndex(all_names))
    for record in parsed.records:
        name = _get_sample_name(record)
        if name in listed:
            record.split = listed[name]
        else:  # a directory still counts for a split that has no list: darknet's .data has no key for `test`
            split = record.split or get_directory_split(name) or get_directory_split(record.origin)
            record.split = None if split in lists or (lists and only_listed) else split


def read_dataset(
    path: PathLike,
    options: ReadOptions | None = None,
    *,
    require_images: bool = True,
    sanitize_boxes: bool = True,
    tolerant: bool = False,
    names: tuple[str, ...] | None = None,
) -> Dataset:
    """Read labels and image headers; no photo is decoded. Samples are sorted by name.

    Without `require_images`, labels whose image is absent are kept if they state its size. `names` are the default
    classes of YOLO labels. For `sanitize_boxes` see `normalize_annotations`, and for `tolerant` see `ParseContext`.
    """
    options = options or ReadOptions()
    source, entry_file = _open_dataset_source(Path(path))
    context = ParseContext(source, issues := IssueLog(), tolerant)
    images = [name for name in source.image_names if not mask_directories.is_in_mask_directory(name)]
    # A named label file may need few of the images.
    prefetch = images if source.is_fork_safe and not entry_file and len(images) > MIN_FORKED_FILES else []
    files = (FileRef(source, name) for name in prefetch)
    with run_in_background(lambda: {file.name: _read_metadata(file) for file in files}, bool(prefetch)) as get_headers:
        parsed, index = parse_labels(
            context,
            images,
            entry_file,
            options.format,
            model_classes=list(names or ()),
            requested_classes=_list_source_classes(options.classes),
            negatives=options.negatives,
        )
        headers = get_headers()
    _validate_records(context, parsed)
    images, annotated_names = index.names, _read_annotated_classes(context, parsed)
    classes, columns = select_classes(parsed.classes, options.classes)
    annotated = None
    if annotated_names is not None:  # a merged class is annotated only if all of its sources are
        annotated = ~np.isin(range(len(classes)), [n for name, n in columns.items() if name not in annotated_names])
    mask_files = _find_box_masks(context, index, parsed)
    mask_paths = [path for paths in mask_files.values() for path in paths.values()]
    encodings = mask_directories.read_box_encodings(context, mask_paths, parsed) if mask_paths else {}

    if invalid := [name for name in classes if not name or re.search(r"[\x00-\x1f\x85\u2028\u2029]", name)]:
        raise CodebrimError(f"{path}: the class name {invalid[0]!r} is empty or holds a control character; rename it")
    if not classes and parsed.records and parsed.format != "clean":
        raise CodebrimError(f"{path}: the labels hold no box and name no class")

    labelled = {record.image for record in parsed.records}
    unlabelled = [name for name in images if name not in labelled] if parsed.format == "yolo" or not entry_file else []
    issues["negative" if options.negatives else "unlabelled"] += unlabelled
    negatives = [ParsedImage(name, [], "relative", image=name) for name in unlabelled if options.negatives and classes]
    all_names = sorted({*map(_get_sample_name, parsed.records), *unlabelled})
    parsed.records += negatives
    _assign_source_splits(context, index, parsed, all_names, only_listed=bool(entry_file))
    has_splits = any(record.split for record in parsed.records)
    for record in negatives:
        record.split = record.split or ("train" if has_splits else None)

    categories = {
        file: {key: columns.get(label, -1) for key, label in ids.items()}
        for file, ids in parsed.coco_categories.items()
    }
    samples: dict[str, Sample] = {}
    # Sorted so that an image which two COCO files list is kept in a split, and in `train` before the others.
    for record in sorted(parsed.records, key=lambda r: (_get_sample_name(r), r.split is None, r.split != "train")):
        name = _get_sample_name(record)
        image = FileRef(source, record.image) if record.image else None
        if name in samples:
            if record.split == samples[name].split:
                raise context.make_error(record.origin, f"labels `{name}` a second time; give one label file as DATA")
            issues["listed_twice"] += [name] if record.split else []
        elif has_splits and not record.split:
            issues["unlisted"].append(name)
        elif not image and (require_images or not record.size):
            issues["missing_photo"].append(f"{record.origin}: {name}" if record.is_listed else record.origin)
        else:
            metadata = (
                (headers.get(name) or _read_metadata(image)) if image else (ImageHeader(record.size or (0, 0)), None)
            )
            if isinstance(metadata, str):
                issues["unreadable"].append(metadata)
                continue
            header, original = metadata
            if not image and parsed.format == "codebrim":
                issues["exif_unknown"].append(name)
            mask_source = None
            if name in mask_files:
                references = tuple((label, FileRef(source, path)) for label, path in mask_files[name].items())
                encoding = encodings[references[0][1].name.rpartition("/")[0]]
                mask_source = MaskSource(references, encoding, header, record.frame == "stored")
            try:
                annotations = normalize_annotations(
                    record, header, name, columns, len(classes), issues, sanitize_boxes, parsed.has_cells, mask_source
                )
            except CodebrimError as error:
                context.report_malformed_file(error)
                continue
            if annotated is not None and not record.is_clean:
                annotations = replace(annotations, annotated_classes=annotated)
            identity = record.split, record.coco_id, original, record.is_clean, categories.get(record.origin)
            samples[name] = Sample(name, image, header.size, annotations, *identity)
    if not samples and not tolerant:
        cause = issues["unreadable"] or [f"no image found for {format_name_list(issues['missing_photo'], 2)}"]
        raise CodebrimError(f"{path}: no usable image ({cause[0]}); give the directory that holds images and labels")
    return Dataset(classes, list(samples.values()), parsed.format, issues, annotated is not None)
