"""cells.csv or cells.xlsx: one row for each rectangular cell of an image, with a column of flags for each class."""

import posixpath
from collections import defaultdict

from codebrim_tools.converters.pairing import ImageIndex
from codebrim_tools.converters.record import ParseContext, ParsedBox, ParsedDataset, ParsedImage
from codebrim_tools.storage.tables import normalize_key
from codebrim_tools.structures.class_names import get_standard_name, is_background

_FILES = ("cells.csv", "cells.xlsx")
_CORNERS = ("x1", "y1", "x2", "y2")
_REQUIRED = dict.fromkeys(("image", *_CORNERS), ())
_NOT_CLASSES = {*_REQUIRED, "", "id", "index", "row", "column", "col", "no"}
_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "1.00", "1,00", "true", "yes", "y", "x", "wahr", "vrai"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "0.00", "0,00", "false", "no", "n", "falsch", "faux"), False)


def find_label_files(context: ParseContext, index: ImageIndex) -> list[str]:
    files = [name for name in context.source.list_by_suffix(*_FILES) if posixpath.basename(name).lower() in _FILES]
    csv_directories = {posixpath.dirname(name) for name in files if name.lower().endswith(".csv")}
    if both := [
        name for name in files if name.lower().endswith(".xlsx") and posixpath.dirname(name) in csv_directories
    ]:
        raise context.make_error(both[0], "cells.csv lies beside it; give one of the two files as DATA")
    return files


def _read_file(context: ParseContext, name: str, index: ImageIndex) -> tuple[list[str], list[ParsedImage]]:
    table = context.source.read_table(name, _REQUIRED)
    classes = {
        column: get_standard_name(heading)
        for column, heading in enumerate(map(str, table.headings))
        if normalize_key(heading) not in _NOT_CLASSES
        and not is_background(heading)
        and any(str(cells[column]).lower() in _FLAGS for _, cells in table.rows)
    }
    if not classes:
        raise context.make_error(name, "has no class; add a column of 0 and 1, named `cracked` or after the class")
    boxes: defaultdict[str, list[ParsedBox]] = defaultdict(list)
    rows = zip(table.rows, table.get_texts("image"), *map(table.get_numbers, _CORNERS), strict=True)
    for (row_number, cells), image, *corners in rows:
        flags = {column: str(cells[column]).lower() for column in classes}
        for column, flag in flags.items():
            if flag and flag not in _FLAGS:
                raise table.make_error(row_number, f"`{table.headings[column]}` must be 0 or 1, not {flag[:20]}")
        if not image:
            raise table.make_error(row_number, "`image` is empty; name the image in every row")
        xyxy = context.order_corners(name, *corners)
        boxes[image].append(ParsedBox(xyxy, [label for column, label in classes.items() if _FLAGS.get(flags[column])]))
    records: dict[str, ParsedImage] = {}
    for reference, match in index.match_listed_images(context, name, boxes).items():
        record = records.setdefault(
            match or reference, ParsedImage(name, [], "upright", reference, image=match, is_listed=True)
        )
        record.boxes += boxes[reference]
        context.limit_boxes(name, len(record.boxes))
    return list(classes.values()), list(records.values())


def read_labels(context: ParseContext, files: list[str], index: ImageIndex) -> ParsedDataset:
    parsed = ParsedDataset("cells", [], [], has_cells=True)
    for name in files:
        classes, records = _read_file(context, name, index)
        if parsed.classes and set(classes) != set(parsed.classes):
            raise context.make_error(name, f"has other classes than {files[0]}; give each as a dataset of its own")
        parsed.classes = parsed.classes or list(dict.fromkeys(classes))
        parsed.records += records
    return parsed
