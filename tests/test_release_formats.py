"""Files that release f1eaa75 wrote must open whole. fixtures/f1eaa75/README.md describes them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from codebrim_tools import api

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "f1eaa75"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text(encoding="utf-8"))
FLOAT32_OPTIONS = {"int8": False, "device": "cpu"}  # int8 results depend on the CPU's instruction set

pytestmark = pytest.mark.usefixtures("release_files")


def assert_findings_equal(model, expected):
    for image, expected_findings in expected.items():
        findings = model(image)
        assert findings.labels == expected_findings["labels"]
        assert_allclose(findings.xyxy.ravel(), np.ravel(expected_findings["xyxy"]), atol=0.05)
        for name in ("scores", "detector_scores", "verifier_scores"):
            assert_allclose(
                getattr(findings, name).ravel(), np.array(expected_findings[name], float).ravel(), atol=1e-3
            )


def assert_rows_equal(rows, expected_rows):
    """Compare the columns of `expected_rows`, in any row order; `rows` may have further columns."""
    columns = list(expected_rows[0])
    actual = sorted([row[column] for column in columns] for row in rows)
    assert actual == sorted([row[column] for column in columns] for row in expected_rows)


def read_csv_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_survey_unchanged(survey):
    expected = EXPECTED["survey"]
    assert sorted(survey.photos) == expected["photos"]
    assert survey.retake == expected["retake"]
    for name in ("findings", "rejected"):
        rows = [{column: getattr(row, column) for column in expected[name][0]} for row in getattr(survey, name)]
        assert_rows_equal(rows, expected[name])
        assert_rows_equal(read_csv_rows(f"survey/{name}.csv"), expected[f"{name}.csv"])
    page = Path("survey/report.html").read_text(encoding="utf-8")
    assert all(value in page for value in ("Bridge 17", "2026-05-04", "A. Example"))


@pytest.mark.parametrize("case", ["verified", "detector_only", "recall"])
def test_run_gives_the_released_findings(case):
    options = {"verified": {}, "detector_only": {"verify": False}, "recall": {"recall": 0.5}}[case]
    model = api.load("run", **options, **FLOAT32_OPTIONS)
    assert list(model.classes) == EXPECTED["classes"]
    assert model.thresholds == pytest.approx(EXPECTED[case]["thresholds"])
    assert_findings_equal(model, EXPECTED[case]["findings"])


def test_run_gives_the_released_labels_with_default_settings():
    model = api.load("run")
    for image, expected in EXPECTED["verified"]["findings"].items():
        assert {label for labels in model(image).labels for label in labels} >= set(expected["labels"][0])


def test_run_gives_the_released_test_scores():
    evaluation = api.evaluate("dataset", model="run", **FLOAT32_OPTIONS)
    assert evaluation.map == pytest.approx(EXPECTED["evaluation"]["map"], abs=1e-3)
    assert evaluation.alone.map == pytest.approx(EXPECTED["evaluation"]["detector_map"], abs=1e-3)
    assert {name: score.truths for name, score in evaluation.classes.items()} == EXPECTED["evaluation"]["truths"]


@pytest.mark.parametrize("weights", ["model.weights", "last.weights"])
def test_weights_files_give_the_released_findings(weights):
    assert_findings_equal(api.load(f"run/{weights}", **FLOAT32_OPTIONS), EXPECTED[weights]["findings"])


def test_exported_onnx_pair_gives_the_released_findings():
    model = api.load("onnx/model.onnx")
    assert model.thresholds == pytest.approx(EXPECTED["onnx"]["thresholds"])
    assert_findings_equal(model, EXPECTED["onnx"]["findings"])


@pytest.mark.parametrize("run", ["run", "interrupted_run"])
def test_run_resumes_with_its_history(run):
    record = api.train("dataset", run, api.TrainOptions(device="cpu"), resume=True).record
    history = [[checkpoint.iteration, checkpoint.map] for checkpoint in record.history]
    expected = EXPECTED["histories"][run]
    assert record.state == "finished"
    assert history[: len(expected)] == expected
    assert history[-1][0] == {"run": 250, "interrupted_run": 35}[run]


@pytest.mark.parametrize("model", ["classifier", "classifier/classifier.safetensors"])
def test_classifier_gives_the_released_probabilities(model):
    predictions, expected = api.predict(model, "images", device="cpu"), EXPECTED["classifier"]
    assert list(predictions.classes) == expected["classes"]
    assert predictions.photos == expected["photos"]
    assert_allclose(predictions.probabilities, expected["probabilities"], atol=0.03)  # bfloat16 on some CPUs


def test_classifier_resumes_with_its_history():
    (record,) = api.train_classifier("dataset", "classifier", resume=True, device="cpu").records
    assert [epoch.val_loss for epoch in record.history] == EXPECTED["classifier"]["val_losses"]


@pytest.mark.parametrize("review_file", ["empty_review.json", "saved_review.json"])
def test_survey_keeps_its_findings_numbers_and_decisions(review_file):
    result = api.review("survey", review_file)
    assert_survey_unchanged(result.survey)
    for name, expected in EXPECTED["survey"]["reviewed_labels"].items():
        assert (Path(result.dataset) / "labels" / name).read_text() == expected


def test_survey_opens_without_its_model_and_images():
    for directory in ("run", "images"):
        shutil.rmtree(directory)
    assert_survey_unchanged(api.review("survey", "empty_review.json").survey)


def test_survey_keeps_its_decisions_when_detect_continues_it():
    survey = api.detect("run", "images", "survey", mm_per_pixel=0.5, **FLOAT32_OPTIONS)
    columns = ("image", "finding", "label", "x1", "y1", "x2", "y2", "status", "condition_state", "note")
    decided = ("accepted", "rejected")
    rows = [{column: getattr(row, column) for column in columns} for row in survey.findings + survey.rejected]
    expected_rows = EXPECTED["survey"]["findings"] + EXPECTED["survey"]["rejected"]
    assert_rows_equal(
        [row for row in rows if row["status"] in decided],
        [{column: row[column] for column in columns} for row in expected_rows if row["status"] in decided],
    )
