"""The served application in a real browser."""

import io
import shutil

import openpyxl
import pypdf
import pytest
from builders import read_csv_rows, write_text
from playwright.sync_api import expect
from review_driver import (
    MARKUP_NAME,
    MARKUP_TEXT,
    PHONE,
    drag_finger,
    drag_mouse,
    expect_finding,
    get_button,
    open_view,
    press_keys,
    read_items,
    read_stored_survey,
    show_whole_image,
    wait_until_saved,
)

from codebrim_tools import api
from codebrim_tools.server.serving import start_server


def list_statuses(directory):
    return [item.status for item in read_items(directory).values()]


def test_keyboard_alone(server, directory, open_page):
    page = open_page(server.url)
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP_TEXT)
    press_keys(page, "a", "x", "3", "Shift+Q", "n")
    page.keyboard.type(MARKUP_TEXT)
    press_keys(page, "Escape", "a")
    expect_finding(page, 4)
    expect(page.locator("#progress")).to_have_text("3 of 5 reviewed")
    press_keys(page, "x", "Control+z")
    expect_finding(page, 4)
    press_keys(page, "Control+y", "Control+z", "ArrowRight", "d", "?")
    expect(page.get_by_role("dialog")).to_contain_text("Accept, and go on")
    press_keys(page, "x", "Escape")  # no shortcut acts behind a dialog
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator("#image-name")).to_have_text(MARKUP_NAME)
    press_keys(page, "b", "w", "Space", "ArrowRight", "ArrowRight", "ArrowDown", "Space")
    expect_finding(page, 6)
    press_keys(page, "g", "ArrowLeft", "Shift+ArrowLeft", "2")
    expect(page.get_by_role("option", selected=True).filter(has_text="No.")).to_have_count(2)
    wait_until_saved(page)

    items = read_items(directory)
    assert list_statuses(directory) == ["accepted", "rejected", "accepted", "accepted", "accepted", "accepted"]
    assert [items[number].decision.condition for number in items] == [None, None, 3, 2, 2, None]
    assert (items[3].labels, items[3].decision.note) == (["Spallation", "Crack"], MARKUP_TEXT)
    x1, y1, x2, y2 = items[6].xyxy
    assert (x1, y1, (x2 - x1) / (y2 - y1)) == pytest.approx((600, 350, 2), rel=0.05)
    assert {item.decision.author for item in items.values()} == {"Ana"}
    server.jobs.update_tables()
    assert {row["note"] for row in read_csv_rows(directory)} == {"", "'" + MARKUP_TEXT}
    assert [row["finding"] for row in read_csv_rows(directory, "rejected.csv")] == ["2"]
    assert server.jobs.publish_all().image_count == 1


def test_drawing_and_measuring_by_mouse(server, directory, open_page):
    page = open_page(server.url)
    with page.expect_response(lambda response: response.url.endswith("/512,0,1024,512/512,512.jpg") and response.ok):
        page.get_by_role("option").filter(has_text="No. 5").click()  # zooms to the original's pixels
    to_screen = show_whole_image(page)
    get_button(page, "Draw a box").click()
    get_button(page, "Cancel").click()
    expect(page.locator("#progress")).to_have_text("0 of 5 reviewed")  # nothing is recorded before it is drawn

    get_button(page, "Scale from two points").click()
    for x in (100, 1100):
        page.mouse.click(*to_screen(x, 850))
    page.get_by_label("Distance").fill("500")
    get_button(page, "Set scale").click()
    expect(page.locator("#size")).to_contain_text("mm")
    get_button(page, "Draw a crack line").click()
    for point in ((200, 704), (500, 696), (900, 703)):
        page.mouse.click(*to_screen(*point))
    get_button(page, "Finish").click()
    expect_finding(page, 6)
    expect(page.locator("#size")).to_contain_text("±")

    get_button(page, "Draw a polygon").click()
    for point in ((900, 200), (1100, 200), (1100, 400), (900, 200)):
        page.mouse.click(*to_screen(*point))
    expect_finding(page, 7)
    get_button(page, "Adjust").click()
    drag_mouse(page, to_screen(1100, 400), to_screen(1100, 600))
    get_button(page, "Draw a box").click()
    drag_mouse(page, to_screen(300, 250), to_screen(100, 150))
    expect_finding(page, 8)
    wait_until_saved(page)
    rows = {row.finding: row for row in read_stored_survey(directory).findings}
    assert (rows[6].length_mm, rows[6].median_width_mm) == pytest.approx((350, 1.5), rel=0.15)
    assert (rows[7].label, rows[7].area_mm2) == ("Spallation", pytest.approx(100 * 200 / 2, rel=0.03))
    assert rows[8][4:8] == pytest.approx((100, 150, 300, 250), abs=3)

    get_button(page, "Scale from four corners").click()
    for point in ((100, 500), (1100, 500), (1100, 800), (100, 800)):
        page.mouse.click(*to_screen(*point))
    page.get_by_label("First edge").fill("2000")
    page.get_by_label("Second edge").fill("600")
    get_button(page, "Set scale").click()
    expect(page.get_by_role("complementary")).to_contain_text("four corners")
    page.mouse.click(*to_screen(600, 350))
    get_button(page, "Cut the finding in two").click()
    for y in (250, 450):
        page.mouse.click(*to_screen(600, y))
    expect(page.get_by_role("complementary")).to_contain_text("Cut in two")
    areas = [row.area_mm2 for row in read_stored_survey(directory).findings if row.finding > 8]
    assert areas == pytest.approx([400 * 200] * 2, rel=0.03)


def test_typed_values_and_the_click_after_them_are_kept(server, directory, open_page):
    page = open_page(server.url)
    get_button(page, "Next finding").click()
    for name, value in (("Left", "600"), ("Top", "500"), ("Right", "700"), ("Bottom", "560")):
        page.get_by_label(name, exact=True).fill(value)  # the left edge passes the right one
    get_button(page, "Accept").click(delay=50)
    expect_finding(page, 3)
    page.get_by_label("Right", exact=True).fill("10")
    page.get_by_label("Right", exact=True).press("Enter")
    expect(page.locator(".toast")).to_contain_text("The box is unchanged")
    page.get_by_label("Note").press_sequentially("loose")
    get_button(page, "Reject").click(delay=50)
    wait_until_saved(page)
    items = read_items(directory)
    assert (items[2].status, items[2].xyxy) == ("accepted", (600, 500, 700, 560))
    assert (items[3].status, items[3].xyxy, items[3].decision.note) == ("rejected", items[3].box.xyxy, "loose")


def test_touch(server, directory, open_page):
    page = open_page(server.url, **PHONE)
    get_button(page, "Accept").tap()
    expect_finding(page, 2)
    to_screen = show_whole_image(page)
    drag_finger(page, to_screen(200, 160), to_screen(400, 600))  # a swipe from the box's corner only pans
    to_screen = show_whole_image(page)
    get_button(page, "Adjust").tap()
    drag_finger(page, to_screen(200, 160), to_screen(500, 500), "touchCancel")
    get_button(page, "Finish").tap()
    get_button(page, "Draw a box").tap()
    drag_finger(page, to_screen(700, 500), to_screen(1000, 800))
    expect_finding(page, 6)
    get_button(page, "Adjust").tap()
    drag_finger(page, to_screen(1000, 800), to_screen(1150, 650))
    wait_until_saved(page)
    items = read_items(directory)
    assert (items[1].status, items[2].decision) == ("accepted", None)
    assert items[6].xyxy == pytest.approx((700, 500, 1150, 650), abs=8)
    for view in ("Images", "Map", "Report", "Grid"):
        open_view(page, view)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]
    for number in (2, 3):
        page.get_by_role("option").filter(has_text=f"No. {number}").tap()
    get_button(page, "Reject").tap()
    expect(page.locator("#progress")).to_have_text("4 of 6 reviewed")
    expect(page.get_by_role("listbox").get_by_role("option", selected=True)).to_have_count(0)


def test_two_tabs_merge_their_fields_and_show_a_real_conflict(server, directory, open_page):
    first = open_page(server.url)
    second = open_page(server.url, beside=first)
    first.get_by_label("Note").fill("from the first")
    first.get_by_label("Note").blur()
    get_button(second, "State 3 Poor").click()
    expect(second.get_by_label("Note")).to_have_value("from the first")
    expect(get_button(first, "State 3 Poor")).to_have_attribute("aria-pressed", "true")

    third = open_page(server.url)  # another profile, which hears of the others only from the server
    press_keys(third, "ArrowLeft")
    third.route("**/api/**", lambda route: route.abort())
    expect(third.get_by_role("alert")).to_contain_text("Every decision so far is saved")
    get_button(first, "State 2 Fair").click()
    wait_until_saved(first)
    get_button(third, "State 4 Severe").click()
    expect(third.locator("#save-state")).to_have_text("1 not saved")
    third.unroute("**/api/**")
    conflict = first.get_by_role("group", name="Conflict in condition")
    expect(conflict.locator("b")).to_have_text(["4", "2"])
    conflict.get_by_role("button").last.click()
    expect(get_button(third, "State 2 Fair")).to_have_attribute("aria-pressed", "true")
    decision = read_items(directory)[1].decision
    assert (decision.condition, decision.note, decision.conflicts) == (2, "from the first", [])


def test_filters_bulk_decisions_and_the_position(server, directory, open_page):
    page = open_page(server.url)
    press_keys(page, "Shift+W", "ArrowRight", "x")  # the crack, of score 0.9, is also a spall, of score 1
    page.get_by_label("Class").select_option("Crack")
    page.get_by_label("Score from").fill("0.95")
    expect(page.locator("#queue-count")).to_have_text("0 findings in the filter")
    expect(page.get_by_role("complementary")).to_contain_text("The filters hide 1 finding here")
    page.get_by_label("Score from").fill("")
    page.get_by_label("Class").select_option("Spallation")
    get_button(page, "Accept all…").click()
    get_button(page, "Accept the 2 not reviewed").click()
    page.get_by_label("Show").select_option("accepted")
    wait_until_saved(page)
    assert list_statuses(directory) == ["accepted", "rejected", "accepted", "open", "accepted"]
    server.jobs.update_tables()
    row_count = sum(row["label"] == "Spallation" for row in read_csv_rows(directory))
    expect(page.locator("#queue-count")).to_have_text(f"{row_count} findings in the filter")
    get_button(page, "Undo").click()
    expect(page.locator("#queue-count")).to_have_text("1 finding in the filter")
    page.go_back()
    expect(page.get_by_label("Show")).to_have_value("all")
    expect(page.locator("#queue-count")).to_have_text("4 findings in the filter")
    page.get_by_role("option").filter(has_text="No. 5").click()
    page.wait_for_url("**girder**")
    returned = open_page(server.url, beside=page)
    expect_finding(returned, 5)
    expect(returned.get_by_label("Class")).to_have_value("Spallation")


def test_elements_merges_changes_and_exports(tmp_path, directory, open_page):
    api.set_scale(directory, options=api.ScaleOptions(mm_per_pixel=1))
    api.assess_findings(shutil.copytree(directory, directory.with_name("earlier")), [2], reject=True)
    with start_server(directory, directory.with_name("earlier"), port=0, author="Ben") as server:
        page = open_page(server.url)
        open_view(page, "Map")
        west, east = (float(point.get_attribute("cx")) for point in page.locator(".plot circle").all())
        assert west < east
        open_view(page, "Merges")
        get_button(page, "Find merges").click()
        get_button(page.get_by_role("region", name="Findings 1, 4"), "One defect").click()
        expect(page.get_by_role("main")).to_contain_text("0 proposed, 1 confirmed")

        open_view(page, "Elements")
        with page.expect_file_chooser() as chooser:
            get_button(page, "Import CSV or XLSX").click()
        table = "number;name;material;quantity;unit\n12;Deck;RC;20,5;m2\n"
        chooser.value.set_files(write_text(tmp_path / "elements.csv", table))
        expect(get_button(page, "12 Deck")).to_be_visible()
        get_button(page, "Add an element").click()
        for label, value in (("Number", "109"), ("Name", MARKUP_TEXT), ("Total quantity", "0")):
            page.get_by_label(label, exact=True).fill(value)
        get_button(page, "Save").click()
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("is impossible")
        page.get_by_label("Total quantity").fill("12")
        get_button(page, "Save").click()
        open_view(page, "Images")
        page.get_by_role("option").filter(has_text=MARKUP_NAME).click()
        page.get_by_label("Element of the image").select_option(f"109 {MARKUP_TEXT}")
        open_view(page, "Elements")
        page.get_by_label("State of No. 5").select_option("4")
        page.get_by_role("row").filter(has_text="No. 5").get_by_label("Quantity").fill("1.5")
        page.keyboard.press("Enter")
        girder_cells = page.get_by_role("region", name="Elements").get_by_role("row").last.get_by_role("cell")
        expect(girder_cells).to_contain_text(["12 m²", "10.5", "1.5"])

        open_view(page, "Changes")
        get_button(page.get_by_role("region", name="unchanged: No. 3"), "Mark grown").click()
        expect(page.get_by_role("region", name="grown: No. 3")).to_contain_text("confirmed by Ben")
        get_button(page.get_by_role("region", name="new: No. 2"), "Confirm").click()
        expect(page.get_by_role("main")).to_contain_text("2 of 4 confirmed")

        open_view(page, "Report")
        page.get_by_label("Structure").fill("Mill Lane")
        contents = {}
        for kind in ("PDF", "XLSX"):
            with page.expect_download() as download:
                get_button(page, f"Export {kind}").click()
            contents[kind] = io.BytesIO(download.value.path().read_bytes())
    assert "Mill Lane" in pypdf.PdfReader(contents["PDF"]).pages[0].extract_text()
    workbook = openpyxl.load_workbook(contents["XLSX"])
    headings, *_, girder = workbook["Elements"].values
    assert girder[headings.index("Total") :][:5] == (12, 10.5, 0, 0, 1.5)
    assert ("grown", "confirmed by Ben") in [(row[0], row[-1]) for row in workbook["Changes"].values]
