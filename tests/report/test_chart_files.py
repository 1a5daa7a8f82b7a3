"""Charts and predictions as files."""

import json
from pathlib import Path

import pytest
from builders import read_csv_rows
from lxml import etree
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pypdf import PdfReader

from codebrim_tools import api
from codebrim_tools.report.figures import Chart, Series, write_charts


def test_chart_files_hold_the_runs_data(release_files, run_cli):
    assert run_cli("eval", "dataset", "--model", "run", "--no-verify", "--charts", "charts")[0] == 0
    stems = ("loss", "checkpoints", "precision-recall", "f1")
    assert {path.name for path in Path("charts").iterdir()} == {
        f"{s}.{x}" for s in stems for x in ("svg", "pdf", "csv")
    }
    rows = [row for row in read_csv_rows(Path("charts"), "checkpoints.csv") if row["series"] == "mAP"]
    expected = [100 * scored["map"] for scored in json.loads(Path("run/run.json").read_text())["history"]]
    assert [float(row["AP@0.5 on val (%)"]) for row in rows] == expected


def test_series_names_stay_text(tmp_path):
    names = ["=1+1", "_$a$ <b>"]
    write_charts([Chart("a", "x", "y", [Series(name, [0, 1], [float("nan"), 2], {}) for name in names])], tmp_path)
    assert [list(row.values()) for row in read_csv_rows(tmp_path, "a.csv")[:2]] == [
        ["'=1+1", "0", ""],
        ["'=1+1", "1", "2.0"],
    ]
    assert set(names) <= set(etree.parse(tmp_path / "a.svg").getroot().itertext())
    assert names[1] in PdfReader(tmp_path / "a.pdf").pages[0].extract_text()


@pytest.mark.parametrize("is_coco", [False, True])
def test_predictions_score_the_same_in_pycocotools(release_files, is_coco):
    data, ground_truth_path = "dataset", "p.ground_truth.json"
    if is_coco:  # the predictions then use the ids of the data's own file
        api.convert("dataset", data := "coco", to="coco")
        ground_truth_path = "coco/annotations/instances_test.json"
    result = api.evaluate(data, model="run", verify=False, protocol="coco", split="test")
    api.write_report(result, predictions="p.json")

    ground_truth = COCO(ground_truth_path)
    oracle = COCOeval(ground_truth, ground_truth.loadRes("p.json"), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert 0 < result.map == pytest.approx(oracle.stats[0], abs=1e-6)
    assert api.evaluate(data, detections="p.json", protocol="coco").map == pytest.approx(result.map, abs=1e-6)
