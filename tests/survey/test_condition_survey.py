"""From photos to the condition report: the manual's example, scales, decisions, merges and comparisons."""

import json
import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import openpyxl
import pytest
from builders import read_csv_rows, write_image, write_text
from PIL import ExifTags, Image, TiffImagePlugin
from predictor_double import SPALL_COLOR, install_predictor_double

from codebrim_tools import api
from codebrim_tools.cli.main import main

MANUAL = (Path(__file__).parents[2] / "docs/condition-report.md").read_text()
SURVEY = Path("findings")


def render_surface(width, seed):
    """Concrete at 1 mm per pixel."""
    noise = np.random.default_rng(seed).normal(size=(900, width)).astype(np.float32)
    gray = np.clip(180 + 90 * cv2.GaussianBlur(noise, (0, 0), 4), 150, 210)
    return np.dstack([gray] * 3).astype(np.uint8)


def render_deck():
    deck = render_surface(1800, seed=0)
    deck[399:401, 300:1700] //= 8
    deck[80:160, 100:200] = deck[430:510, 400:500] = deck[650:850, 100:500] = SPALL_COLOR
    deck[620:830, 770:980] = 255
    marker = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50).generateImageMarker(0, 150)
    deck[650:800, 800:950] = marker[..., None]
    return deck


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The manual's inputs, and the survey after its first three commands."""
    directory, deck, girder = tmp_path_factory.mktemp("example"), render_deck(), render_surface(1200, seed=1)
    girder[300:400, 400:800] = SPALL_COLOR
    for name, pixels in (("deck/1", deck[:, :1200]), ("deck/2", deck[:, 600:]), ("girder/1", girder)):
        write_image(directory / f"photos/{name}.jpg", pixels=pixels, subsampling=0)
    write_text(directory / "elements.csv", re.search(r"```csv\n(.*?)```", MANUAL, re.DOTALL)[1])
    with pytest.MonkeyPatch.context() as patch:
        install_predictor_double(patch)
        patch.chdir(directory)
        assert [main(words) for words in list_example_commands()[:3]] == [0] * 3
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, example_directory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "example"))
    install_predictor_double(monkeypatch)


def list_example_commands():
    return [shlex.split(line) for line in re.findall(r"^\$ codebrim (.*)$", MANUAL, re.MULTILINE)]


def get_defects(**options):
    return {item.defect.number: item for item in api.write_condition_report(SURVEY, **options).assessment.defects}


def get_scales():
    return [(row["scale_source"], float(row["mm_per_pixel"] or 0)) for row in read_csv_rows(SURVEY, "photos.csv")]


def test_manual_example_matches_its_hand_calculation(run_cli):
    assert [run_cli(*words)[0] for words in list_example_commands()[3:]] == [0] * 4
    headings, *rows = openpyxl.load_workbook("report.xlsx")["Elements"].values
    expected_rows = re.findall(r"^\| (Deck|Girder|Column) \| (\S+) \| (.*) \|$", MANUAL, re.MULTILINE)
    for row, (name, unit, quantities) in zip(rows, expected_rows, strict=True):
        assert (row[headings.index("Element")], row[headings.index("Unit")]) == (name, unit)
        actual = [value or 0 for value in row[headings.index("Total") :][:6]]
        assert actual == pytest.approx([float(value) for value in quantities.split(" | ")], rel=0.03)
        assert sum(actual[1:]) == pytest.approx(actual[0])
    defects = get_defects()
    assert {number: item.state for number, item in defects.items()} == {1: 3, 2: 2, 3: 2, 4: 3, 6: 4}
    assert defects[1].defect.size.length == pytest.approx(1400, rel=0.01)
    assert defects[1].defect.size.median_width == pytest.approx(2, rel=0.1)
    assert defects[1].defect.note == "merged with no. 5"
    assert Path("report.pdf").read_bytes().startswith(b"%PDF")


def test_sizes_follow_a_new_scale_and_an_edited_box_without_the_originals():
    shutil.rmtree("photos")
    api.set_scale(SURVEY, "deck", api.ScaleOptions(mm_per_pixel=0.5), author="Ben")
    crack, spall = read_csv_rows(SURVEY)[:2]
    assert [float(crack[name]) for name in ("length_mm", "median_width_mm")] == pytest.approx([450, 1], rel=0.05)
    assert (float(spall["area_mm2"]), spall["measured_from"]) == (pytest.approx(2000, rel=0.01), "mask")
    review = json.loads((SURVEY / "review.json").read_text())
    assert [entry["author"] for entry in review["scales"].values()] == ["Ben", "Ben", "A. Costa"]
    image = json.loads((SURVEY / "detect.json").read_text())["photos"][0]
    decision = {"image": image["name"], "digest": image["digest"], "status": "accepted", "time": 1}
    review["decisions"][image["findings"][0]["key"]] = decision | {"xyxy": [500, 380, 900, 420], "labels": ["Crack"]}
    survey = api.review(SURVEY, write_text(Path("saved.json"), json.dumps(review))).survey
    assert survey.findings[0].length_mm == pytest.approx(200, abs=1)


def test_repeated_detect_keeps_a_scale_and_another_value_replaces_it():
    api.detect("starter", "photos", SURVEY, mm_per_pixel=2)
    assert get_scales() == [("mm_per_pixel", 2)] * 3
    api.set_scale(SURVEY, "deck/1.jpg", api.ScaleOptions(points=[0, 0, 0, 100], length_mm=50))
    api.set_scale(SURVEY, "girder", clear=True)
    api.detect("starter", "photos", SURVEY, mm_per_pixel=2, marker_mm=75)
    assert get_scales()[::2] == [("two_points", 0.5), ("", 0)]


def test_laser_distance_is_read_by_detect():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: 50}
    xmp = b'<rdf:Description drone-dji:LRFTargetDistance="3.0"/>'
    Image.new("RGB", (72, 48), (160,) * 3).save("laser.jpg", exif=exif, xmp=xmp)
    api.detect(None, "laser.jpg", SURVEY)
    assert get_scales()[-1] == ("laser", pytest.approx(30))


def test_geotiff_scale_is_read_by_detect():
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[33550], tags[34735] = (0.002, 0.002, 0.0), (1, 1, 0, 1, 3076, 0, 1, 9001)
    Image.new("RGB", (64, 64), (160,) * 3).save("ortho.tif", tiffinfo=tags)
    api.detect("starter", "ortho.tif", SURVEY)
    assert get_scales()[-1] == ("geotiff", 2)


@pytest.mark.parametrize(("heading", "cell"), [("Length (ft)", "2.5"), ("length_in", "30"), ("length_mm", "2' 6in")])
def test_scale_table_in_us_units(heading, cell):
    table = f"image,in per pixel,x1,y1,x2,y2,{heading}\ndeck/1.jpg,0.05\ndeck/2.jpg,,0,0,762,0,{cell}\n"
    api.set_scale(SURVEY, table=write_text(Path("scales.csv"), table))
    assert get_scales()[:2] == [("mm_per_pixel", 1.27), ("two_points", 1)]


def test_scale_flags_in_us_units(run_cli, run_failing_command):
    assert run_cli("scale", SURVEY, "deck/1.jpg", "--points", "0", "0", "762", "0", "--length-mm", "2ft6in")[0] == 0
    assert get_scales()[0] == ("two_points", 1)
    assert "such as 6in" in run_failing_command("scale", SURVEY, "--distance-m", "3yd")
    table = write_text(Path("scales.csv"), "image,distance_m,distance_ft\ndeck,3,10\n")
    assert "row 2: distance_ft repeats" in run_failing_command("scale", SURVEY, "--table", table)


def test_scale_table_applies_whole_or_not_at_all(run_failing_command):
    table = "Image;mm per pixel;x1;y1;x2;y2;Length (mm)\ndeck/2.jpg;;0;0;400;0;100\ndeck;0,5\n"
    initial_scales = get_scales()
    error = run_failing_command("scale", SURVEY, "--table", write_text(Path("bad.csv"), table + "girder;-1\n"))
    assert "bad.csv, row 4" in error and "impossible" in error
    api.merge_findings(SURVEY, [2, 3])  # rewrites photos.csv
    assert get_scales() == initial_scales
    api.set_scale(SURVEY, table=write_text(Path("scales.csv"), table))
    assert get_scales()[:2] == [("mm_per_pixel", 0.5), ("two_points", 0.25)]


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("scale findings", "not one source of scale"),
        ("scale findings --points 0 0 50 0 --length-mm 9", "one image, not to 3"),
        ("scale findings deck/1.jpg --points 0 0 5000 0 --length-mm 9", "outside its 1200x900"),
        ("scale findings deck --distance-m 2", "deck/1.jpg: no focal length"),
        ("assess findings 1 99", "no finding 99"),
        ("assess findings 1 --element Pier", "use one of 12 Deck"),
        ("assess findings 1 --quantity nan", "impossible"),
        ("merge findings 1", "two different"),
        ("split findings 2", "not merged"),
        ("report findings --xlsx findings/survey.sqlite", "ends in .xlsx"),
        ("report findings --firm Other --logo elements.csv", "elements.csv: the logo"),
        ("report findings --firm 橋 --pdf a.pdf", "--font"),
        ("report findings --previous findings", "the survey itself"),
        ("marker elements.csv", "ends in .pdf"),
    ],
)
def test_invalid_input_changes_nothing(run_failing_command, command_line, expected):
    assert expected in run_failing_command(*command_line.split())
    report = api.write_condition_report(SURVEY)
    assert report.firm == "Costa Engineering" and not any(item.defect.is_reviewed for item in report.assessment.defects)


def test_split_overrides_a_proposal_and_a_merge_overrides_the_split():
    assert get_defects()[1].defect.note == "merged with no. 5 (proposed, not confirmed)"
    api.split_findings(SURVEY, [5])
    assert [get_defects()[number].defect.size.length for number in (1, 5)] == pytest.approx([900, 1100], rel=0.01)
    api.merge_findings(SURVEY, [5, 1])
    assert [row["defect"] for row in read_csv_rows(SURVEY)] == list("123416")
    api.assess_findings(SURVEY, [1], reject=True)
    assert list(get_defects()) == [2, 3, 4, 5, 6]


def test_inspector_values_apply_to_the_merged_defect_and_keep_their_unit():
    api.assess_findings(SURVEY, [5], state=2, quantity=3.048, element="Girder")
    elements = write_text(Path("us.csv"), Path("elements.csv").read_text().replace("12,m\n", "40,ft\n"))
    crack = get_defects(elements=elements)[1]
    assert (crack.element.name, crack.state, crack.quantity) == ("Girder", 2, pytest.approx(10))
    api.assess_findings(SURVEY, [1], state="auto", quantity="auto", element="auto")
    assert (get_defects()[1].element.name, get_defects()[1].state) == ("Deck", 3)


def test_decisions_return_after_the_database_is_rebuilt():
    api.split_findings(SURVEY, [5])
    expected = json.loads((SURVEY / "review.json").read_text())
    (SURVEY / "survey.sqlite").unlink()
    api.detect("starter", "photos", SURVEY)
    assert json.loads((SURVEY / "review.json").read_text()) == expected
    assert get_defects()[5].quantity == pytest.approx(1.1 * 0.3048, rel=0.01)


def test_settings_outlive_their_files_and_an_edited_report_is_kept():
    api.write_condition_report(SURVEY, logo=write_image(Path("logo.png")), units="us", xlsx="a.xlsx")
    Path("logo.png").unlink()
    write_text(Path("a.pdf"), "signed")
    assert api.write_condition_report(SURVEY, pdf="a.pdf", xlsx="a.xlsx").units == "us"
    assert b"/Height 50" in Path("a.pdf").read_bytes()
    assert [(path.name, path.read_text()) for path in (SURVEY / "backup").iterdir()] == [("a.1.pdf", "signed")]


def test_comparison_names_the_changed_defects():
    deck = render_deck()
    deck[399:401, 40:300] //= 8
    deck[150:152, 500:900] //= 8
    deck[80:160, 100:200] = 180
    write_image(Path("later/deck/1.jpg"), pixels=deck[20:, 20:1220], subsampling=0)
    api.detect("starter", "later", "second", marker_mm=150)
    comparison = api.write_condition_report("second", previous=SURVEY, pdf="changes.pdf").comparison
    statuses = {change.previous.number: change.status for change in comparison.changes}
    expected = {None: "new", 1: "grown", 2: "not found again", 3: "unchanged", 4: "unchanged", 6: "not photographed"}
    assert (comparison.previous_name, statuses) == ("2027-01-04", expected)


def test_survey_without_a_model_counts_only_reviewed_images(run_cli):
    status, stdout, _ = run_cli("detect", "none", "photos", "--out", "manual", "--mm-per-pixel", 1)
    assert (status, stdout.splitlines()[0]) == (0, "Added 3 images, without a model.")
    record = json.loads(Path("manual/detect.json").read_text())
    image = record["photos"][0]
    decision = {"image": image["name"], "digest": image["digest"], "status": "accepted", "time": 1}
    decision |= {"xyxy": [100, 650, 500, 850], "labels": ["Spallation"]}
    review = {"format": 1, "survey": record["id"], "decisions": {"drawn": decision}}
    api.review("manual", write_text(Path("saved.json"), json.dumps(review)))
    report = api.write_condition_report("manual", elements="elements.csv")
    deck, girder, _ = report.assessment.elements
    assert deck.quantities == pytest.approx((19.92, 0, 0.08, 0)) and girder.undetermined_quantity == 12
    assert report.assessment.defects[0].defect.size.is_from_box
    assert "girder/1.jpg" in dict(report.not_inspected)
