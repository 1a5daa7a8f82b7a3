"""The cells of an XLSX file."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from codebrim_tools.system.errors import CodebrimError

XLSX_SIGNATURE = b"PK\x03\x04"
_MAX_UNPACKED_BYTES, _MAX_CELL_COUNT = 500_000_000, 10_000_000


def _load_workbook(path: object, content: bytes) -> Any:
    import openpyxl

    try:
        if sum(item.file_size for item in zipfile.ZipFile(io.BytesIO(content)).infolist()) <= _MAX_UNPACKED_BYTES:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
                return openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except Exception as error:  # openpyxl has no error type of its own for a damaged file
        raise CodebrimError(f"{path}: not a readable XLSX file; save it as XLSX or CSV") from error
    raise CodebrimError(f"{path}: unpacks to more than the limit of {_MAX_UNPACKED_BYTES // 10**6} MB; save it as CSV")


def read_sheets(path: object, content: bytes) -> Iterator[tuple[str, list[list[Any]]]]:
    """The title and rows of each visible sheet. Text is stripped, and an empty cell is ""."""
    for sheet in _load_workbook(path, content).worksheets:
        if sheet.sheet_state == "visible":
            if sheet.max_row * sheet.max_column > _MAX_CELL_COUNT:
                problem = f"spans more than the limit of {_MAX_CELL_COUNT:,} cells; save it as CSV"
                raise CodebrimError(f"{path}: the sheet {sheet.title} {problem}")
            grid: list[list[Any]] = [
                ["" if cell is None else cell.strip() if isinstance(cell, str) else cell for cell in row]
                for row in sheet.iter_rows(values_only=True)
            ]
            for merged in sheet.merged_cells.ranges:
                for row in grid[merged.min_row : merged.max_row]:
                    row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
            yield sheet.title, grid
