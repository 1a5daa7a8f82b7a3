"""YOLO text detections with the score second, keypoints or polygons."""

import numpy as np
import pytest
from label_cases import NAMES_TEXT, YOLO_A, YOLO_B, write_files

from codebrim_tools import api
from codebrim_tools.system.errors import CodebrimError

DATA = {"obj.names": NAMES_TEXT, "a.jpg": None, "b.jpg": None, "a.txt": f"0 {YOLO_A}", "b.txt": f"1 {YOLO_B}"}


def evaluate_rows(tmp_path, first, second):
    detections = write_files(tmp_path / "detections", {"a.txt": first, "b.txt": second})
    return api.evaluate(write_files(tmp_path / "data", DATA), detections=detections, split="all")


def format_pose_rows(count, visibility, scores=(0.8, 0.6)):
    rng = np.random.default_rng(0)
    for label, (box, score) in enumerate(zip((YOLO_A, YOLO_B), scores, strict=True)):
        points = np.array(box.split()[:2], float) + rng.uniform(-0.14, 0.14, (count, 2))
        yield f"{label} {box} {' '.join(f'{x:.4f} {y:.4f} {visibility}' for x, y in points)} {score}"


@pytest.mark.parametrize(
    "rows",
    [
        (f"0 {YOLO_A} 0.8", f"1 {YOLO_B} 0.6"),
        (f"0 0.8 {YOLO_A}", f"1 0.6 {YOLO_B}"),
        ("0 .1 .1 .4 .1 .4 .4 .1 .4 0.8", "1 .6 .5 .9 .5 .9 .9 .6 .9 0.6"),
        ("0 .1 .1 .4 .2 .25 .4 0.8", "1 .6 .5 .9 .5 .9 .9 .6 .9 0.6"),
        *[tuple(format_pose_rows(*shape)) for shape in ((2, ""), (17, ""), (1, 0.97), (2, 0.97), (17, 0.97), (4, 2))],
    ],
)
def test_every_layout_gives_the_same_detections(tmp_path, rows):
    result = evaluate_rows(tmp_path, *rows)
    detections = result.scores.match_result.detections
    assert detections.xyxy.ravel() == pytest.approx([20, 10, 80, 40, 120, 50, 180, 90])
    assert (result.map, detections.score.tolist()) == (1, pytest.approx([0.8, 0.6]))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ((f"0 {YOLO_A} 0.8", f"1 0.6 {YOLO_B}"), "could be `class x y w h score` or `class score x y w h`"),
        (("0 0.8 20 10 80 40", "1 0.6 120 50 180 90"), "the score is second, and the box is in pixels"),
        (("0 .1 .1 .4 .1 .4 .4 .1 .4", "1 .6 .5 .9 .5 .9 .9 .6 .9"), "no score"),
        *[(tuple(format_pose_rows(*shape, ("", ""))), "no score") for shape in ((2, ""), (1, 0.9), (17, 0.9))],
    ],
)
def test_ambiguous_rows_are_rejected(tmp_path, rows, expected):
    with pytest.raises(CodebrimError, match=expected):
        evaluate_rows(tmp_path, *rows)


def test_the_score_is_last_if_no_layout_matches_a_label(tmp_path):
    result = evaluate_rows(tmp_path, "0 .8 .8 .1 .1 .3", "")
    assert result.map == 0
    assert result.scores.match_result.detections.xyxy.ravel() == pytest.approx([150, 75, 170, 85])
