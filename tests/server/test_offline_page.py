"""report.html from a file:// URL, and `review` on the file that it saves."""

import io
import json
import shutil

import pypdf
from builders import list_boxes, read_csv_rows, write_text
from playwright.sync_api import expect
from predictor_double import PredictorDouble, install_predictor_double
from review_driver import (
    MARKUP_TEXT,
    drag_mouse,
    expect_finding,
    get_button,
    open_view,
    press_keys,
    read_items,
    show_whole_image,
)

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset


def get_report_url(directory):
    return (directory / "report.html").as_uri()


def save_review(page, path):
    with page.expect_download() as download:
        get_button(page, "Save review").click()
    download.value.save_as(path)
    return path


def test_two_tabs_a_reload_and_a_second_inspector(tmp_path, directory, open_page, run_cli):
    page = open_page(get_report_url(directory))
    tab, other = open_page(get_report_url(directory), beside=page), open_page(get_report_url(directory))
    page.get_by_label("Note").fill(MARKUP_TEXT)
    page.get_by_label("Note").blur()
    expect(tab.get_by_label("Note")).to_have_value(MARKUP_TEXT)
    press_keys(tab, "a", "a", "d", "x")
    expect(page.locator("#progress")).to_have_text("3 of 5 reviewed")
    to_screen = show_whole_image(page)
    get_button(page, "Draw a box").click()
    drag_mouse(page, to_screen(600, 600), to_screen(900, 800))
    page.reload()
    expect(page.locator("#progress")).to_have_text("4 of 6 reviewed")
    first_file = save_review(page, tmp_path / "ana.json")
    expect(page.locator("#save-state")).to_have_text("5 not in the survey")  # the download may have been cancelled

    press_keys(other, "3", "ArrowRight", "x")
    open_view(other, "Report")
    other.get_by_label("Inspector").fill("Ben Łoś")
    second_file = save_review(other, tmp_path / "ben.json")
    assert [run_cli("review", directory, file)[0] for file in (second_file, first_file)] == [0, 0]
    items = read_items(directory)
    assert (items[1].decision.note, items[1].decision.condition, items[1].decision.conflicts) == (MARKUP_TEXT, 3, [])
    assert [(conflict.status, conflict.version.author) for conflict in items[2].decision.conflicts] == [
        ("accepted", "Ana")
    ]
    assert (items[2].status, items[2].decision.author) == ("rejected", "Ben Łoś")
    assert [len(boxes) for boxes in list_boxes(read_dataset(directory / "reviewed")).values()] == [2]
    page.reload()
    expect(page.locator("#save-state")).to_have_text("No changes")
    page.get_by_label("Show").select_option("conflicts")
    expect_finding(page, 2)


def test_unsaved_decisions_of_the_released_page_are_kept(tmp_path, directory, open_page):
    review, item = json.loads((directory / "review.json").read_text()), read_items(directory)[1]
    decision = {"image": "deck/1.jpg", "digest": item.id.split()[0], "status": "rejected", "note": "joint", "time": 5}
    review["decisions"] = {item.id: decision | {"xyxy": item.xyxy, "labels": item.labels, "condition": None}}
    page = open_page(get_report_url(directory))
    page.evaluate(
        "(review) => localStorage.setItem(`codebrim-review-${review.survey}`, JSON.stringify(review))", review
    )
    page.reload()
    expect(page.locator("#progress")).to_have_text("1 of 5 reviewed")
    api.review(directory, save_review(page, tmp_path / "review.json"))
    assert [row["note"] for row in read_csv_rows(directory, "rejected.csv")] == ["joint"]


def test_another_model_and_lost_pictures(tmp_path, directory, open_page, monkeypatch):
    page = open_page(get_report_url(directory))
    press_keys(page, "a")
    predict_findings = PredictorDouble.predict_findings
    install_predictor_double(monkeypatch)
    monkeypatch.setattr(PredictorDouble, "identity", "another")
    # This model finds only the first defect of each image, and its verifier drops that.
    monkeypatch.setattr(
        PredictorDouble, "predict_findings", lambda *arguments: (f := predict_findings(*arguments)[0], f[:0], f[:1])[1:]
    )
    write_text(directory.with_name("photos") / "broken.jpg", "no image")
    api.detect("starter", directory.with_name("photos"), directory)
    for name in ("photos", "out/pictures"):
        shutil.rmtree(directory.parent / name)
    api.remove_images(directory, [])
    page.reload()
    expect(page.locator(".resolution")).to_contain_text("No picture")
    expect(get_button(page, "1 file not inspected")).to_be_visible()
    page.get_by_label("Show").select_option("superseded")
    expect(page.locator("#queue-count")).to_have_text("2 findings in the filter")
    page.get_by_label("Show").select_option("dropped")
    expect_finding(page, 4)
    get_button(page, "Accept").click()
    survey = api.review(directory, save_review(page, tmp_path / "review.json")).survey
    assert [(row.finding, row.status) for row in survey.findings] == [(1, "accepted"), (4, "accepted")]


def test_printout_has_the_whole_heading_and_page_numbers(directory, open_page):
    page, structure = open_page(get_report_url(directory)), " ".join(f"Span{index}" for index in range(60))
    open_view(page, "Report")
    page.get_by_label("Structure").fill(structure)
    texts = [" ".join(sheet.extract_text().split()) for sheet in pypdf.PdfReader(io.BytesIO(page.pdf())).pages]
    assert structure in texts[0]
    assert all(f"Page {index} of {len(texts)}" in text for index, text in enumerate(texts, 1))
    assert all(f"No. {number}" in " ".join(texts) for number in range(1, 6))
