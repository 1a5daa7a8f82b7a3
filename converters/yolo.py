"""YOLO text, in darknet's and Ultralytics' layouts: `class x y w h`, as fractions of the upright image."""

import json
import math
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from codebrim_tools.converters.pairing import ImageIndex, fold_name, list_nearest_directories
from codebrim_tools.converters.record import (
    MAX_BOXES,
    MAX_FRACTION,
    ParseContext,
    ParsedBox,
    ParsedDataset,
    ParsedImage,
)
from codebrim_tools.converters.split_names import parse_split_alias
from codebrim_tools.storage.sources import split_name
from codebrim_tools.structures.dataset import SPLITS, Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import PolygonMask
from codebrim_tools.system.errors import CodebrimError, format_name_list

_NOT_LABELS = re.compile(
    r"classes|labels|labelmap|readme.*|licen[cs]e.*|notes|requirements|trainval|default|annotated|class_names", re.I
)
_MAX_LABEL_BYTES, _MAX_YAML_BYTES = 50_000_000, 1_000_000
_ROW_FORMAT = "%d %.6f %.6f %.6f %.6f\n"


def find_label_files(context: ParseContext, index: ImageIndex) -> list[str]:
    """The .txt files of each directory that is named `labels`, or in which one is named after an image."""
    texts = []
    for name in context.source.list_by_suffix(".txt"):
        directory, stem, _ = split_name(name)
        paired = index.has_stem(stem)
        if paired or not (_NOT_LABELS.fullmatch(stem) or parse_split_alias(stem)):
            texts.append((name, directory, paired))
    directories = {directory for _, directory, paired in texts if paired or "labels" in directory.lower().split("/")}
    return [name for name, directory, _ in texts if directory in directories]


def _parse_spreadsheet_row(line: str) -> list[float]:
    """Cells with decimal commas, or separated by commas or semicolons; [NaN] if one is no number."""
    cells = re.findall(r'[^\s;"]+', line.strip(", \t"))
    if len(cells) == 1 or (cells[:1] and cells[0].endswith(",")):
        cells = re.split(r"\s*,\s*", " ".join(cells))
    try:
        return [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return [math.nan]


def parse_numbers(context: ParseContext, name: str) -> Iterator[tuple[int, list[float]]]:
    """Each row of a text file, with its line number."""
    lines = context.source.read_text(name, _MAX_LABEL_BYTES).splitlines()
    if len(lines) > MAX_BOXES:
        context.limit_boxes(name, sum(map(bool, map(str.strip, lines))))
    for line_number, line in enumerate(lines, 1):
        try:
            values = list(map(float, line.split()))
        except ValueError:
            values = _parse_spreadsheet_row(line)
        if not math.isfinite(sum(values)):
            raise context.make_error(name, f"`{line.strip()[:60]}` is not a class number and coordinates", line_number)
        if values:
            yield line_number, values


def parse_row_box(
    context: ParseContext, name: str, line: int, values: list[float], name_count: int
) -> tuple[int, tuple[float, float, float, float]]:
    """The class and relative corners of `class x y w h`, or of a polygon."""
    label, *coords = values
    if label != int(label) or not 0 <= label < name_count:
        raise context.make_error(name, f"class {label:g} is not the index of one of the {name_count} names", line)
    if len(coords) < 4 or len(coords) % 2:
        raise context.make_error(name, f"{len(values)} columns; expected `class x y w h`, or a polygon", line)
    if max(map(abs, coords)) > MAX_FRACTION:
        raise context.make_error(name, "coordinates are in pixels; divide them by the image's width and height", line)
    if len(coords) > 4:
        return int(label), (min(coords[::2]), min(coords[1::2]), max(coords[::2]), max(coords[1::2]))
    x, y, w, h = coords
    return int(label), context.order_corners(name, x - w / 2, y - h / 2, x + w / 2, y + h / 2)


def read_yaml_settings(context: ParseContext, name: str) -> dict[str, Any]:
    import yaml

    try:  # BaseLoader keeps every value as text: a class may be called `no` or `1.10`
        settings = yaml.load(context.source.read_text(name, _MAX_YAML_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise context.make_error(name, f"malformed YAML ({' '.join(str(error).split())})") from error
    except RecursionError as error:
        raise context.make_error(name, "nested too deeply; it needs only `names`, `train` and `val`") from error
    return {key.lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}


def _parse_yaml_classes(context: ParseContext, name: str, names: object) -> list[str]:
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(label, str) for label in names):
        raise context.make_error(name, "`names` must be a list, or numbered from 0 without gaps")
    return names


def _resolve_path(context: ParseContext, origin: str, reference: str) -> str | None:
    """The file or directory that `reference` in the file `origin` names. It is often a path on another machine."""
    components = [name for name in reference.replace("\\", "/").split("/") if name not in ("", ".", "..")]
    directories = {name.rpartition("/")[0] for name in context.source.names}
    parents = {str(parent) for directory in directories for parent in PurePosixPath(directory).parents}
    paths = {*context.source.list_by_suffix(posixpath.splitext(reference)[1].lower()), *directories, *parents}
    paths_by_folded = {fold_name(path): path for path in sorted(paths)}
    for skipped in range(len(components)):
        for base in (posixpath.dirname(origin), ""):
            path = posixpath.join(base, *components[skipped:])
            if match := path if path in paths else paths_by_folded.get(fold_name(path)):
                return match
    return None


class _Settings(NamedTuple):
    classes: list[str] | None
    lists: dict[str, list[str]]
    has_keypoints: bool


def _read_settings(context: ParseContext, entry_file: str | None) -> _Settings:
    """Class names and split lists, from data.yaml or darknet's .data."""
    source = context.source
    files = [entry_file] if entry_file else source.list_by_suffix(".yaml", ".yml", ".data")
    data_files = [name for name in files if name.lower().endswith(".data")]
    documents = {name: read_yaml_settings(context, name) for name in files if name not in data_files}
    yamls = {name: document for name, document in documents.items() if "names" in document}
    if len(yamls or data_files) > 1:
        names = format_name_list(list(yamls or data_files))
        raise CodebrimError(f"{source.path}: holds several datasets ({names}); give one as DATA")
    classes = None
    origin, settings = next(iter(yamls.items()), ("", {}))
    if yamls:
        classes = _parse_yaml_classes(context, origin, settings["names"])
    elif data_files:
        origin = data_files[0]
        pairs = (line.partition("=") for line in source.read_lines(origin))
        settings = {key.strip().lower(): re.split(r"\s#", value)[0].strip(" \t\"'") for key, _, value in pairs}
        if path := _resolve_path(context, origin, settings.get("names", "")):
            classes = source.read_class_names(path)
    count = settings.get("nc" if yamls else "classes")
    if classes and isinstance(count, str) and count.isdecimal() and count.lstrip("0") != str(len(classes)):
        problem = f"states {count[:9]} classes, but {len(classes)} are named ({format_name_list(classes)})"
        raise context.make_error(origin, f"{problem}; correct the count or the names")
    lists: dict[str, list[str]] = {}
    for key in ("train", "val", "valid", "validation", "test"):
        references = settings.get(key) or []
        for reference in [references] if isinstance(references, str) else references:
            if not isinstance(reference, str):
                raise context.make_error(origin, f"`{key}` must be a path or a list of paths")
            if not (path := _resolve_path(context, origin, reference)):
                context.issues["split_missing"].append(f"{origin}: {key}: {reference}")
            if path and not any(path in paths for paths in lists.values()):
                # darknet knows no test split, so its users give test.txt as `valid`.
                is_test = key == "valid" and parse_split_alias(split_name(path)[1]) == "test"
                lists.setdefault("test" if is_test else parse_split_alias(key) or key, []).append(path)
    return _Settings(classes, lists, "kpt_shape" in settings)


def read_class_lists(context: ParseContext, files: list[str]) -> dict[str, list[str]]:
    """The class names of each directory of the label `files`: the only list, or that of the nearest parent."""
    source = context.source
    lists = {name: source.read_class_names(name) for name in source.list_by_suffix(".names", ".labels", "classes.txt")}
    classes_by_directory = {}
    for directory in sorted({posixpath.dirname(name) for name in files}):
        parents = list_nearest_directories(dict.fromkeys(map(posixpath.dirname, lists)), directory)
        nearest = [name for name in lists if posixpath.dirname(name) in parents]
        if len({tuple(lists[name]) for name in nearest}) > 1:
            problem = f"{format_name_list(nearest)} name different classes"
            raise CodebrimError(
                f"{source.format_path(directory)}: {problem}; put the one that applies in this directory"
            )
        classes_by_directory[directory] = lists[nearest[0]] if nearest else []
    return classes_by_directory


def _validate_class_order(context: ParseContext, files: list[str], classes: list[str]) -> None:
    """LabelImg keeps the order that the labels were drawn with in a classes.txt beside them."""
    directories, indices = {posixpath.dirname(name) for name in files}, {name: n for n, name in enumerate(classes)}
    for name in context.source.list_by_suffix("classes.txt"):
        labels = context.source.read_names(name) if posixpath.dirname(name) in directories else []
        if moved := [label for n, label in enumerate(labels) if label in indices and classes[n : n + 1] != [label]]:
            problem = f"gives `{moved[0]}` another class number than the dataset's .yaml or .data does"
            raise context.make_error(name, f"{problem}; remove the file that is wrong")


def read_labels(
    context: ParseContext, files: list[str], entry_file: str | None, default_classes: tuple[str, ...] | None
) -> ParsedDataset:
    """`entry_file` is the data.yaml or .data that the user named; `default_classes` apply if no file names any."""
    settings = _read_settings(context, entry_file)
    list_files = {path for paths in settings.lists.values() for path in paths}
    files = [name for name in files if name not in list_files]
    if settings.classes:
        _validate_class_order(context, files, settings.classes)
    class_lists = {} if settings.classes else read_class_lists(context, files)
    default = settings.classes or list(default_classes or ())
    if not all(class_lists.values()) and not default:
        raise CodebrimError(f"{context.source.path}: YOLO labels without class names; add obj.names, one name a line")

    def read_file(context: ParseContext, name: str) -> ParsedImage:
        classes, boxes = class_lists.get(name.rpartition("/")[0]) or default, []
        for line, values in parse_numbers(context, name):
            # A sixth column is a score; a polygon or an oriented box has an odd number of columns.
            row = values[:5] if len(values) == 6 or settings.has_keypoints else values
            label, xyxy = parse_row_box(context, name, line, row, len(classes))
            mask = PolygonMask([np.array(row[1:]).reshape(-1, 2)]) if len(row) > 5 else None
            boxes.append(ParsedBox(xyxy, [classes[label]], mask=mask))
        return ParsedImage(name, boxes, "relative")

    records = context.parse_files(read_file, files)
    all_classes = [label for names in class_lists.values() for label in names] or default
    return ParsedDataset("yolo", list(dict.fromkeys(all_classes)), records, settings.lists)


def get_image_path(sample: Sample) -> str:
    return f"{sample.split}/{sample.name}"


def format_label_text(sample: Sample) -> str:
    """One row for each box and label."""
    width, height = sample.size
    annotations, rows = sample.annotations, []
    xyxy, crowd = annotations.xyxy.tolist(), annotations.crowd.tolist()
    for row, label in zip(*map(np.ndarray.tolist, annotations.labels.nonzero()), strict=True):
        if not crowd[row]:
            x1, y1, x2, y2 = xyxy[row]
            x, y, w, h = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
            rows.append(_ROW_FORMAT % (label, x, y, w, h))
    return "".join(rows)


def get_label_path(sample: Sample) -> str:
    return f"{get_image_path(sample).rpartition('.')[0]}.txt"


def generate_sample_files(dataset: Dataset, samples: Iterable[Sample]) -> Iterator[tuple[str, str | bytes]]:
    return ((get_label_path(sample), format_label_text(sample)) for sample in samples)


def generate_dataset_files(dataset: Dataset, issues: IssueLog) -> Iterator[tuple[str, str | bytes]]:
    issues["flags_lost"] += dataset.list_flagged_boxes("difficult")
    issues["crowd_lost"] += dataset.list_flagged_boxes("crowd")
    lists: dict[str | None, list[str]] = {split: [] for split in SPLITS}
    for sample in dataset.samples:  # `./` is darknet's working directory, and Ultralytics' list directory
        lists[sample.split].append(f"./{get_image_path(sample)}\n")
    for split, lines in lists.items():
        yield f"{split}.txt", "".join(lines)
    # Both trainers insist on a validation list. Test images must never stand in for it.
    val = "val.txt" if lists["val"] else "train.txt"
    yield "obj.names", "".join(f"{name}\n" for name in dataset.classes)
    yield "obj.data", f"classes={len(dataset.classes)}\ntrain=train.txt\nvalid={val}\nnames=obj.names\nbackup=.\n"
    names = "".join(f"  {n}: {json.dumps(name, ensure_ascii=False)}\n" for n, name in enumerate(dataset.classes))
    test = "test: test.txt\n" if lists["test"] else ""
    yield "data.yaml", f"train: train.txt\nval: {val}\n{test}names:\n{names}"


def write_labels(dataset: Dataset, issues: IssueLog) -> Iterator[tuple[str, str | bytes]]:
    return chain(generate_sample_files(dataset, dataset.samples), generate_dataset_files(dataset, issues))
