"""A condition report as a PDF. Importing this module does not import reportlab."""

from pathlib import Path

from codebrim_tools.report.condition_report import ConditionReport
from codebrim_tools.storage.files import write_file


def write_pdf(path: Path, report: ConditionReport) -> None:
    from codebrim_tools.report.pdf_sections import render_pdf

    write_file(path, render_pdf(report))
