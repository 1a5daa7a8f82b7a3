"""An experiment's table of variants, and its list of runs."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from codebrim_tools.artifacts.experiment_directory import Trial
from codebrim_tools.eval.protocols import compute_defined_mean
from codebrim_tools.eval.repeats import RepeatSummary, summarize_repeats
from codebrim_tools.report.table_markup import format_latex_table, format_markdown_table
from codebrim_tools.report.tables import Table, format_interval, format_percent
from codebrim_tools.storage.files import write_file
from codebrim_tools.storage.spreadsheet import format_csv

Rows = list[dict[str, Any]]


def _format_p_value(value: float) -> str:
    return "n/a" if math.isnan(value) else "< 0.001" if value < 0.001 else f"{value:.3f}"


def _format_rows_as_csv(rows: Rows) -> str:
    """An undefined value is an empty cell."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = ([None if (value := row.get(column)) != value else value for column in columns] for row in rows)
    return format_csv([columns, *cells], for_excel=True)


@dataclass(frozen=True)
class ExperimentTable:
    metric: str  # mAP or Accuracy
    published: dict[str, float | None]  # for every variant, in order: a paper's figure in percent
    baseline: str
    trials: list[Trial]  # at least one

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """By variant, then by seed or fold."""
        scores: dict[str, dict[str, float]] = {name: {} for name in self.published}
        for trial in self.trials:
            scores[trial.variant][trial.repeat] = trial.score
        return scores

    @cached_property
    def summaries(self) -> dict[str, RepeatSummary]:
        return summarize_repeats(self.scores, self.baseline)

    def _compute_detail_means(self, variant: str) -> dict[str, float]:
        names = dict.fromkeys(name for t in self.trials for name, value in t.details.items() if value is not None)
        details = [trial.details for trial in self.trials if trial.variant == variant]
        return {name: compute_defined_mean(np.array([row.get(name) for row in details], float)) for name in names}

    def list_variant_rows(self) -> Rows:
        """Scores are in 0..1."""
        context = {"metric": self.metric, "split": self.trials[0].split, "baseline": self.baseline}
        return [
            {"variant": name, **context, **asdict(summary), **self._compute_detail_means(name)}
            | {"published": math.nan if (figure := self.published[name]) is None else round(figure / 100, 10)}
            for name, summary in self.summaries.items()
        ]

    def list_run_rows(self) -> Rows:
        return [
            {"variant": trial.variant, "repeat": trial.repeat, "split": trial.split, "score": trial.score}
            | trial.details
            for trial in self.trials
        ]

    def build_cells(self) -> Table:
        """Scores are in percent. A column is left out if no variant has a value in it."""
        digits, rows = 1 if self.metric == "mAP" else 2, []
        has_several_tests = sum(not math.isnan(summary.p_value) for summary in self.summaries.values()) > 1
        for name, summary in self.summaries.items():
            deviation = f" ± {format_percent(summary.std, digits)}" if summary.run_count > 1 else ""
            row = {"Variant": name, "Runs": str(summary.run_count)}
            row[self.metric] = format_percent(summary.mean, digits) + deviation
            comparison = {
                "Difference": f"{100 * summary.difference:+.{digits}f}" if summary.pair_count else "n/a",
                "95% interval": format_interval((summary.difference_low, summary.difference_high)),
                "p": _format_p_value(summary.p_value),
                "p (Holm)": _format_p_value(summary.p_holm) if has_several_tests else "",
            }
            row |= dict.fromkeys(comparison, "") if name == self.baseline else comparison
            for heading, mean in self._compute_detail_means(name).items():
                row[heading] = (
                    f"{mean:.3f}".replace("nan", "n/a") if heading == "RMSE" else format_percent(mean, digits)
                )
            rows.append(row | {"Published": "" if (figure := self.published[name]) is None else f"{figure:g}"})
        headings = [key for key in rows[0] if key == "Variant" or any(row[key] not in ("", "n/a") for row in rows)]
        return [headings, *([row[heading] for heading in headings] for row in rows)]

    def format_caption(self) -> str:
        unit = f"{self.trials[0].repeat.partition('-')[0]}s"
        metric = "mAP@0.5 (protocol voc12)" if self.metric == "mAP" else self.metric
        caption = f"{metric} on the {self.trials[0].split} split, in percent: mean ± standard deviation over {unit}"
        if len(self.published) > 1:
            caption += f'. Differences are from "{self.baseline}"; p is of a two-sided paired t-test'
        if any(figure is not None for figure in self.published.values()):
            caption += ". Published figures are from other splits or data, and are not comparable"
        return caption

    def write_files(self, directory: Path) -> None:
        cells, caption = self.build_cells(), self.format_caption()
        write_file(directory / "table.csv", _format_rows_as_csv(self.list_variant_rows()))
        write_file(directory / "table.md", format_markdown_table(cells, caption))
        write_file(directory / "table.tex", format_latex_table(cells, caption))
        write_file(directory / "runs.csv", _format_rows_as_csv(self.list_run_rows()))
