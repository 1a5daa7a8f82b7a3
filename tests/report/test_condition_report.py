import io
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import matplotlib
import openpyxl
import pypdf
import pytest
from condition_examples import load_gray_jpeg, make_report
from PIL import Image

from codebrim_tools.report import pdf_pictures
from codebrim_tools.report.condition_report import ConditionReport
from codebrim_tools.report.pdf import write_pdf
from codebrim_tools.report.xlsx import write_xlsx
from codebrim_tools.survey.conditions import read_limits
from codebrim_tools.survey.quantities import assess_conditions
from codebrim_tools.system.errors import CodebrimError


def render_pages(directory, report):
    write_pdf(directory / "report.pdf", report)
    return pypdf.PdfReader(directory / "report.pdf").pages


def extract_text(pages):
    return " ".join(word for page in pages for word in page.extract_text().split())


def read_sheet(path, title):
    headings, *rows = openpyxl.load_workbook(path)[title].iter_rows()
    return [{heading.value: cell for heading, cell in zip(headings, row, strict=True)} for row in rows]


def test_pdf_content(tmp_path):
    load_jpeg, note = Mock(side_effect=load_gray_jpeg), "<b>Γέφυρα</b> &amp; Мост (Łódź) <img src='x'/>"
    Image.new("RGBA", (30, 10)).save(tmp_path / "logo.png")
    pages = render_pages(tmp_path, make_report(load_jpeg, note, logo=tmp_path / "logo.png"))
    text = extract_text(pages)
    for expected in (
        note,
        "m² 20.00 19.30 0.50 0.20 0.00",
        "0.30 m² UNREVIEWED",
        "the uncertainty does not separate CS 1 from CS 2",
        "1 new, 1 grown, 1 unchanged",
        "Previous survey · defect 7",
        "Element 215 North abutment not photographed",
        "broken.jpg truncated file",
        "Inspected by",
        f"of {len(pages)}",
    ):
        assert expected in text
    assert len(pages[0].images) == 1
    assert load_jpeg.call_count == 4  # once for each image with a defect or a change


def test_scale_bar_has_the_length_of_its_label():
    document, image = Mock(), make_report().images[0]
    document.fonts.measure_text.return_value = 20
    renderer = pdf_pictures.PictureRenderer(document, "metric", Path(), 1)
    renderer._draw_scale_bar(image, pdf_pictures.Rectangle(0, 0, 1000, 750), pdf_pictures.Rectangle(0, 0, 200, 150))
    assert document.draw_text.call_args.args[2] == "500 mm"
    assert document.fill_rectangle.call_args.args[2] == pytest.approx(50)  # 2,000 mm are 200 points


def test_pictures_are_reduced_to_their_byte_limit():
    buffer = io.BytesIO()
    Image.effect_noise((800, 600), 40).save(buffer, "JPEG")
    content = pdf_pictures._compress_jpeg(buffer.getvalue(), 40_000)
    assert len(content) <= 40_000
    assert Image.open(io.BytesIO(content)).size == (400, 300)


def test_a_long_note_continues_on_the_next_pages(tmp_path):
    words = [f"word{index}" for index in range(1500)]
    text = extract_text(render_pages(tmp_path, make_report(lambda: None, " ".join(words))))
    assert set(words) <= set(text.replace(";", "").split())
    assert "Picture not available" in text


def test_a_missing_glyph_needs_a_font(tmp_path):
    report = make_report(structure="Pier \u2312\u23b0\u3030")
    with pytest.raises(CodebrimError, match=r"fonts lack .*--font"):
        write_pdf(tmp_path / "report.pdf", report)
    assert not list(tmp_path.iterdir())
    font = Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf")
    assert "Pier \u210a" in extract_text(render_pages(tmp_path, replace(report, structure="Pier \u210a", font=font)))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"font": Path(__file__)}, "TrueType"), ({"logo": Path(__file__)}, "logo"), ({"firm": "גשר"}, "right-to-left")],
)
def test_bad_settings(tmp_path, fields, expected):
    with pytest.raises(CodebrimError, match=expected):
        write_pdf(tmp_path / "report.pdf", make_report(**fields))


def test_empty_report(tmp_path):
    report = ConditionReport(assessment=assess_conditions([], [], {}, read_limits()), images=[])
    assert "No defects were recorded." in extract_text(render_pages(tmp_path, report))
    write_xlsx(tmp_path / "report.xlsx", report)
    assert read_sheet(tmp_path / "report.xlsx", "Defects") == []


@pytest.mark.parametrize("note", ["=1+1", "{=1+1}", "mailto:a", "007", "<r>a & b</r>"])
def test_workbook_keeps_text_as_text(tmp_path, note):
    write_xlsx(tmp_path / "report.xlsx", make_report(structure=note))
    cell = read_sheet(tmp_path / "report.xlsx", "Report")[0]["Value"]
    assert (cell.value.strip(), cell.data_type, cell.hyperlink) == (note, "s", None)


def test_workbook_in_us_units(tmp_path):
    write_xlsx(path := tmp_path / "report.xlsx", make_report(units="us"))
    deck, _, _, abutment = read_sheet(path, "Elements")
    assert (deck["Unit"].value, deck["Total"].value) == ("ft²", pytest.approx(215.278, abs=1e-3))
    assert sum(deck[f"CS {state}"].value for state in range(1, 5)) == pytest.approx(deck["Total"].value)
    assert [abutment[name].value for name in ("CS 1", "CS 3", "Not determined")] == [None, None, 30]
    defects = read_sheet(path, "Defects")
    assert defects[2]["Width (in)"].value == pytest.approx(0.32 / 25.4)
    assert (defects[4]["Area (in²)"].value, defects[4]["Area (px²)"].value) == (None, 90_000)
    assert [row["Change"].value for row in read_sheet(path, "Changes")] == ["new", "grown", "unchanged"]


def test_printed_quantities_add_up(tmp_path):
    assert "ft² 215.28 207.70 5.43 2.15 0.00" in extract_text(render_pages(tmp_path, make_report(units="us")))
