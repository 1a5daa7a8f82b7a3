"""`eval` and `compare` as commands: files of detections in, reports out."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from builders import write_labelled_image, write_text

from codebrim_tools import api

HEADER = "image,finding,label,score,x1,y1,x2,y2\n"
OBJECT = (
    '{{"class_id":0, "name":"Crack", "relative_coordinates":'
    '{{"center_x":{}, "center_y":0.4, "width":0.2, "height":0.4}}, "confidence":{}}}'
)
# Each holds a false positive on image 7 at 0.9, and a true positive on image 8 at 0.05.
FILES = {
    "findings": {"findings.csv": HEADER + "7.jpg,1,Crack,0.9,60,10,80,30\nsub/8.jpg,2,Crack,0.05,10,10,30,30\n"},
    "excel": {
        "d.csv": "\ufeffImage;Label;Score;X1;Y1;X2;Y2\r\n"
        "7.jpg;Crack;0,9;60;10;80;30\r\n8.jpg;Crack;0,05;10;10;30;30\r\n;;;;;;\r\n"
    },
    "darknet": {
        "r.json": '[\n{\n "frame_id":1, \n "filename":"C:\\new\\7.jpg", \n "objects": [ \n  '
        + OBJECT.format(0.7, 0.9)
        + "\n ] \n}, \n"
        '{\n "frame_id":2, \n "filename":"C:\\u "x"\\8.jpg", \n "objects": [ \n  '
        + OBJECT.format(0.2, 0.05)
        + "\n ] \n}\n]"
    },
    "comp4": {
        "comp4_det_test_Crack.txt": "7 0.9 61 11 80 30\n8 0.05 11 11 30 30\n",
        "comp4_det_test_Spallation.txt": "",
    },
    "coco": {
        "r.json": '[{"image_id":7,"category_id":0,"bbox":[60,10,20,20],"score":0.9},'
        '{"image_id":"8","category_id":0,"bbox":[10,10,20,20],"score":0.05}]'
    },
    "coco from 1": {
        "r.json": '[{"image_id":7,"category_id":1,"bbox":[60,10,20,20],"score":0.9},'
        '{"image_id":8,"category_id":1,"bbox":[10,10,20,20],"score":0.05}]'
    },
    "yolo": {"7.txt": "0 .7 .4 .2 .4 .9\r\n", "8.txt": "0 .2 .4 .2 .4 .05"},
}


@pytest.fixture
def data(tmp_path):
    write_labelled_image(tmp_path / "data", "7", [])
    return write_labelled_image(
        tmp_path / "data", "8", [((11, 11, 30, 30), ["Crack"]), ((51, 11, 70, 30), ["Crack"], 1)]
    )


@pytest.mark.parametrize("kind", FILES)
def test_every_detection_format_without_images(tmp_path, data, kind):
    shutil.rmtree(data / "images")
    for name, content in FILES[kind].items():
        write_text(tmp_path / "found" / name, content)
    result = api.evaluate(data, detections=tmp_path / "found")
    assert result.map == 0.5
    assert result.scores.match_result.detections.xyxy.ravel() == pytest.approx([60, 10, 80, 30, 10, 10, 30, 30])
    assert not result.warnings


def test_the_reports(tmp_path, data, run_cli):
    path = write_text(tmp_path / "d.csv", FILES["findings"]["findings.csv"])
    flags = [flag for kind in ("json", "html", "csv", "markdown", "latex") for flag in (f"--{kind}", tmp_path / kind)]
    status, printed, _ = run_cli("eval", data, "--detections", path, *flags)
    result = json.loads((tmp_path / "json").read_text())
    assert status == 0
    assert "voc12" in printed and "all 2 images" in printed and "1 truths marked difficult" in printed
    assert (result["protocol"], result["split"], result["map"]) == ("voc12", "all", 0.5)
    assert (result["classes"]["Crack"]["truths"], result["classes"]["Spallation"]["ap"]) == (1, None)
    assert result["map_interval"] == [0.5, 1]
    assert next(csv.DictReader((tmp_path / "csv").read_text().splitlines()))["ap"] == "0.5"
    assert "| Crack | 1 | 50.0 | 50.0 to 100.0 |" in (tmp_path / "markdown").read_text()
    assert r"Crack & 1 & 50.0 & " in (tmp_path / "latex").read_text()
    assert "split is unpublished" in (tmp_path / "html").read_text()


@pytest.mark.parametrize("protocol", ["voc12", "coco", "darknet"])
@pytest.mark.parametrize(("name", "content"), [("d.csv", HEADER), ("d.json", "[]")])
def test_no_detections_give_zero_and_a_report(tmp_path, data, name, content, protocol):
    result = api.evaluate(data, detections=write_text(tmp_path / name, content), protocol=protocol)
    api.write_report(result, html=tmp_path / "a.html", json=tmp_path / "a.json")
    assert result.map == 0
    assert "largest misses" in (tmp_path / "a.html").read_text()


def test_detections_that_were_cut_get_a_warning(tmp_path, data, run_cli):
    status, _, errors = run_cli(
        "eval", data, "--detections", write_text(tmp_path / "d.csv", HEADER + "8.jpg,1,Crack,0.26,10,10,30,30")
    )
    assert (status, "understated" in errors) == (0, True)


@pytest.mark.parametrize(
    ("name", "content", "substrings"),
    [
        ("d.csv", HEADER + "8.jpg,1,cracking,0.5,1,1,9,9", ["cracking", "only in the data: Crack"]),
        ("d.csv", HEADER + "other.jpg,1,Crack,0.5,1,1,9,9", ["other.jpg", "--split"]),
        ("d.csv", HEADER + "8.jpg,1,Crack,high,1,1,9,9", ["row 2", "high"]),
        ("d.csv", HEADER + "8.jpg,1,Crack,0.5,20,20,9,9", ["negative"]),
        ("d.csv", "a,b\n1,2", ["needs the columns"]),
        ("8.txt", "0 .5 .5 .2 .2", ["no score"]),
        ("d.json", '[{"image_id": 8, "category_id": 0, "bbox": [1, 1, 9, 9]}]', ["score"]),
        ("d.json", '[{"image_id": 8, "category_id": 3, "bbox": [1, 1, 9, 9], "score": 1}]', ["--first-id"]),
        ("d.json", "[{", ["d.json"]),
    ],
)
def test_bad_detections(tmp_path, data, run_failing_command, name, content, substrings):
    message = run_failing_command("eval", data, "--detections", write_text(tmp_path / name, content))
    assert all(substring in message for substring in substrings)


def test_names_stay_text(tmp_path):
    names = ["=1+1", "&lt;script&gt;$_|"]
    write_labelled_image(tmp_path / "data", "<script>", [((1, 1, 9, 9), names)], voc=True)
    path = write_text(tmp_path / "d.csv", HEADER + "<script>.jpg,1,'=1+1,0.5,0,0,9,9")
    result = api.evaluate(tmp_path / "data", detections=path)
    api.write_report(result, **{kind: tmp_path / kind for kind in ("html", "csv", "latex", "markdown")})
    assert result.classes["=1+1"].ap == 1
    assert "<script>" not in (tmp_path / "html").read_text()
    assert "\n'=1+1," in (tmp_path / "csv").read_text()
    assert r"\$\_" in (tmp_path / "latex").read_text()
    assert r"\<script\>\$\_\|" in (tmp_path / "markdown").read_text()


def test_a_report_never_replaces_an_input(tmp_path, data, run_failing_command):
    path = write_text(tmp_path / "d.json", "[]")
    assert "inputs" in run_failing_command("eval", data, "--detections", path, "--json", path)
    assert path.read_text() == "[]"


def test_scoring_training_images_gives_a_warning(synthetic_dataset, trained_run):
    assert not api.evaluate(synthetic_dataset, model=trained_run).warnings
    assert "trained on 52 of these 80" in api.evaluate(synthetic_dataset, model=trained_run, split="all").warnings[0]


def test_compare(release_files, run_cli):
    weights = Path("interrupted_run/model.weights")
    weights.write_bytes(weights.read_bytes()[:-1000] + bytes(1000))  # zeroes the 250 parameters of the last layer
    worse, same = api.compare(["run", "interrupted_run", "run"], verify=False)
    assert (worse.map.verdict, same.map.verdict) == ("worse", "noise")
    assert worse.map.interval[0] <= worse.map.difference <= worse.map.interval[1] < 0
    assert same.map.interval == (0, 0)
    assert worse.map.baseline == api.evaluate("dataset", model="run", verify=False).map
    flags = "--data", "dataset", "--no-verify", "--json", "a.json"
    status, printed, _ = run_cli("compare", "interrupted_run", "run", *flags)
    assert (status, "is better" in printed) == (0, True)
    assert json.loads(Path("a.json").read_text())[0]["map"]["difference"] == -worse.map.difference


@pytest.mark.parametrize("indent", [None, 2])
def test_a_large_result_file_is_read_in_chunks_by_a_subprocess(tmp_path, data, indent):
    """Its strings look like the boundary between two objects. Only a command that has not imported torch forks."""
    rows = [{"image_id": 7, "note": '}, {"image_id"', "category_id": 0, "bbox": [1, 1, 5, 5], "score": 0.9}] * 19_999
    rows.append({"image_id": 8, "category_id": 0, "bbox": [10, 10, 20, 20], "score": 0.01})
    path = write_text(tmp_path / "d.json", json.dumps(rows, indent=indent))
    command = [sys.executable, "-m", "codebrim_tools", "eval", data, "--detections", path, "--json", tmp_path / "a"]
    subprocess.run(command, check=True)
    assert json.loads((tmp_path / "a").read_text())["map"] == pytest.approx(1 / 20_000)
    write_text(path, path.read_text().replace("0.01", "null"))
    assert "$[19999].score" in subprocess.run(command, capture_output=True, text=True).stderr
