"""A user's table, in a CSV or XLSX file as spreadsheet programs save it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from codebrim_tools.storage.spreadsheet import unescape_cell
from codebrim_tools.storage.text import decode_text
from codebrim_tools.storage.workbook import XLSX_SIGNATURE, read_sheets
from codebrim_tools.system.errors import CodebrimError

Columns = Mapping[str, Sequence[str]]  # the alternative headings of each column
_Rows = Iterator[tuple[int, list[Any]]]  # row numbers and cells; text is stripped, and an empty cell is ""

_MAX_TITLE_ROWS = 100
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_NUMBER_PATTERNS = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group} '\u2019]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?", re.IGNORECASE)
    for mark, group in (".,", ",.")
}


class MissingColumnsError(CodebrimError):
    """No row of a file has all the required headings."""


def normalize_key(text: str) -> str:
    """`text` without case, spaces and punctuation, for comparing headings and keywords."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _parse_number(text: str) -> dict[str, float]:
    """The value of `text` under each decimal mark that it is valid for."""
    text = re.sub(r"\s", " ", text).replace("\u2212", "-")
    return {
        mark: float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, "."))
        for mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text) and re.match(r"[+-]?[.,]?\d", text)
    }


@dataclass(frozen=True)
class TableRow:
    path: Path | str
    row_number: int  # as a spreadsheet program shows it
    cells: Mapping[str, object]  # by column name; omits empty cells
    decimal_marks: Mapping[str, str | None]  # by column name; None if the table does not determine it

    def make_error(self, message: str) -> CodebrimError:
        return CodebrimError(f"{self.path}, row {self.row_number}: {message}")

    def has_value(self, column: str) -> bool:
        return column in self.cells

    def _get_cell(self, column: str) -> str | float:
        value = self.cells.get(column)
        if value is None:
            raise self.make_error(f"{column} is empty; enter a value, or delete the row")
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise self.make_error(f"{column} was converted to {value}; format the cell as text and enter it again")
        return value

    def get_text(self, column: str, default: str | None = None) -> str:
        """The cell as text. An empty cell is an error unless there is a `default`."""
        if default is not None and not self.has_value(column):
            return default
        value = self._get_cell(column)
        return value if isinstance(value, str) else f"{value:.15g}"

    def get_number(self, column: str) -> float:
        """The cell as a finite number. An empty cell is an error: test optional columns with `has_value`."""
        value = self._get_cell(column)
        if not isinstance(value, str):
            return float(value)
        candidates = _parse_number(value)
        if not candidates or not all(map(math.isfinite, candidates.values())):
            raise self.make_error(f"{column} {value!r} is not a number; enter digits only, without a unit")
        if len(set(candidates.values())) == 1:
            return next(iter(candidates.values()))
        if mark := self.decimal_marks[column]:
            return candidates[mark]
        low, high = sorted(candidates.values())
        raise self.make_error(f"{column} {value!r} is ambiguous; write {low:.4f} or {high:.0f}")


@dataclass(frozen=True)
class Table:
    path: Path | str
    separator: str | None  # None for a sheet
    headings: list[Any]
    column_indices: dict[str, int]  # of the requested columns that the table has
    rows: list[tuple[int, list[Any]]]  # as `_Rows`, with a cell for each heading

    def make_error(self, row_number: int, message: str) -> CodebrimError:
        return TableRow(self.path, row_number, {}, {}).make_error(message)

    def get_cells(self, column: str) -> list[Any]:
        index = self.column_indices[column]
        return [cells[index] for _, cells in self.rows]

    def get_texts(self, column: str) -> list[str]:
        """`get_cells`, with a sheet's numbers as text."""
        if self.separator:
            return self.get_cells(column)
        return [row.get_text(column, "") for row in self.select_rows([column])]

    def _find_decimal_mark(self, values: Sequence[object]) -> str | None:
        candidates = [_parse_number(value) for value in values if isinstance(value, str)]
        if marks := {mark for candidate in candidates if len(candidate) == 1 for mark in candidate}:
            return marks.pop() if len(marks) == 1 else None
        return "." if self.separator == "," and not any("," in str(value) for value in values) else None

    def select_rows(self, columns: Iterable[str]) -> list[TableRow]:
        """Every row, with the cells of `columns`."""
        values = {name: list(map(_normalize_cell, self.get_cells(name))) for name in columns}
        marks = {name: self._find_decimal_mark(cells) for name, cells in values.items()}
        return [
            TableRow(self.path, number, {name: cell for name in values if (cell := values[name][index]) != ""}, marks)
            for index, (number, _) in enumerate(self.rows)
        ]

    def get_numbers(self, column: str) -> list[float]:
        """`TableRow.get_number` for every row; fast for a CSV column without a thousands separator."""
        if not self.separator:
            return [row.get_number(column) for row in self.select_rows([column])]
        cells = self.get_cells(column)
        text = "".join(cells)
        marks = {mark for mark in ".," if mark in text}
        if marks <= ({"."} if self.separator == "," else set()) or (
            len(marks) == 1 and any(_parse_number(cell).keys() == marks for cell in cells)
        ):
            with suppress(ValueError):
                numbers = [float(cell.replace(",", ".")) for cell in cells]
                if math.isfinite(sum(numbers)) and "_" not in text:
                    return numbers
        return [row.get_number(column) for row in self.select_rows([column])]


def _normalize_cell(value: object) -> object:
    return unicodedata.normalize("NFC", value).strip("\u200b") if isinstance(value, str) else value


def _split_text(path: Path | str, text: str, separator: str) -> _Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = (list(map(str.strip, row)) for row in reader)
    try:
        yield from enumerate((list(map(unescape_cell, row)) for row in rows) if "'" in text else rows, 1)
    except csv.Error as error:
        raise CodebrimError(f"{path}, row {reader.line_num}: {error}; close the quotation mark") from error


def _append_rows(table: Table, rows: _Rows) -> None:
    """Add `rows` to `table`, except empty rows and repeated headings."""
    width, separator = len(table.headings), table.separator
    for number, cells in rows:
        if len(cells) > width and any(cells[width:]):
            raise table.make_error(number, f"more cells than headings; quote values that contain {separator!r}")
        if cells.count("") < len(cells) and cells != table.headings:
            table.rows.append((number, cells if len(cells) >= width else cells + [""] * (width - len(cells))))
    for index in table.column_indices.values():
        for number, cells in table.rows:
            if separator and "\n" in cells[index] and cells[index].count(separator) > 1:
                raise table.make_error(number, "a cell contains the following rows; close its quotation mark")


def _find_tables(
    path: Path | str, sources: Iterable[tuple[str, _Rows]], columns: Columns, optional_columns: Columns, is_csv: bool
) -> Iterator[tuple[str, Table]]:
    """The table in each of `sources`, keyed by separator or sheet title, that has a row of headings for `columns`."""
    all_columns = {**columns, **optional_columns}
    names_by_key = {normalize_key(key): name for name, aliases in all_columns.items() for key in (name, *aliases)}
    missing = list(columns)
    for source, rows in sources:
        for number, headings in islice(rows, _MAX_TITLE_ROWS):
            names = [names_by_key.get(normalize_key(str(heading))) for heading in headings]
            missing = min(missing, [name for name in columns if name not in names], key=len)
            if set(columns) <= set(names):
                indices = {name: index for index, name in enumerate(names) if name}
                table = Table(path, source if is_csv else None, headings, indices, [])
                if repeated := [name for name in indices if names.count(name) > 1]:
                    raise table.make_error(number, f"two columns give {repeated[0]}; rename one")
                _append_rows(table, rows)
                yield source, table
                break
    if missing:
        problem = f"no column {', '.join(missing)}; the table needs the columns {', '.join(columns)} in one row"
        raise MissingColumnsError(f"{path}: {problem}")


def parse_csv(path: Path | str, text: str, columns: Columns, optional_columns: Columns | None = None) -> Table:
    """The table in `text`, the content of `path`, split at the first separator that gives the headings `columns`."""
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # concatenated files have several BOMs
    sources = ((separator, _split_text(path, text, separator)) for separator in ",;\t|")
    return next(_find_tables(path, sources, columns, optional_columns or {}, is_csv=True))[1]


def parse_table(path: Path | str, content: bytes, columns: Columns, optional_columns: Columns | None = None) -> Table:
    """The table with the headings `columns` in `content`, the bytes of the CSV or XLSX file `path`."""
    if content.startswith(_XLS_SIGNATURE):
        raise CodebrimError(f"{path}: not a CSV or XLSX file, or it has a password; save it as XLSX or CSV UTF-8")
    if not content.startswith(XLSX_SIGNATURE):
        return parse_csv(path, decode_text(content, path), columns, optional_columns)
    sheets = ((title, enumerate(grid, 1)) for title, grid in read_sheets(path, content))
    tables = dict(_find_tables(path, sheets, columns, optional_columns or {}, is_csv=False))
    if len(tables) > 1:
        raise CodebrimError(f"{path}: the sheets {', '.join(tables)} each have this table; hide all but one")
    return next(iter(tables.values()))


def read_table(path: Path, columns: Columns, optional_columns: Columns | None = None) -> list[TableRow]:
    """The non-empty rows below the first row that has a heading for each of `columns`. Other columns are ignored.

    Headings are compared by `normalize_key`, so `Distance (m)` matches `distance_m`, and does not match `distance`.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CodebrimError(f"{path}: cannot be read: {error.strerror}") from error
    table = parse_table(path, content, columns, optional_columns)
    if not (rows := [row for row in table.select_rows(table.column_indices) if row.cells]):
        raise CodebrimError(f"{path}: no rows below the headings; add at least one")
    return rows
