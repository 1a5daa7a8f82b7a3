"""Sizes of merged, cut and drawn findings, against rendered defects of known size."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import read_csv_rows, write_image, write_text
from predictor_double import SPALL_COLOR, install_predictor_double

from codebrim_tools import api

SURVEY = Path("findings")
NAMES = ("1.png", "2.png", "3.png")


def render_girder():
    """1 mm per pixel: a crack of 800 x 2 mm, and a spall of 700 x 40 mm. Each runs through all three photos."""
    noise = np.random.default_rng(0).normal(size=(300, 1000)).astype(np.float32)
    girder = np.dstack([np.clip(180 + 60 * cv2.GaussianBlur(noise, (0, 0), 3), 150, 210)] * 3).astype(np.uint8)
    girder[99:101, 100:900] //= 8
    girder[200:240, 150:850] = SPALL_COLOR
    return girder


@pytest.fixture(scope="module")
def girder_directory(tmp_path_factory):
    """Findings 1, 3 and 5 are the crack, and 2, 4 and 6 the spall. The last photo is upside down."""
    directory, girder = tmp_path_factory.mktemp("girder"), render_girder()
    for name, pixels in zip(NAMES, (girder[:, :500], girder[:, 250:750], girder[::-1, :499:-1]), strict=True):
        write_image(directory / "photos/girder" / name, pixels=np.ascontiguousarray(pixels))
    write_text(directory / "elements.csv", "number,name,material,quantity,unit\n110,Girder,reinforced concrete,12,m\n")
    with pytest.MonkeyPatch.context() as patch:
        install_predictor_double(patch)
        patch.chdir(directory)
        api.detect("starter", "photos", SURVEY, mm_per_pixel=1)
        api.write_condition_report(SURVEY, elements="elements.csv")
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, girder_directory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(girder_directory, tmp_path / "girder"))
    install_predictor_double(monkeypatch)


def get_defects():
    return {item.defect.number: item for item in api.write_condition_report(SURVEY).assessment.defects}


def get_sizes(column):
    return {int(row["finding"]): float(row[column]) for row in read_csv_rows(SURVEY) if row[column]}


def apply_decision(key, xyxy, label="Crack", **fields):
    """On the first image. `key` is that of a stored finding, or a new one to draw a finding."""
    record = json.loads((SURVEY / "detect.json").read_text())
    image = record["photos"][0]
    decision = {"image": image["name"], "digest": image["digest"], "status": "accepted", "time": 1} | fields
    review = {"format": 1, "survey": record["id"], "decisions": {key: decision | {"xyxy": xyxy, "labels": [label]}}}
    return api.review(SURVEY, write_text(Path("saved.json"), json.dumps(review))).survey


@pytest.mark.parametrize("unscaled_names", [(), NAMES[1:], NAMES])
def test_merged_defect_has_the_size_of_the_union_of_its_views(unscaled_names):
    for name in unscaled_names:
        api.set_scale(SURVEY, f"girder/{name}", clear=True)
    crack, spall = get_defects().values()
    assert crack.defect.size.length == pytest.approx(800, rel=0.01)
    assert (spall.defect.size.area, spall.defect.size.extent) == pytest.approx((28000, 701), rel=0.02)
    expected = [None] * 2 if unscaled_names == NAMES else pytest.approx([0.8, 0.7], rel=0.01)
    assert [crack.quantity, spall.quantity] == expected


def test_overlap_with_a_merged_defect_is_deducted_once():
    api.assess_findings(SURVEY, [2], state=4)
    assert [item.counted_quantity for item in get_defects().values()] == pytest.approx([0.1, 0.7], abs=0.01)
    api.assess_findings(SURVEY, [4, 6], reject=True)
    assert [item.counted_quantity for item in get_defects().values()] == pytest.approx([0.45, 0.35], abs=0.01)


def test_merge_of_unregistered_photos_is_marked_as_a_lower_bound():
    api.assess_findings(SURVEY, [3], reject=True)
    api.merge_findings(SURVEY, [1, 5])
    crack = get_defects()[1].defect
    assert crack.size.length == pytest.approx(400, rel=0.01) and "lower bound" in crack.note


def test_cut_gives_each_part_a_new_number_and_its_own_size(run_cli, run_failing_command):
    assert run_cli("split", SURVEY, 1, "--x", 200)[1].startswith("Finding 1 is now findings 7 and 8.")
    api.split_findings(SURVEY, [8], x=420)
    api.split_findings(SURVEY, [2], points=[200, 200, 240, 240])
    for _ in range(2):
        lengths, areas = get_sizes("length_mm"), get_sizes("area_mm2")
        assert lengths == pytest.approx({3: 500, 5: 400, 7: 100, 9: 220, 10: 80}, abs=3)
        assert (areas[11], areas[11] + areas[12]) == (pytest.approx(2800, abs=20), 14000)
        api.detect("starter", "photos", SURVEY)
    rejected = [(row["finding"], row["status"]) for row in read_csv_rows(SURVEY, "rejected.csv")]
    assert rejected == [("1", "split"), ("2", "split"), ("8", "split")]
    assert "was cut into 7, 9, 10" in run_failing_command("assess", SURVEY, 1)
    (SURVEY / "survey.sqlite").unlink()
    api.detect("starter", "photos", SURVEY)
    assert get_sizes("length_mm") == lengths


def test_parts_of_a_cut_are_not_merged_again():
    api.split_findings(SURVEY, [3], x=300)
    lengths = {number: item.defect.size.length for number, item in get_defects().items() if number != 2}
    assert len(lengths) == 2 and not {7, 8} <= api.merge_findings(SURVEY).groups[7]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("1 --x 50", "misses finding 1"),
        ("1 2 --x 200", "one finding"),
        ("1 --x 1 --y 1", "only one"),
        ("1 --y nan", "not a line"),
    ],
)
def test_invalid_cut_changes_nothing(run_failing_command, flags, expected):
    assert expected in run_failing_command("split", SURVEY, *flags.split())
    assert sorted(api.merge_findings(SURVEY).items_by_number) == [1, 2, 3, 4, 5, 6]


def test_drawn_crack_is_traced_or_marked_as_not_measured():
    api.detect("none", "photos/girder/1.png", "manual", mm_per_pixel=1)
    shutil.rmtree(SURVEY)
    Path("manual").rename(SURVEY)
    apply_decision("crack", [70, 60, 500, 130])
    apply_decision("no crack", [70, 10, 400, 60])
    assert [api.split_findings(SURVEY, [2], x=170).findings[-1].extent_mm] == [230]
    shutil.rmtree("photos")
    api.set_scale(SURVEY, options=api.ScaleOptions(mm_per_pixel=0.5))
    assert get_sizes("length_mm") == pytest.approx({1: 200}, rel=0.02)
    assert get_sizes("median_width_mm") == pytest.approx({1: 1}, rel=0.1)
    assert [row["measured_from"] for row in read_csv_rows(SURVEY)] == ["traced", "box", "box"]


def test_drawn_shapes_are_measured_and_keep_their_sizes_when_cut():
    api.detect("none", "photos/girder/1.png", "manual", mm_per_pixel=1)
    shutil.rmtree(SURVEY)
    Path("manual").rename(SURVEY)
    for key, kind, label, points in [
        ("crack", "line", "Crack", [(100, 104), (250, 93), (400, 103)]),
        ("no dark line", "line", "Crack", [(100, 20), (400, 20), (400, 60)]),
        ("spall", "polygon", "Spallation", [(150, 200), (450, 200), (450, 240)]),
    ]:
        xyxy = [*np.min(points, 0).tolist(), *np.max(points, 0).tolist()]
        apply_decision(key, xyxy, label, shape={"kind": kind, "points": points})
    assert [row["measured_from"] for row in read_csv_rows(SURVEY)] == ["traced", "line", "mask"]
    assert get_sizes("length_mm") == pytest.approx({1: 300, 2: 340}, rel=0.02)
    assert get_sizes("max_width_mm") == pytest.approx({1: 2}, rel=0.1)
    assert get_sizes("area_mm2") == pytest.approx({3: 6000}, rel=0.02)
    api.split_findings(SURVEY, [1], x=200)
    api.split_findings(SURVEY, [3], x=300)
    assert get_sizes("length_mm") == pytest.approx({2: 340, 4: 100, 5: 200}, abs=4)
    assert get_sizes("area_mm2") == pytest.approx({6: 1500, 7: 4500}, rel=0.03)


def test_merged_photos_with_different_scales_are_marked():
    assert "disagree" not in get_defects()[1].defect.note
    api.set_scale(SURVEY, "girder/2.png", api.ScaleOptions(mm_per_pixel=2))
    assert "disagree by a factor of 2" in get_defects()[1].defect.note
