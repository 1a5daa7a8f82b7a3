"""Recognizing the format of a dataset's labels, and calling its reader."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from codebrim_tools.converters import (
    cells,
    class_directories,
    coco,
    cvat,
    label_studio,
    labelme,
    mask_directories,
    voc,
    yolo,
)
from codebrim_tools.converters.pairing import ImageIndex, pair_label_files
from codebrim_tools.converters.record import ParseContext, ParsedDataset
from codebrim_tools.structures.class_names import is_background
from codebrim_tools.structures.dataset import SOURCE_FORMATS
from codebrim_tools.system.errors import CodebrimError

_FORMATS_BY_SUFFIX = {
    ".json": ("coco", "labelme", "label-studio"),
    ".xml": ("voc", "cvat"),
    **dict.fromkeys((".csv", ".xlsx"), ("cells",)),
    **dict.fromkeys((".yaml", ".yml", ".data"), ("yolo",)),
}
# The formats of one group compete. A directory with labels of the first often keeps their source, of the second.
_FORMAT_GROUPS = (("voc", "coco", "yolo"), ("cvat", "labelme", "label-studio", "cells"))
_READERS = {"coco": coco, "cvat": cvat, "labelme": labelme, "label-studio": label_studio, "cells": cells}


def _select_formats(context: ParseContext, entry_file: str | None, format: str | None) -> tuple[str, ...]:
    if format not in (None, *SOURCE_FORMATS):
        raise CodebrimError(f"unknown format `{format}`; choose one of {', '.join(SOURCE_FORMATS)}")
    if not entry_file:
        return ({"codebrim": "voc"}.get(format, format),) if format else SOURCE_FORMATS
    if not (formats := _FORMATS_BY_SUFFIX.get(Path(entry_file).suffix.lower())):
        raise context.make_error(entry_file, "not a dataset; give a directory, .zip, label file, data.yaml or .data")
    return formats


def _parse_label_files(
    context: ParseContext, index: ImageIndex, entry_file: str | None, formats: tuple[str, ...], names: list[str]
) -> ParsedDataset | None:
    """The labels in text files, if there are any."""
    source = context.source

    @cache
    def find_files(format: str) -> list[str]:
        if format == "yolo":
            return yolo.find_label_files(context, index)
        if entry_file and len(formats) == 1:
            return [entry_file]
        if format == "voc":
            cvat_files = set(find_files("cvat"))
            return [name for name in search_context.source.list_by_suffix(".xml") if name not in cvat_files]
        return _READERS[format].find_label_files(search_context, index)

    search_context = replace(context, source=source.select_files([entry_file])) if entry_file else context
    for group in _FORMAT_GROUPS:
        label_files = {key: files for key in group if key in formats and (files := find_files(key))}
        if "voc" in label_files:  # only reading tells VOC from other XML, such as a camera's sidecar files
            parsed = voc.read_labels(context, label_files["voc"])
            if not parsed.records and not context.issues.get("malformed"):
                del label_files["voc"]
        if label_files:
            break
    else:
        return coco.read_labels(context, [entry_file], index) if entry_file and "coco" in formats else None
    if len(label_files) > 1:
        examples = ", ".join(f"{name} ({paths[0]})" for name, paths in label_files.items())
        raise CodebrimError(f"{source.path}: holds labels in several formats: {examples}; choose one with --from")
    ((format, files),) = label_files.items()
    if format in _READERS:
        return _READERS[format].read_labels(context, files, index)
    if format == "yolo":
        parsed = yolo.read_labels(context, files, entry_file, tuple(names))
    pair_label_files(context, index, parsed.records)
    return parsed


def parse_labels(
    context: ParseContext,
    images: list[str],
    entry_file: str | None,
    format: str | None,
    *,
    model_classes: list[str],
    requested_classes: list[str],
    negatives: bool,
) -> tuple[ParsedDataset, ImageIndex]:
    """The labels, and an index of those of `images` that are photos.

    Where the files name no class, YOLO text takes `model_classes`, masks `requested_classes`, and clean images either.
    """
    source, formats = context.source, _select_formats(context, entry_file, format)
    if source.list_by_suffix("metadata/defects.xml"):
        raise CodebrimError(f"{source.path}: CODEBRIM's set of crops has no boxes; use CODEBRIM_original_images.zip")
    index = ImageIndex(images)
    if parsed := _parse_label_files(context, index, entry_file, formats, model_classes):
        return parsed, index
    if "masks" in formats and (masks := mask_directories.find_label_files(context)):
        index = ImageIndex(mask_directories.list_source_images(images, masks))
        return mask_directories.read_labels(context, masks, index, requested_classes), index
    if "patches" in formats and images:
        if format or class_directories.has_class_directories(images):
            parsed = class_directories.read_patch_labels(images)
        elif negatives or is_background(source.path.resolve().name.removesuffix(".zip")):
            parsed = class_directories.read_clean_images(images)
    if not parsed or not parsed.records:
        raise CodebrimError(
            f"{source.format_path(entry_file) if entry_file else source.path}: no CODEBRIM or VOC XML, YOLO text, "
            "COCO JSON, masks or other labels found; give the directory that holds both images and labels"
        )
    parsed.classes = parsed.classes or requested_classes or model_classes
    return parsed, index
