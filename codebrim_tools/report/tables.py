"""Tables for a terminal, a spreadsheet, Markdown and LaTeX. Scores are in percent."""

from __future__ import annotations

import math
from dataclasses import astuple, fields
from typing import TYPE_CHECKING

from codebrim_tools.report.table_markup import format_latex_table, format_markdown_table
from codebrim_tools.storage.spreadsheet import format_csv

if TYPE_CHECKING:
    from codebrim_tools.eval.evaluation import Evaluation

Table = list[list[str]]  # the first row is the heading, and the first column is text


def format_percent(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{100 * value:.{digits}f}"


def format_interval(interval: tuple[float, float]) -> str:
    return "n/a" if math.isnan(interval[0]) else f"{format_percent(interval[0])} to {format_percent(interval[1])}"


def format_caption(result: Evaluation) -> str:
    protocol, image_count = result.protocol, len(result.dataset.samples)
    subset = f"all {image_count} images" if result.split == "all" else f"{result.split} split, {image_count} images"
    return f"Protocol {protocol.name} ({protocol.summary}); {subset}" if result.has_boxes else f"Cell score; {subset}"


def list_remarks(result: Evaluation) -> list[str]:
    """The footnotes of `build_class_table`."""
    lines = []
    if result.alone and result.has_boxes:
        lines.append('"Alone" is the detector without its verifier; the other columns are the whole model.')
    if result.has_boxes and (unverified := ", ".join(result.unverified)):
        lines.append(f"The detector's score stands for {unverified}: on val the verifier did not help.")
    if result.ignored_ground_truth_count:
        lines.append(f"{result.ignored_ground_truth_count} truths marked difficult or crowd are not counted.")
    if not result.has_boxes and result.not_inspected:
        lines.append(f"Not inspected: {', '.join(result.not_inspected)}.")
    for use, count in result.excluded.items():
        if count:
            lines.append(f"{count} images that the model was {use.replace('_', ' ')} are not scored.")
    if unreadable := len(result.dataset.issues["unreadable"]):
        lines.append(f"{unreadable} unreadable images are not scored.")
    return lines


def build_class_table(result: Evaluation, intervals: bool = False) -> Table:
    stages = [result.alone, result.scores] if result.alone else [result.scores]
    heading = ["Class", "Truths", *(["AP alone", "AP verified"] if result.alone else ["AP"])]
    heading += [*["95% interval"] * intervals, "Threshold", "Precision", "Recall", "F1"]
    rows = [[*heading, *["False alarms alone"] * bool(result.alone), "False alarms"]]
    for name, metrics in result.scores.classes.items():
        is_inspected = name not in result.not_inspected
        row = [name if is_inspected else f"{name} (not inspected)", str(metrics.truths)]
        row += [format_percent(stage.classes[name].ap) for stage in stages]
        row += [format_interval(result.intervals[name])] if intervals else []
        row.append(f"{metrics.threshold:.2f}" if is_inspected else "n/a")
        row += map(format_percent, (metrics.precision, metrics.recall, metrics.f1))
        rows.append(row + [str(stage.classes[name].false_positives) for stage in stages])
    total = ["mAP", str(sum(metrics.truths for metrics in result.scores.classes.values()))]
    total += [format_percent(stage.map) for stage in stages]
    total += [format_interval(result.map_interval)] if intervals else []
    return [*rows, total + [""] * (len(rows[0]) - len(total))]


def _build_cell_table(result: Evaluation) -> Table:
    rows = [["Class", "Labelled cells", "Flagged", "Clean cells", "Flagged"]]
    for name, score in result.segmentation.cells.items():
        labelled, clean = map(format_percent, (score.labelled_flagged, score.clean_flagged))
        rows.append([name, str(score.labelled_count), labelled, str(score.clean_count), clean])
    return rows


def build_segmentation_tables(result: Evaluation) -> dict[str, Table]:
    """By title, the tables of masks and cells that have rows."""
    masks = [["Class", "Images", "With a finding", "Pixel IoU", "Centerline precision", "Recall", "F1"]]
    for name, score in result.segmentation.masks.items():
        image_count, *fractions = astuple(score)
        masks.append([name, str(image_count), *map(format_percent, fractions)])
    others = [["Class", "Findings per image"]]
    others += [[name, f"{rate:.2f}"] for name, rate in result.segmentation.other_findings_per_image.items()]
    tables = {"Masks": masks, "Cells": _build_cell_table(result), "Classes that the cells do not label": others}
    return {title: table for title, table in tables.items() if len(table) > 1}


def _build_main_table(result: Evaluation) -> Table:
    return build_class_table(result, intervals=True) if result.has_boxes else _build_cell_table(result)


def build_map_table(scores: dict[str, dict[str, dict[str, float]]]) -> Table:
    """`scores` compares heatmaps with masks, by method and then by class."""
    rows = []
    for method, classes in scores.items():
        for name, metrics in classes.items():
            percentages = [format_percent(metrics[key]) for key in ("iou", "f1", "pointing")]
            rows.append([name, method, str(metrics["photos"]), f"{metrics['threshold']:.2f}", *percentages])
    heading = ["Class", "Method", "Images", "Threshold", "IoU", "F1", "Pointing game"]
    return [heading, *sorted(rows, key=lambda row: row[0])]


def format_text_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table)
    return "\n".join("  ".join(row).rstrip() for row in rows)


def format_markdown(result: Evaluation) -> str:
    return format_markdown_table(_build_main_table(result), format_caption(result))


def format_latex(result: Evaluation) -> str:
    return format_latex_table(_build_main_table(result), format_caption(result), has_total=result.has_boxes)


def _round_cell(cell: object) -> object:
    return (None if math.isnan(cell) else round(cell, 6)) if isinstance(cell, float) else cell


def format_evaluation_csv(result: Evaluation) -> str:
    """As in the JSON, scores are in 0..1 here. An undefined value is an empty cell."""
    if not result.has_boxes:
        from codebrim_tools.eval.segmentation import CellScore  # imports numpy

        cell_rows = [[name, *map(_round_cell, astuple(score))] for name, score in result.segmentation.cells.items()]
        return format_csv([["class", *(field.name for field in fields(CellScore))], *cell_rows], for_excel=True)
    columns = ["truths", "threshold", "precision", "recall", "f1", "true_positives", "false_positives"]
    detector_only, context = result.alone, [result.protocol.name, result.split]
    rows: list[list[object]] = [["class", "protocol", "split", "ap", "ap_low", "ap_high", "ap_alone", *columns]]
    for name, metrics in result.classes.items():
        aps = [metrics.ap, *result.intervals[name], detector_only.classes[name].ap if detector_only else None]
        rows.append([name, *context, *aps, *(getattr(metrics, column) for column in columns)])
    aps = [result.map, *result.map_interval, detector_only.map if detector_only else None]
    rows.append(["mAP", *context, *aps, *[None] * len(columns)])
    return format_csv(([_round_cell(cell) for cell in row] for row in rows), for_excel=True)
