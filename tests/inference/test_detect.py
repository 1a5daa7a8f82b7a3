import shutil

import numpy as np
import pytest
from builders import read_csv_rows, read_directory_contents, write_image, write_text
from PIL import Image

from codebrim_tools import api
from codebrim_tools.inference.nms import apply_nms, join_labels
from codebrim_tools.structures.boxes import compute_iou
from codebrim_tools.structures.detections import Detections


@pytest.fixture
def release_run(release_files, tmp_path):
    """The stored run without its verifier."""
    (tmp_path / "run/verifier.safetensors").unlink()
    return tmp_path / "run"


@pytest.mark.parametrize("seed", range(5))
def test_nms_matches_the_reference_loop(seed):
    rng = np.random.default_rng(seed)
    corners = rng.random((60, 2))
    detections = Detections(np.hstack([corners, corners + rng.uniform(0.2, 0.6, (60, 2))]), rng.random((60, 2)))
    result = apply_nms(detections, 0.45)
    for label in range(2):
        expected = []
        for row in np.argsort(-detections.scores[:, label]):
            if all(compute_iou(detections.xyxy[row], detections.xyxy[other]) <= 0.45 for other in expected):
                expected.append(row)
        assert (result.xyxy[result.scores[:, label] > 0] == detections.xyxy[expected]).all()


def test_both_labels_of_a_box_survive_as_one_finding():
    detections = Detections(np.array([[0, 0, 10, 10], [0, 0, 10, 10.5]]), np.array([[0.9, 0.5], [0.4, 0.75]]))
    result = join_labels(apply_nms(detections, 0.45))
    assert (result.xyxy.tolist(), result.scores.tolist()) == ([[0, 0, 10, 10]], [pytest.approx([0.9, 0.75])])


def test_detect_writes_findings_annotated_images_and_report(tmp_path, survey, release_run, run_cli):
    write_image(survey / "clean.png", pixels=np.full((96, 128, 3), 120, np.uint8))
    write_text(survey / "broken.jpg", "no image")
    status, stdout, stderr = run_cli("detect", release_run, survey, "--out", tmp_path / "out")
    findings, page = read_csv_rows(tmp_path / "out"), (tmp_path / "out/report.html").read_text()
    assert (status, "broken.jpg" in stderr, "not inspected" in stdout) == (1, True, True)
    assert list(findings[0])[:8] == ["image", "finding", "label", "score", "x1", "y1", "x2", "y2"]
    assert {row["image"] for row in findings} == {"a.jpg", "deck/a.jpg", "'=1+1.jpg", "<script>é.jpg"}
    finding_ids = {row["finding"] for row in findings if row["label"] == "ExposedBars"}
    assert finding_ids and finding_ids == {row["finding"] for row in findings if row["label"] == "CorrosionStain"}
    assert (tmp_path / "out/annotated/deck/a.jpg").exists()
    assert "<script>é" not in page and "broken.jpg" in page
    image_rows = {row["image"]: row for row in read_csv_rows(tmp_path / "out", "photos.csv")}
    assert [(image_rows[name]["inspected"], image_rows[name]["findings"]) for name in ("clean.png", "broken.jpg")] == [
        ("yes", "0"),
        ("no", ""),
    ]
    assert {row["aashto_code"] for row in findings if row["label"] == "ExposedBars"} == {"1090"}


def test_eval_reports_the_map_that_detect_gives(tmp_path, synthetic_dataset, release_run):
    api.detect(release_run, synthetic_dataset / "images", tmp_path / "out", threshold=0, csv_only=True)
    names = {path.name for path in (tmp_path / "out").glob("[!.]*")}
    assert names == {"detect.json", "findings.csv", "photos.csv", "survey.sqlite"}
    from_file = api.evaluate(synthetic_dataset, detections=tmp_path / "out/findings.csv")
    assert from_file.map == pytest.approx(api.evaluate(synthetic_dataset, model=release_run).map, abs=1e-6)


def test_boxes_are_in_pixels_of_the_upright_original(tmp_path, synthetic_dataset, release_run):
    small = Image.open(synthetic_dataset / "images/p001.jpg")
    stored = small.resize((2560, 1920)).transpose(Image.Transpose.ROTATE_90)
    write_image(tmp_path / "large.jpg", pixels=np.asarray(stored), orientation=6)
    table = api.detect(
        release_run, [synthetic_dataset / "images/p001.jpg", tmp_path / "large.jpg"], tmp_path / "out", tile=0
    ).table()
    a, b = (table[table.image == name].sort_values(["x1", "label"]) for name in ("p001.jpg", "large.jpg"))
    assert list(a.label) == list(b.label) != []
    assert b[["x1", "y1", "x2", "y2"]].to_numpy() / 20 == pytest.approx(a[["x1", "y1", "x2", "y2"]].to_numpy(), abs=2)


def test_repeated_detect_keeps_previous_results_and_user_files(survey, release_run):
    output_directory = survey / "results"
    api.detect(release_run, survey, output_directory)
    previous_rows = read_csv_rows(output_directory)
    write_text(output_directory / "notes.txt", "mine")
    (survey / "deck/a.jpg").unlink()
    assert len(api.detect(release_run, survey, output_directory).photos) == 4
    assert read_csv_rows(output_directory) == previous_rows
    assert (output_directory / "annotated/deck/a.jpg").exists()
    assert (output_directory / "notes.txt").read_text() == "mine"


def test_foreign_files_are_never_replaced(tmp_path, survey, release_run, run_failing_command):
    write_text(tmp_path / "out/report.html", "mine")
    assert "report.html" in run_failing_command("detect", release_run, survey, "--out", tmp_path / "out")
    assert read_directory_contents(tmp_path / "out") == {"report.html": b"mine"}


def test_equal_file_names_in_two_directories_stay_distinct(tmp_path, survey, release_run):
    shutil.copytree(survey / "deck", survey / "pier")
    assert list(api.detect(release_run, [survey / "deck", survey / "pier"], tmp_path / "out").photos) == [
        "deck/a.jpg",
        "pier/a.jpg",
    ]


def test_invalid_inputs_are_rejected_before_writing(tmp_path, survey, release_run, run_failing_command):
    assert "nowhere" in run_failing_command("detect", release_run, tmp_path / "nowhere", "--out", tmp_path / "out")
    assert "run.json" in run_failing_command("detect", survey, survey, "--out", tmp_path / "out")
    assert "between 0 and 1" in run_failing_command(
        "detect", release_run, survey, "--out", tmp_path / "out", "--threshold", 25
    )
    assert not (tmp_path / "out").exists()
