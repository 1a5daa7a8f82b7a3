"""Masks in a survey, and the figures on its report's cover."""

import json
from pathlib import Path

import numpy as np
import pytest
from builders import read_csv_rows, read_directory_contents, write_image, write_text
from PIL import Image
from predictor_double import SPALL_COLOR, install_predictor_double

from codebrim_tools import api

OUTPUT = Path("output")
CRACK, SPALL = np.s_[100:102, 200:2200], np.s_[300:400, 500:700]
SHAPE = (500, 3072)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """in/deck/a.png has a crack two pixels wide, and a spall with a notch."""
    monkeypatch.chdir(tmp_path)
    install_predictor_double(monkeypatch)
    pixels = np.full((*SHAPE, 3), 160, np.uint8)
    pixels[CRACK], pixels[SPALL], pixels[300:350, 500:550] = 30, SPALL_COLOR, 160
    write_image(Path("in/deck/a.png"), pixels=pixels)


def run_detect(**options):
    return api.detect("starter", "in", OUTPUT, **options)


def decide(survey, number, **changes):
    ((image, item),) = [
        (i, item) for i in survey.record.photos for item in survey.items[i.name] if item.number == number
    ]
    decision = {"image": image.name, "digest": image.digest, "status": "accepted", "time": 1}
    decision |= {"xyxy": item.xyxy, "labels": item.labels, "proposed": [item.xyxy, item.labels]} | changes
    review = {"format": 1, "survey": survey.record.id, "decisions": {item.id: decision}}
    return api.review(OUTPUT, write_text(Path("saved.json"), json.dumps(review))).survey


def read_mask_file(label):
    return np.asarray(Image.open(OUTPUT / f"masks/{label}/deck/a.png.png"))


def build_expected_mask(region, shape=SHAPE):
    expected = np.zeros(shape, np.uint8)
    expected[region] = 255
    return expected


def test_saved_masks_equal_the_defects_and_need_no_second_inference(monkeypatch):
    run_detect()
    assert not (OUTPUT / "masks").exists() and (OUTPUT / "detect.json").stat().st_size < 4000
    monkeypatch.delattr("predictor_double.PredictorDouble.predict_findings")
    run_detect(save_masks=True)
    assert sorted(read_directory_contents(OUTPUT / "masks")) == ["Crack/deck/a.png.png", "Spallation/deck/a.png.png"]
    assert np.array_equal(read_mask_file("Crack"), build_expected_mask(CRACK))
    assert np.count_nonzero(read_mask_file("Spallation")) == 100 * 200 - 50 * 50
    annotations = json.loads((OUTPUT / "prelabels/coco.json").read_text())["annotations"]
    assert [annotation["area"] for annotation in annotations] == [2 * 2000, 100 * 200 - 50 * 50]


def test_saved_mask_is_upright():
    pixels = np.full((40, 60, 3), 160, np.uint8)
    pixels[5:7, 10:30] = 30
    write_image(Path("rotated/a.png"), pixels=np.rot90(pixels), orientation=6)
    api.detect("starter", "rotated", OUTPUT, save_masks=True, csv_only=True)
    assert np.array_equal(
        Image.open(OUTPUT / "masks/Crack/a.png.png"), build_expected_mask(np.s_[5:7, 10:30], (40, 60))
    )


def test_rejected_finding_leaves_the_masks():
    decide(run_detect(save_masks=True), 1, status="rejected")
    assert list(read_directory_contents(OUTPUT / "masks")) == ["Spallation/deck/a.png.png"]


@pytest.mark.parametrize(
    ("number", "changes", "label", "region"),
    [
        (1, {"xyxy": [100, 50, 1000, 150]}, "Crack", np.s_[100:102, 200:1000]),  # clipped
        (2, {"xyxy": [400, 200, 900, 500]}, "Spallation", np.s_[200:500, 400:900]),  # far larger than its mask
        (2, {"xyxy": [0, 0, 50, 50]}, "Spallation", np.s_[:50, :50]),  # moved off its mask
        (2, {"labels": ["Map crack"]}, "Map crack", SPALL),  # an area's mask is no crack
        (1, {"labels": ["../crack"]}, "..%2Fcrack", CRACK),
    ],
)
def test_mask_follows_an_edit(number, changes, label, region):
    decide(run_detect(save_masks=True), number, **changes)
    assert np.array_equal(read_mask_file(label), build_expected_mask(region))


def test_masks_return_after_the_database_is_rebuilt():
    run_detect()
    (OUTPUT / "survey.sqlite").unlink()
    run_detect(save_masks=True)
    assert np.count_nonzero(read_mask_file("Spallation")) == 100 * 200 - 50 * 50


def test_thin_crack_is_visible_in_the_overlay_and_uncovered_in_its_crop():
    crack = run_detect().record.photos[0].boxes[0]
    red, _, blue = np.asarray(Image.open(OUTPUT / "annotated/deck/a.png.boxes.jpg"), int)[33, 100:700].T
    assert (red - blue).min() > 100
    column = np.asarray(Image.open(OUTPUT / "pictures" / crack.crop), int)[:, 240]
    assert column[20].max() < 145 and np.ptp(column[8:33], axis=1).max() < 20  # dark, and gray around it
    assert np.ptp(column[38:44], axis=1).max() > 50


def test_cover_names_the_data_of_each_figure_and_measures_this_survey():
    survey = run_detect()
    page = (OUTPUT / "report.html").read_text()
    assert survey.record.model.name == "starter"
    for text in ("from the dataset Tunnels", "Decks</th><td>val</td><td>75", "do not describe this survey"):
        assert text in page
    assert "Precision on this survey" not in page
    decide(decide(survey, 1), 2, labels=["Crack"])
    page = (OUTPUT / "report.html").read_text()
    assert "Crack</th><td>1 of 1</td><td>100% (1 of 1; 21% to 100%)" in page
    assert "Spallation</th><td>1 of 1</td><td>0% (0 of 1; 0% to 79%)" in page


def test_unfamiliar_image_is_flagged(run_cli):
    write_image(Path("in/sky.png"), pixels=np.full((40, 60, 3), (120, 180, 250), np.uint8))
    assert "check them by eye: sky.png\n" in run_cli("detect", "starter", "in", "--out", OUTPUT)[1]
    assert [row["unfamiliar"] for row in read_csv_rows(OUTPUT, "photos.csv")] == ["no", "yes"]
    assert "1 of 2 images. Check them by eye" in (OUTPUT / "report.html").read_text()
