"""Pages, text and tables on a reportlab canvas.

Platypus parses text as markup, and its time to split a table grows quadratically with the row count.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from reportlab.lib.colors import HexColor
from reportlab.pdfgen.canvas import Canvas

from codebrim_tools.report.condition_tables import ACCENT_COLOR, STATE_COLORS, Cell, Column, Table
from codebrim_tools.report.pdf_fonts import TEXT_CACHE_SIZE, Fonts, clean_text

MARGIN = 46.0
RULE_COLOR = "#CDD3DA"
PANEL_COLOR = "#F2F5F8"
_TOP_MARGIN, _BOTTOM_MARGIN = 66.0, 56.0
_CELL_PADDING = 3.0


class TextStyle(NamedTuple):
    size: float = 9
    color: str = "#1F262E"
    is_bold: bool = False

    @property
    def line_height(self) -> float:
        return self.size * 1.4


BODY = TextStyle()
SMALL = TextStyle(7)
MUTED = TextStyle(7, "#5C6773")
SUBHEADING = TextStyle(10.5, ACCENT_COLOR, True)
_TABLE_HEADING = TextStyle(6.8, "#FFFFFF", True)


@cache
def format_color(color: str) -> str:
    """The operands of a PDF color operator."""
    return "{:.3f} {:.3f} {:.3f}".format(*HexColor(color).rgb())


def _format_cell(value: Cell, column: Column) -> str:
    if isinstance(value, float):
        return "<0.01" if 1e-9 < value < 0.005 else f"{value:,.2f}"
    return ("\u2013" if column.is_numeric or column.is_state else "") if value is None else str(value)


class Document:
    """`y` is the top of the free space on the current page, in points from the bottom."""

    def __init__(self, canvas: Canvas, page_size: tuple[float, float], fonts: Fonts, header: tuple[str, str]) -> None:
        self.canvas, self.fonts, self._header = canvas, fonts, header
        self.page_width, self.page_height = page_size
        self.width = self.page_width - 2 * MARGIN
        self.y = 0.0
        self.sections: list[tuple[str, int]] = []  # heading and page number
        self._get_text_operators = lru_cache(TEXT_CACHE_SIZE)(self._encode_text)

    def _encode_text(self, text: str, style: TextStyle) -> str:
        """The operators that reportlab's text object would emit, which is several times slower."""
        pdf = self.canvas._doc
        return f"{format_color(style.color)} rg" + "".join(
            f" {font.getSubsetInternalName(subset, pdf)} {style.size:g} Tf <{codes.hex()}> Tj"
            for font, run in self.fonts.split_runs(text, style.is_bold)
            for subset, codes in font.splitString(run, pdf)
        )

    def draw_text(
        self, x: float, y: float, text: str, style: TextStyle = BODY, align: Literal["left", "center", "right"] = "left"
    ) -> None:
        """One line, with its baseline at `y`."""
        text = clean_text(text).replace("\n", " ")
        if align != "left":
            x -= self.fonts.measure_text(text, style.size, style.is_bold) / (1 if align == "right" else 2)
        self.canvas.addLiteral(f"BT {x:.2f} {y:.2f} Td {self._get_text_operators(text, style)} ET")

    def wrap_text(self, text: str, width: float, style: TextStyle, max_line_count: int | None = None) -> list[str]:
        lines = self.fonts.wrap_text(text, width, style.size, style.is_bold)
        if max_line_count and len(lines) > max_line_count:
            return [*lines[: max_line_count - 1], lines[max_line_count - 1][:-1] + "…"]
        return lines

    def draw_lines(self, x: float, top: float, lines: Sequence[str], style: TextStyle) -> float:
        """Returns the y below the last line."""
        for line in lines:
            self.draw_text(x, top - style.size, line, style)
            top -= style.line_height
        return top

    def fill_rectangle(self, x: float, y: float, width: float, height: float, color: str) -> None:
        self.canvas.addLiteral(f"{format_color(color)} rg {x:.2f} {y:.2f} {width:.2f} {height:.2f} re f")

    def draw_rule(self, y: float) -> None:
        self.fill_rectangle(MARGIN, y, self.width, 0.4, RULE_COLOR)

    def start_page(self) -> None:
        self.canvas.showPage()
        self.canvas.doForm("page_frame")
        self.draw_text(self.page_width - MARGIN - 34, 30, f"Page {self.canvas.getPageNumber()}", MUTED, "right")
        self.y = self.page_height - _TOP_MARGIN

    @contextmanager
    def define_form(self, name: str) -> Iterator[None]:
        """Content that earlier pages refer to by `name`, and that depends on the later pages."""
        self.canvas.beginForm(name)
        yield
        self.canvas.endForm()

    def define_page_frame(self) -> None:
        """Call it on the last page."""
        page_count, top = self.canvas.getPageNumber(), self.page_height - 38
        title, firm = (self.wrap_text(text, self.width / 2 - 10, MUTED, 1)[0] for text in self._header)
        with self.define_form("page_frame"):
            self.draw_text(MARGIN, top, title, MUTED)
            self.draw_text(self.page_width - MARGIN, top, firm, MUTED, "right")
            self.draw_rule(top - 6)
            self.draw_rule(42)
            self.draw_text(MARGIN, 30, "Condition report", MUTED)
            self.draw_text(self.page_width - MARGIN - 31.5, 30, f"of {page_count}", MUTED)

    def reserve_height(self, height: float) -> bool:
        """Start a page unless `height` points are free. Returns whether it did."""
        if is_full := self.y - height < _BOTTOM_MARGIN:
            self.start_page()
        return is_full

    def add_section(self, title: str, min_height: float = 130) -> None:
        self.y -= 20
        self.reserve_height(min_height)
        heading = f"{len(self.sections) + 1}  {title}"
        self.sections.append((heading, self.canvas.getPageNumber()))
        self.canvas.bookmarkHorizontalAbsolute(heading, self.y + 10)
        self.canvas.addOutlineEntry(heading, heading)
        self.y = self.draw_lines(MARGIN, self.y, [heading], TextStyle(14, ACCENT_COLOR, True))
        self.fill_rectangle(MARGIN, self.y - 1, self.width, 1, ACCENT_COLOR)
        self.y -= 11

    def add_subheading(self, text: str, min_height: float = 70) -> None:
        self.y -= 6
        self.reserve_height(min_height)
        self.add_paragraph(text, SUBHEADING)

    def add_paragraph(self, text: str, style: TextStyle = BODY) -> None:
        for line in self.wrap_text(text, self.width, style):
            self.reserve_height(style.line_height)
            self.y = self.draw_lines(MARGIN, self.y, [line], style)
        self.y -= 6

    def _draw_cells(self, columns: Sequence[tuple[Column, float]], lines: Sequence[str], style: TextStyle) -> None:
        """One line of each cell of a row."""
        x, baseline = MARGIN, self.y - style.size
        for (column, width), text in zip(columns, lines, strict=True):
            if text and column.is_state:
                if text.isdigit():
                    self.fill_rectangle(x + width / 2 - 7, baseline - 2.4, 14, 10, STATE_COLORS[int(text)])
                self.draw_text(x + width / 2, baseline, text, style, "center")
            elif text and column.is_numeric:
                self.draw_text(x + width - _CELL_PADDING, baseline, text, style, "right")
            elif text:
                self.draw_text(x + _CELL_PADDING, baseline, text, style)
            x += width
        self.y -= style.line_height

    def _wrap_row(
        self, columns: Sequence[tuple[Column, float]], texts: Sequence[str], style: TextStyle
    ) -> list[list[str]]:
        """For each line of the row, the text of each cell."""
        cells = [
            self.wrap_text(text, width - 2 * _CELL_PADDING, style) if text else [""]
            for (_, width), text in zip(columns, texts, strict=True)
        ]
        return [[cell[index] if index < len(cell) else "" for cell in cells] for index in range(max(map(len, cells)))]

    def add_table(self, table: Table) -> None:
        """The heading repeats on each page. Only a row that is taller than half a page is split."""
        indices = [index for index, column in enumerate(table.columns) if column.pdf_width]
        unit_width = self.width / sum(column.pdf_width for column in table.columns)
        columns = [(table.columns[index], table.columns[index].pdf_width * unit_width) for index in indices]
        remark_columns = [(Column(""), columns[0][1]), (Column(""), self.width - columns[0][1])]
        heading_lines = self._wrap_row(columns, [column.heading for column, _ in columns], _TABLE_HEADING)

        def draw_heading() -> None:
            height = len(heading_lines) * _TABLE_HEADING.line_height + 8
            self.fill_rectangle(MARGIN, self.y - height, self.width, height, ACCENT_COLOR)
            self.y -= 4
            for line in heading_lines:
                self._draw_cells(columns, line, _TABLE_HEADING)
            self.y -= 4

        self.reserve_height(70)
        draw_heading()
        for row in table.rows:
            texts = [_format_cell(row[index], table.columns[index]) for index in indices]
            lines = [(columns, line, SMALL) for line in self._wrap_row(columns, texts, SMALL)]
            if table.has_remarks and row[-1]:
                remark_lines = self._wrap_row(remark_columns, ["", str(row[-1])], MUTED)
                lines += [(remark_columns, line, MUTED) for line in remark_lines]
            if self.reserve_height(min(len(lines) * SMALL.line_height + 7, self.page_height / 2)):
                draw_heading()
            self.y -= 3.5
            for line_columns, line, style in lines:
                if self.reserve_height(style.line_height):
                    draw_heading()
                self._draw_cells(line_columns, line, style)
            self.y -= 3
            self.draw_rule(self.y)
        self.y -= 10
