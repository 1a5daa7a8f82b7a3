"""A condition report as a workbook."""

import io
from pathlib import Path
from typing import Any

from codebrim_tools.report import condition_tables as tables
from codebrim_tools.report.condition_report import ConditionReport
from codebrim_tools.report.condition_tables import ACCENT_COLOR, STATE_COLORS, Column, Table
from codebrim_tools.storage.files import write_file

_MAX_COLUMN_WIDTH = 60


def _write_sheet(workbook: Any, table: Table) -> None:
    sheet = workbook.add_worksheet(table.title)
    heading_format = workbook.add_format(
        {"bold": True, "font_color": "white", "bg_color": ACCENT_COLOR, "text_wrap": True, "valign": "vcenter"}
    )
    decimal_format = workbook.add_format({"num_format": "#,##0.00##"})
    long_text_format = workbook.add_format({"text_wrap": True, "valign": "top"})
    state_formats = {state: workbook.add_format({"bg_color": color}) for state, color in STATE_COLORS.items()}
    columns = [(index, column) for index, column in enumerate(table.columns) if column.in_workbook]
    for column_index, (source_index, column) in enumerate(columns):
        sheet.write_string(0, column_index, column.heading, heading_format)
        width, is_empty = max(9, *map(len, column.heading.split())), True
        for row_index, row in enumerate(table.rows, 1):
            value = row[source_index]
            is_empty &= value in (None, "")
            if isinstance(value, str) and value:
                # `write` would interpret text as a formula or a URL.
                text = value.encode("utf-8", "backslashreplace").decode()
                text_format = long_text_format if len(text) > _MAX_COLUMN_WIDTH else None
                if text.startswith("<r>") and text.endswith("</r>"):  # xlsxwriter would store it as raw XML
                    text += " "
                sheet.write_string(row_index, column_index, text, text_format)
                width = max(width, len(text))
            elif isinstance(value, float):
                sheet.write_number(row_index, column_index, value, decimal_format)
            elif isinstance(value, int):
                sheet.write_number(row_index, column_index, value, state_formats[value] if column.is_state else None)
        is_hidden = is_empty and column.heading.endswith(("(px)", "(px²)"))
        sheet.set_column(column_index, column_index, min(width, _MAX_COLUMN_WIDTH) + 4, None, {"hidden": is_hidden})
    sheet.set_row(0, 32)
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(table.rows), len(columns) - 1)
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
    sheet.repeat_rows(0)


def write_xlsx(path: Path, report: ConditionReport) -> None:
    import xlsxwriter

    facts = tables.list_report_facts(report) + [("Method", text) for text in tables.list_method_paragraphs(report)]
    sheets = [Table("Report", [Column("Item"), Column("Value")], facts), tables.build_summary_table(report)]
    sheets += [tables.build_element_table(report), tables.build_defect_table(report)]
    if report.comparison:
        sheets.append(tables.build_change_table(report.comparison.changes, report.units))
    sheets += [tables.build_photo_table(report), tables.build_not_inspected_table(report)]
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        for table in [*sheets, tables.build_limit_table(report)]:
            _write_sheet(workbook, table)
    write_file(path, buffer.getvalue())
