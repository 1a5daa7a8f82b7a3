"""CSV output that is safe from formula injection."""

import csv
import io
from collections.abc import Iterable

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def _needs_quote(text: str) -> bool:
    return text.lstrip("' ").startswith(_FORMULA_PREFIXES)


def escape_cell(text: str) -> str:
    """A leading `'` for text that a spreadsheet would evaluate as a formula."""
    return "'" + text if _needs_quote(text) else text


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _needs_quote(text) else text


def format_csv(rows: Iterable[Iterable[object]], for_excel: bool = False) -> str:
    """`for_excel` adds the BOM that Excel needs, to non-ASCII text only: other readers put it in the first heading."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    text = buffer.getvalue()
    return "\ufeff" + text if for_excel and not text.isascii() else text
