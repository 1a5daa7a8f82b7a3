"""A chart's data, and its rendering as SVG, PDF, CSV or a matplotlib figure."""

import base64
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure, SubFigure

from codebrim_tools.storage.files import PathLike, write_file
from codebrim_tools.storage.spreadsheet import format_csv

_CHART_SIZE = 5.4, 3.8  # inches
_MAX_DRAWN_POINTS = 1500  # of a line; the CSV has them all
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "codebrim",
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.parse_math": False,  # a class may have a `$` in its name
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_REPRODUCIBLE_METADATA = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}, "png": {}}


@contextmanager
def _apply_style(file_format: str = "") -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph")  # the viewer renders the text, with its fonts
        yield


class ChartFigure(Figure):
    """A figure that a notebook displays without pyplot."""

    def encode(self, file_format: str) -> bytes:
        buffer = io.BytesIO()
        with _apply_style(file_format):
            self.savefig(buffer, format=file_format, metadata=_REPRODUCIBLE_METADATA[file_format])
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encode("png")


@dataclass(frozen=True)
class Series:
    name: str
    x: Any  # a sequence of numbers
    y: Any  # of numbers or of category names
    style: dict[str, Any]  # keywords of `Axes.plot`
    is_in_legend: bool = True


@dataclass(frozen=True)
class Chart:
    name: str  # the stem of its files
    xlabel: str
    ylabel: str
    series: list[Series]
    settings: dict[str, Any] = field(default_factory=dict)  # keywords of `Axes.set`
    kept_x: float | None = None  # the checkpoint or epoch that became the model

    def draw(self, figure: SubFigure) -> None:
        axes, entries = figure.add_subplot(xlabel=self.xlabel, ylabel=self.ylabel), []
        for series in self.series:
            stride = max(1, len(series.x) // _MAX_DRAWN_POINTS)
            (line,) = axes.plot(series.x[::stride], series.y[::stride], **series.style)
            entries += [(line, series.name)] * series.is_in_legend
        if self.kept_x is not None:
            entries.append((axes.axvline(self.kept_x, color="#999", linewidth=1), "kept"))
            axes.locator_params("x", integer=True)
        axes.set(**self.settings)
        if entries:
            figure.legend(*zip(*entries, strict=True), loc="outside upper center", ncols=3)

    @cached_property
    def svg(self) -> bytes:
        return plot_charts([self]).encode("svg")

    @property
    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()

    def format_csv(self) -> str:
        """A row for each point. An undefined value is an empty cell."""
        rows: list[list[object]] = [["series", self.xlabel, self.ylabel]]
        for series in self.series:
            for point in zip(np.asarray(series.x).tolist(), np.asarray(series.y).tolist(), strict=True):
                rows.append([series.name, *(None if value != value else value for value in point)])
        return format_csv(rows, for_excel=True)


def plot_charts(charts: Sequence[Chart]) -> ChartFigure:
    """One figure of `charts`, two in a row."""
    columns, rows = min(len(charts), 2), math.ceil(len(charts) / 2)
    with _apply_style():
        figure = ChartFigure((_CHART_SIZE[0] * columns, _CHART_SIZE[1] * rows), layout="constrained")
        for chart, panel in zip(charts, figure.subfigures(rows, columns, squeeze=False).flat, strict=False):
            chart.draw(panel)
    return figure


def write_charts(charts: Iterable[Chart], directory: PathLike, with_pdf: bool = True) -> None:
    for chart in charts:
        write_file(Path(directory, f"{chart.name}.svg"), chart.svg)
        write_file(Path(directory, f"{chart.name}.csv"), chart.format_csv())
        if with_pdf:
            write_file(Path(directory, f"{chart.name}.pdf"), plot_charts([chart]).encode("pdf"))
