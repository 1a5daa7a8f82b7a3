"""Reading DATA for a classifier: class directories, CODEBRIM's crop archive, or crops of a detection dataset."""

import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from lxml import etree

from codebrim_tools.converters.class_directories import get_directory_labels
from codebrim_tools.converters.mask_directories import MASK_DIRECTORY
from codebrim_tools.converters.read import ReadOptions, read_dataset, select_classes
from codebrim_tools.converters.record import MAX_XML_BYTES
from codebrim_tools.converters.split_names import get_directory_split
from codebrim_tools.converters.splits import COPY_SUFFIX
from codebrim_tools.imaging.crops import sample_background_window
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.sources import FileRef, FileSource, open_source, split_name
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import BACKGROUND
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.patches import Patch, PatchDataset
from codebrim_tools.system.errors import CodebrimError

_CONTEXT_SCALE = 1.2
_MIN_CROP_FRACTION = 0.1  # of the image's shorter side
_MAX_ASPECT_RATIO = 2
_MAX_STRAY_FRACTION = 0.001  # up to this fraction, multi-label boxes count as annotation errors
_CROP_SUFFIX = re.compile(r"_crop_\d+$")


def _read_crop_archive(source: FileSource, issues: IssueLog) -> PatchDataset:
    classes, flags = (BACKGROUND, *CODEBRIM_CLASSES), {}
    for name in source.list_by_suffix("metadata/defects.xml", "metadata/background.xml"):
        try:
            root = etree.fromstring(source.read(name, MAX_XML_BYTES), etree.XMLParser(resolve_entities=False))
        except etree.XMLSyntaxError as error:
            raise source.make_error(name, f"not well-formed XML ({error}); restore it") from error
        for entry in root.iter("Defect"):
            values = [(entry.findtext(label) or "0").strip() for label in classes]
            if not set(values) <= {"0", "1"}:
                raise source.make_error(name, "a flag must be 0 or 1", entry.sourceline)
            # The two directories number their crops separately.
            flags[split_name(name)[1].lower(), entry.get("name")] = tuple(n for n, v in enumerate(values) if v == "1")
    patches = []
    for name in source.image_names:
        directory, file_name = ["", *name.split("/")][-2:]
        if labels := flags.get((directory.lower(), file_name)):
            origin = _CROP_SUFFIX.sub("", split_name(name)[1])
            patches.append(Patch(name, FileRef(source, name), labels, origin, get_directory_split(name)))
        else:
            issues["unlabelled" if labels is None else "no_class_patch"].append(name)
    return PatchDataset(classes, patches, True, issues)


def _read_class_directories(source: FileSource, issues: IssueLog) -> PatchDataset:
    labels = get_directory_labels(source.image_names)
    issues["unlabelled"] += [name for name in source.image_names if name not in labels]
    classes, patches = tuple(sorted(set(labels.values()))), []
    for name, label in labels.items():
        origin = COPY_SUFFIX.sub("", name.rpartition(".")[0])
        patches.append(Patch(name, FileRef(source, name), (classes.index(label),), origin, get_directory_split(name)))
    return PatchDataset(classes, patches, False, issues)


def _compute_windows(sample: Sample, xyxy: Array) -> Array:
    """Nearly square, and inside the image: like the patches that an image is scanned in."""
    cxcywh, size = boxes.to_cxcywh(xyxy), np.array(sample.size)
    sizes = np.maximum(cxcywh[:, 2:] * _CONTEXT_SCALE, _MIN_CROP_FRACTION * size.min())
    sizes = np.minimum(np.maximum(sizes, sizes.max(1, keepdims=True) / _MAX_ASPECT_RATIO), size)
    return np.concatenate([np.clip(cxcywh[:, :2], sizes / 2, size - sizes / 2), sizes], 1)


def _derive_crops(dataset: Dataset) -> PatchDataset:
    """A crop for each box, and up to two for each image that touch no box, in the sizes of the others."""
    defects = [_compute_windows(sample, sample.annotations.xyxy) for sample in dataset.samples]
    scales = np.concatenate([w[:, 2:] / sample.size for w, sample in zip(defects, dataset.samples, strict=True)])
    if not len(scales):
        raise CodebrimError("the dataset holds no box to cut a crop from")
    classes, patches = tuple(dict.fromkeys((*dataset.classes, BACKGROUND))), []
    background = (classes.index(BACKGROUND),)
    for sample, windows in zip(dataset.samples, defects, strict=True):
        assert sample.image
        rng, annotations = np.random.default_rng(zlib.crc32(sample.name.encode(errors="replace"))), sample.annotations
        labelled = zip(windows[~annotations.crowd], annotations.labels[~annotations.crowd], strict=True)
        crops = [(window, tuple(np.flatnonzero(labels).tolist()) or background) for window, labels in labelled]
        for _ in range(0 if annotations.has_cells else 2):
            empty = sample_background_window(annotations.xyxy, sample.size, rng.choice(scales, 10) * sample.size, rng)
            crops += [(window, background) for window in empty]
        patches += [
            Patch(f"{sample.name}#{index}", sample.image, labels, sample.name, sample.split, tuple(window.tolist()))
            for index, (window, labels) in enumerate(crops, 1)
        ]
    multi_label_names = [patch.name for patch in patches if len(patch.labels) > 1]
    multi_label = len(multi_label_names) > _MAX_STRAY_FRACTION * len(patches)
    if not multi_label:
        dataset.issues["stray_labels"] += multi_label_names
        patches = [patch for patch in patches if len(patch.labels) == 1]
    return PatchDataset(classes, patches, multi_label, dataset.issues)


def _has_boxes(source: FileSource) -> bool:
    stems = {split_name(name)[1] for name in source.image_names}
    has_label_file = any(split_name(name)[1] in stems for name in source.list_by_suffix(".xml", ".txt", ".json"))
    if has_label_file or any(map(MASK_DIRECTORY.search, source.image_names)):
        return True
    files = source.list_by_suffix(".json", ".xml")  # COCO, Label Studio and CVAT hold many images in one file
    return any(re.search(rb'"annotations"|<annotations>', source.read(name)) for name in files)


def _select_patch_classes(dataset: PatchDataset, class_spec: str) -> PatchDataset:
    classes, columns = select_classes(list(dataset.classes), class_spec)
    patches = []
    for patch in dataset.patches:
        labels = {columns[dataset.classes[label]] for label in patch.labels if dataset.classes[label] in columns}
        if labels:
            patches.append(replace(patch, labels=tuple(sorted(labels))))
        else:
            dataset.issues["unselected"].append(patch.name)
    return replace(dataset, classes=classes, patches=patches)


def read_patches(path: PathLike, options: ReadOptions | None = None) -> PatchDataset:
    """Read `path` as a classification dataset, without decoding any image."""
    options, (source, entry_file) = options or ReadOptions(), open_source(Path(path))
    is_archive = not entry_file and source.list_by_suffix("metadata/defects.xml")
    if not is_archive and options.format != "patches" and (entry_file or options.format or _has_boxes(source)):
        return _derive_crops(read_dataset(path, options))
    dataset = (_read_crop_archive if is_archive else _read_class_directories)(source, IssueLog())
    if not dataset.patches:
        raise CodebrimError(f"{path}: holds no labelled patch; give one subdirectory of images for each class")
    if dataset.has_splits:
        dataset.issues["unlisted"] += [patch.name for patch in dataset.patches if not patch.split]
        dataset = replace(dataset, patches=[patch for patch in dataset.patches if patch.split])
    return _select_patch_classes(dataset, options.classes) if options.classes else dataset


def limit_patches(dataset: PatchDataset, count: int, seed: int) -> PatchDataset:
    """`count` of the patches: each split keeps its fraction, and within it the classes are balanced."""
    rng, ranks = np.random.default_rng(seed), np.zeros(len(dataset.patches))
    last_rank: dict[tuple, float] = {}
    for index in rng.permutation(len(ranks)):
        key = dataset.patches[index].split, dataset.patches[index].labels
        ranks[index] = last_rank[key] = last_rank.get(key, rng.random()) + 1
    splits, kept = np.array([patch.split or "" for patch in dataset.patches]), []
    for split in np.unique(splits):
        rows = np.flatnonzero(splits == split)
        kept += rows[np.argsort(ranks[rows])[: max(1, round(count * len(rows) / len(ranks)))]].tolist()
    return replace(dataset, patches=[dataset.patches[index] for index in sorted(kept)])
