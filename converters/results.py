"""Reading other tools' detections, and findings.csv."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from codebrim_tools.converters import coco, yolo
from codebrim_tools.converters.record import MAX_FRACTION, ParseContext
from codebrim_tools.converters.yolo_layouts import NO_SCORE_PROBLEM, RowLayout, build_alternative_layout
from codebrim_tools.storage.files import PathLike
from codebrim_tools.storage.sources import FileSource, open_source, split_name
from codebrim_tools.storage.tables import MissingColumnsError
from codebrim_tools.structures import boxes
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.system.errors import CodebrimError, format_name_list

_NUMBER_COLUMNS = ("score", "x1", "y1", "x2", "y2")
_FINDING_COLUMNS = dict.fromkeys(("image", "label", *_NUMBER_COLUMNS), ())
_COMP4 = re.compile(r"comp\d_(?:.*_)?det_[a-z]+_(.+)")


@dataclass
class ParsedResults:
    """Rows as a file gives them: `image` and `label` index the references `images` and `labels`."""

    images: Sequence[str | int]  # paths or names; or COCO's image ids
    labels: Sequence[str | int]  # names; or COCO's category ids
    rows: DetectionTable
    relative: bool = False
    by_id: bool = False
    layouts: tuple[RowLayout, RowLayout] | None = None  # of YOLO text with two interpretations; `rows` has the first


class _Indexer(dict[Any, int]):
    """Assigns consecutive indices to keys, in the order of their first lookup."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


def _build_results(rows: Sequence[tuple[Any, ...]], relative: bool = False) -> ParsedResults:
    """From (image, label, score, x1, y1, x2, y2)."""
    images, labels = _Indexer(), _Indexer()
    image, label = np.array([images[row[0]] for row in rows], int), np.array([labels[row[1]] for row in rows], int)
    values = np.array([row[2:] for row in rows], float).reshape(-1, 5)
    table = DetectionTable(image, label, values[:, 1:], values[:, 0])
    return ParsedResults(list(images), list(labels), table, relative)


def _parse_score_and_box(context: ParseContext, name: str, line: int, cells: list[str]) -> tuple[float, ...]:
    try:
        score, x1, y1, x2, y2 = (float(cell.replace(",", ".")) for cell in cells)
    except ValueError:
        score = x1 = y1 = x2 = y2 = math.nan
    if not math.isfinite(score + x1 + y1 + x2 + y2):
        raise context.make_error(name, f"expected a score and four corners, not `{' '.join(cells)[:60]}`", line)
    return score, x1, y1, x2, y2


def _read_findings(source: FileSource, name: str) -> ParsedResults:
    table = source.read_table(name, _FINDING_COLUMNS)
    images, labels = table.get_texts("image"), table.get_texts("label")
    for cells in (images, labels):
        if "" in cells:
            row_number, _ = table.rows[cells.index("")]
            raise table.make_error(row_number, "`image` or `label` is empty; fill it, or delete the row")
    return _build_results(list(zip(images, labels, *map(table.get_numbers, _NUMBER_COLUMNS), strict=True)))


class _RelativeBox(msgspec.Struct):
    center_x: float
    center_y: float
    width: float
    height: float


class _DarknetObject(msgspec.Struct):
    name: str
    relative_coordinates: _RelativeBox
    confidence: float


class _DarknetFrame(msgspec.Struct):
    filename: str
    objects: list[_DarknetObject]


def _read_darknet_json(context: ParseContext, name: str, data: bytes) -> ParsedResults:
    def escape_match(match: re.Match[bytes]) -> bytes:
        return match[1] + match[2].replace(b"\\", b"\\\\").replace(b'"', b'\\"') + match[3]

    # darknet escapes nothing. A JSON library would have put a space or nothing where darknet's own layout is matched.
    data = re.sub(rb'("filename":")(.*)(",[ \t]+\r?\n)', escape_match, data)
    data = re.sub(rb'(, "name":")(.*?)(", "relative_coordinates")', escape_match, data)
    rows = [
        (frame.filename, item.name.strip(), item.confidence, *msgspec.structs.astuple(item.relative_coordinates))
        for frame in context.decode_json(name, data, list[_DarknetFrame])
        for item in frame.objects
    ]
    results = _build_results(rows, relative=True)
    results.rows.xyxy[:] = boxes.from_cxcywh(results.rows.xyxy)
    return results


class _CocoResult(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float


class _CocoResultFile(msgspec.Struct):
    annotations: list[_CocoResult]
    images: list[coco.Image] = []
    categories: list[coco.Category] = []


def _split_json_list(data: bytes) -> Iterator[bytes]:
    """A JSON list of objects as many short lists, whose objects fit in the processor's cache."""
    first_key = re.match(rb'[^{]*\{\s*("\w+")', data)
    boundary = re.compile(rb"\}\s*,(?=\s*\{\s*" + (first_key[1] if first_key else b'""') + rb")")
    start = data.index(b"[") + 1
    while match := boundary.search(data, start + (1 << 17)):
        yield b"[" + data[start : match.start()] + b"}]"
        start = match.end()
    yield b"[" + data[start:]


def _build_coco_results(chunks: Iterable[list[_CocoResult]]) -> ParsedResults:
    images, labels, tables = _Indexer(), _Indexer(), []
    for chunk in chunks:
        image = np.array([images[item.image_id] for item in chunk], int)
        label = np.array([labels[item.category_id] for item in chunk], int)
        xywh = np.fromiter(itertools.chain.from_iterable([item.bbox for item in chunk]), float, 4 * len(chunk))
        tables.append((image, label, xywh.reshape(-1, 4), np.array([item.score for item in chunk], float)))
    rows = DetectionTable(*map(np.concatenate, zip(*tables, strict=True)))
    for axis in (0, 1):
        rows.xyxy[:, 2 + axis] += rows.xyxy[:, axis]
    return ParsedResults(list(images), list(labels), rows, by_id=True)


def _read_coco_results(context: ParseContext, name: str, data: bytes) -> ParsedResults:
    if re.match(rb"[^{]*?\[", data):
        try:
            decoder = msgspec.json.Decoder(list[_CocoResult], strict=False)
            return _build_coco_results(map(decoder.decode, _split_json_list(data)))
        except (msgspec.DecodeError, RecursionError):  # decode the full file for the error's position
            return _build_coco_results([context.decode_json(name, data, list[_CocoResult])])
    content = context.decode_json(name, data, _CocoResultFile)
    results = _build_coco_results([content.annotations])
    names: dict[object, str] = {category.id: str(category.name) for category in content.categories}
    files = {image.id: image.file_name for image in content.images if image.file_name}
    images, labels = [files.get(i, i) for i in results.images], [names.get(i, i) for i in results.labels]
    return ParsedResults(images, labels, results.rows, by_id=not files)


def _read_comp4(context: ParseContext, files: dict[str, str]) -> ParsedResults:
    rows = []
    for name, label in files.items():
        for line, text in enumerate(context.source.read_text(name).splitlines(), 1):
            if text.strip():
                image, *cells = text.strip().rsplit(None, 5)
                score, x1, y1, x2, y2 = _parse_score_and_box(context, name, line, cells)
                rows.append((image, label, score, x1 - 1, y1 - 1, x2, y2))
    return _build_results(rows)


def _read_yolo(context: ParseContext, files: list[str], default_names: Sequence[str]) -> ParsedResults:
    class_lists = yolo.read_class_lists(context, files)
    lines = [(name, line, values) for name in files for line, values in yolo.parse_numbers(context, name)]
    alternative, problem, rows = build_alternative_layout([values for *_, values in lines]), None, []
    for name, line, values in lines:
        names = class_lists[name.rpartition("/")[0]] or default_names
        if alternative and alternative.problem and len(values) == 6:
            raise context.make_error(name, alternative.problem)
        if len(values) % 2 or (alternative and max(map(abs, values[1:-1])) > MAX_FRACTION):
            problem = NO_SCORE_PROBLEM if len(values) % 2 else "a polygon is in pixels; divide by the image's size"
            if not alternative:
                raise context.make_error(name, problem, line)
        # With a `problem`, the polygon is only compared with the ground truth. A keypoint's visibility may be 2.
        row = values if len(values) % 2 else values[:-1]
        row = [row[0], *np.clip(row[1:], 0, 1).tolist()] if problem else row
        label, xyxy = yolo.parse_row_box(context, name, line, row, len(names))
        rows.append((name[:-4], names[label], values[-1], *xyxy))
    results = _build_results(rows, relative=True)
    if alternative:
        columns = "class x y w h score" if len(lines[0][2]) == 6 else "class polygon score"
        results.layouts = RowLayout(columns, results.rows.xyxy, results.rows.score, problem), alternative
    return results


def read_results(path: PathLike, names: Sequence[str]) -> ParsedResults:
    """Read a file, directory or zip of detections in any format. `names` are the classes of YOLO text."""
    source, entry_file = open_source(Path(path))
    context = ParseContext(source, IssueLog())
    files = [entry_file] if entry_file else source.list_by_suffix("findings.csv")
    files = files or source.list_by_suffix(".txt", ".json", ".csv") or source.list_by_suffix(".xlsx")
    texts = [name for name in files if name.lower().endswith(".txt")]
    if comp4 := {name: match[1] for name in texts if (match := _COMP4.fullmatch(split_name(name)[1]))}:
        return _read_comp4(context, comp4)
    if len(texts) == 1:
        with suppress(MissingColumnsError):
            return _read_findings(source, texts[0])
    if texts or not source.names:
        if entry_file:  # a classes.txt beside the file may belong to something else
            context = ParseContext(source.select_files(texts), context.issues)
        return _read_yolo(context, [name for name in texts if not name.lower().endswith("classes.txt")], names)
    if len(files) != 1:
        contents = format_name_list(files) or "no .csv, .json or .txt"
        raise CodebrimError(f"{path}: holds {contents}; name one file of detections")
    if not files[0].lower().endswith(".json"):
        return _read_findings(source, files[0])
    data = source.read_text(files[0]).encode()
    return (_read_darknet_json if b'"frame_id"' in data[:200] else _read_coco_results)(context, files[0], data)
