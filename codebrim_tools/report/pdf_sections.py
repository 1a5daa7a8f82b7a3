"""The sections of a PDF, in order."""

from pathlib import Path
from tempfile import TemporaryDirectory

from reportlab import rl_config
from reportlab.lib.pagesizes import A4, LETTER
from reportlab.pdfgen.canvas import Canvas

from codebrim_tools.report import condition_tables as tables
from codebrim_tools.report.condition_report import ConditionReport
from codebrim_tools.report.pdf_fonts import Fonts, clean_text
from codebrim_tools.report.pdf_layout import MARGIN, MUTED, Document
from codebrim_tools.report.pdf_photos import add_comparison, add_photo_log
from codebrim_tools.report.pdf_pictures import PictureRenderer
from codebrim_tools.report.pdf_summary import add_condition_bars, add_summary, define_contents, draw_cover


def _add_table_section(document: Document, title: str, table: tables.Table, empty_text: str) -> None:
    document.add_section(title, 130 if table.rows else 60)
    if table.rows:
        document.add_table(table)
    else:
        document.add_paragraph(empty_text)


def _add_signature_block(document: Document, report: ConditionReport) -> None:
    document.add_section("Signatures", 160)
    for role, name in (("Inspected by", report.inspector), ("Checked by", "")):
        document.y -= 36
        for caption, start, end in ((role, 0, 0.38), ("Signature", 0.42, 0.78), ("Date", 0.82, 1)):
            x, width = MARGIN + start * document.width, (end - start) * document.width
            document.fill_rectangle(x, document.y, width, 0.6, MUTED.color)
            document.draw_text(x, document.y - 10, caption, MUTED)
        style = MUTED._replace(size=9, color="#000000")
        lines = document.wrap_text(name, 0.38 * document.width, style, 2)
        document.draw_lines(MARGIN, document.y + 2 + len(lines) * style.line_height, lines, style)
        document.y -= 18


def _count_pictures(report: ConditionReport) -> int:
    changes = report.comparison.changes if report.comparison else ()
    names = {view.image for item in report.assessment.defects for view in item.defect.views}
    images = {side.image for change in changes for side in (change.previous, change.current) if side}
    return len(images | {image for image in report.images if image.name in names})


def _add_sections(document: Document, pictures: PictureRenderer, report: ConditionReport) -> None:
    add_summary(document, report)
    elements = tables.build_element_table(report, decimals=2)
    _add_table_section(document, "Elements and condition states", elements, "No element table was given.")
    if elements.rows:
        add_condition_bars(document, report)
    _add_table_section(document, "Defect register", tables.build_defect_table(report), "No defects were recorded.")
    if report.comparison:
        add_comparison(document, pictures, report.comparison, report.units)
    add_photo_log(document, pictures, report)
    document.add_section("Method and limits")
    for paragraph in tables.list_method_paragraphs(report):
        document.add_paragraph(paragraph)
    document.add_table(tables.build_limit_table(report))
    not_inspected = tables.build_not_inspected_table(report)
    _add_table_section(document, "Not inspected", not_inspected, "Surfaces that no photo shows were not inspected.")
    _add_signature_block(document, report)


def render_pdf(report: ConditionReport) -> bytes:
    rl_config.useA85 = 0  # ASCII85 enlarges each picture by a quarter, in pure Python
    page_size = LETTER if report.units == "us" else A4
    fonts = Fonts(report.font)
    canvas = Canvas("", page_size, pageCompression=1, initialFontName=fonts.split_runs("", False)[0][0].fontName)
    canvas.setTitle(clean_text(f"Condition report {report.structure}".strip()))
    canvas.setAuthor(clean_text(report.firm or report.inspector))
    canvas.setCreator("codebrim-tools")
    header = " · ".join(filter(None, (report.structure, report.date))), report.firm
    document = Document(canvas, page_size, fonts, header)
    draw_cover(document, report)
    with TemporaryDirectory() as directory:
        _add_sections(
            document, PictureRenderer(document, report.units, Path(directory), _count_pictures(report)), report
        )
    document.define_page_frame()
    define_contents(document)
    canvas.showPage()
    return canvas.getpdfdata()
