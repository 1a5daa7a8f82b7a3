"""A survey is a record: it only grows, its finding numbers are permanent, and no user edit is lost."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from builders import read_csv_rows, read_directory_contents, write_image, write_text

from codebrim_tools import api
from codebrim_tools.eval.operating import compute_wilson_interval, measure_threshold
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.structures.operating_points import OperatingPoints
from codebrim_tools.system.errors import NonFiniteOutputError

OUTPUT = Path("output")
RELEASE_SURVEY = Path("survey")  # written by f1eaa75


@pytest.fixture(scope="module")
def release_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/f1eaa75/files.tar.xz", directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, release_files, monkeypatch):
    """day1/ and day2/ hold different images under the same two names."""
    monkeypatch.chdir(tmp_path)
    for name in ("survey", "images"):
        shutil.copytree(release_files / name, name)
    Path("run").symlink_to(release_files / "run")
    for day, indices in (("day1", (1, 7)), ("day2", (13, 19))):
        Path(day).mkdir()
        for position, index in enumerate(indices, 1):
            shutil.copy(f"images/p{index:03d}.jpg", f"{day}/DJI_000{position}.JPG")


def run_detect(images, output_directory=OUTPUT, model="run", **options):
    return api.detect(model, images, output_directory, **{"verify": False, "int8": False, "device": "cpu"} | options)


def apply_review(directory=OUTPUT, **fields):
    survey_id = json.loads((directory / "detect.json").read_text())["id"]
    return api.review(
        directory, write_text(Path("saved.json"), json.dumps({"format": 1, "survey": survey_id} | fields))
    )


def make_decision(image, xyxy, labels, status="accepted", time=1):
    return {"image": image.name, "digest": image.digest, "status": status, "xyxy": xyxy, "labels": labels, "time": time}


def accept_findings(images):
    return {
        finding.key: make_decision(image, finding.box.xyxy, list(finding.box.labels))
        for image in images
        for finding in image.findings
    }


def make_checks(images, done=True, time=1):
    return {image.digest: {"done": done, "time": time} for image in images}


def review_all_images(survey):
    return apply_review(decisions=accept_findings(survey.record.photos), checked=make_checks(survey.record.photos))


def get_numbered_boxes(survey):
    return {(row.finding, row.label, row.x1, row.y1) for row in survey.findings}


def test_second_day_adds_to_every_output_although_file_names_repeat():
    first_day = run_detect("day1")
    first_rows = read_csv_rows(OUTPUT)
    shutil.rmtree("day1")
    survey = run_detect("day2")
    expected_names = ["DJI_0001.JPG", "DJI_0002.JPG", "day2/DJI_0001.JPG", "day2/DJI_0002.JPG"]
    assert survey.photos == [row["image"] for row in read_csv_rows(OUTPUT, "photos.csv")] == expected_names
    assert read_csv_rows(OUTPUT)[: len(first_rows)] == first_rows != []
    new_numbers = {row.finding for row in survey.findings if row.image.startswith("day2/")}
    assert min(new_numbers) == first_day.record.last_finding_number + 1
    coco_images = json.loads((OUTPUT / "prelabels/coco.json").read_text())["images"]
    assert [image["file_name"] for image in coco_images] == expected_names
    assert len(read_directory_contents(OUTPUT / "annotated")) == len(read_directory_contents(OUTPUT / "pictures")) == 4
    assert run_detect("day2").findings == survey.findings


def test_reused_memory_card_path_does_not_replace_previous_images():
    first_day = run_detect(shutil.copytree("day1", "card"))
    survey = run_detect(shutil.copytree("day2", "card", dirs_exist_ok=True))
    assert len(survey.photos) == 4 and set(first_day.findings) < set(survey.findings)


def test_renamed_or_copied_image_keeps_its_numbers_and_counts_once():
    expected = get_numbered_boxes(run_detect("day1"))
    assert run_detect(shutil.copytree("day1", "copy")).photos == ["DJI_0001.JPG", "DJI_0002.JPG"]
    Path("copy/DJI_0002.JPG").rename("copy/A pier.jpg")
    survey = run_detect("copy")
    assert (survey.photos, get_numbered_boxes(survey)) == (["DJI_0001.JPG", "A pier.jpg"], expected)


def test_numbers_survive_an_image_that_sorts_first_and_a_second_review():
    image = run_detect("day1").record.photos[1]
    first = apply_review(decisions={"drawn 1": make_decision(image, [0, 0, 4, 4], ["Crack"])}).survey
    shutil.copy("day2/DJI_0001.JPG", "day1/A.jpg")
    image = run_detect("day1").record.photos[0]
    second = apply_review(decisions={"drawn 2": make_decision(image, [1, 1, 5, 5], ["Crack"])}).survey
    assert set(first.findings) < set(second.findings)
    assert max(second.findings, key=lambda row: row.finding).x1 == 1


def test_another_threshold_or_model_keeps_numbers():
    expected = run_detect("day1").findings
    strict = run_detect("day1", threshold=1)
    assert not strict.findings
    assert [(row.finding, row.status) for row in strict.rejected] == [(row.finding, "superseded") for row in expected]
    assert run_detect("day1").findings == expected
    verified_survey = run_detect("day1", verify=True)
    assert {(row.finding, row.label) for row in verified_survey.findings} & {
        (row.finding, row.label) for row in expected
    }
    assert {(row.finding, row.image) for row in verified_survey.findings + verified_survey.rejected} >= {
        (row.finding, row.image) for row in expected
    }


def test_each_image_keeps_its_model():
    shutil.copytree("run", "renamed", ignore=shutil.ignore_patterns("*.json", "data", "*.safetensors"))
    write_text(Path("renamed/model.names"), Path("run/model.names").read_text().replace("Crack", "Joint"))
    run_detect("day1")
    survey = run_detect("day2", model="renamed/model.weights")
    assert (survey.count_inspected_images()["Crack"], survey.count_inspected_images()["Joint"]) == (2, 2)
    image_rows = read_csv_rows(OUTPUT, "photos.csv")
    assert [(row["model"], "Crack" in row["classes_not_inspected"]) for row in image_rows[1:3]] == [
        ("run", False),
        ("model.weights", True),
    ]
    assert "Crack (inspected in 2 of 4 images)" in (OUTPUT / "report.html").read_text()


def test_removal_is_explicit_and_numbers_are_not_reused(run_cli, run_failing_command):
    run_detect("day1")
    both_days = review_all_images(run_detect("day2")).survey
    assert "no image DJI" in run_failing_command("remove", OUTPUT, "day2", "DJI")
    assert run_cli("remove", OUTPUT, "day2")[0] == 0
    assert {row["image"] for row in read_csv_rows(OUTPUT)} == {"DJI_0001.JPG", "DJI_0002.JPG"}
    assert [len(read_directory_contents(OUTPUT / name)) for name in ("annotated", "pictures", "reviewed/images")] == [
        2,
        2,
        2,
    ]
    survey = run_detect(shutil.copy(Path("run/data/val/000025.jpg"), "new.jpg"))
    new_numbers = [row.finding for row in survey.findings if row.image == "new.jpg"]
    assert min(new_numbers) > both_days.record.last_finding_number
    assert set(both_days.findings) < set(run_detect("day2").findings)


def test_user_edits_and_additions_survive_detect_review_and_remove():
    review_all_images(run_detect("day1"))
    label_file = next((OUTPUT / "reviewed/labels").iterdir())
    user_files = [
        write_text(label_file, "0 0.5 0.5 0.1 0.1\n"),
        write_text(OUTPUT / "prelabels/coco.json", "{}"),
        write_text(OUTPUT / "prelabels/yolo/labels/DJI_0001.txt", ""),
        write_image(OUTPUT / "annotated/DJI_0001.JPG.boxes.jpg"),
        *(
            write_text(OUTPUT / name / "notes.txt", "note")
            for name in ("prelabels", "annotated", "reviewed", "pictures")
        ),
        write_image(OUTPUT / "reviewed/images/added.jpg"),
    ]
    expected = [file.read_bytes() for file in user_files]
    write_text(OUTPUT / "findings.csv", "edited table")
    review_all_images(run_detect("day2"))
    assert len(json.loads((OUTPUT / "updated/prelabels/coco.json").read_text())["images"]) == 4
    run_detect("day2", csv_only=True)
    api.remove_images(OUTPUT, ["DJI_0001.JPG", "DJI_0002.JPG"])
    assert [file.read_bytes() for file in user_files] == expected
    assert (OUTPUT / f"reviewed/images/{label_file.stem}.jpg").exists()
    assert read_directory_contents(OUTPUT / "backup") == {"findings.1.csv": b"edited table"}
    assert {row["image"] for row in read_csv_rows(OUTPUT)} == {"day2/DJI_0001.JPG", "day2/DJI_0002.JPG"}


def test_only_completed_images_are_training_data():
    images = run_detect("day1").record.photos
    result = apply_review(decisions=accept_findings(images))
    assert (result.dataset, result.unfinished) == (None, ["DJI_0001.JPG", "DJI_0002.JPG"])
    assert apply_review(checked=make_checks(images[:1])).image_count == 1
    assert list(read_directory_contents(OUTPUT / "reviewed/images")) == [f"DJI_0001-{images[0].digest[:12]}.jpg"]
    assert apply_review(checked=make_checks(images[:1], done=False, time=2)).dataset is None
    assert not (OUTPUT / "reviewed").exists()


def test_scale_is_stored_for_each_image():
    def get_scales(survey):
        return [image.mm_per_pixel for image in survey.record.photos]

    run_detect("day1", mm_per_pixel=0.5)
    shutil.copy("run/data/val/000025.jpg", "day1/added.jpg")
    assert get_scales(run_detect("day1")) == [0.5] * 3
    assert get_scales(run_detect("day2")) == [0.5] * 3 + [None] * 2
    run_detect("day2", mm_per_pixel=2)
    for row in read_csv_rows(OUTPUT):
        scale = 2 if row["image"].startswith("day2/") else 0.5
        assert float(row["box_width_mm"]) == pytest.approx((float(row["x2"]) - float(row["x1"])) * scale, abs=0.06)
        assert "width_mm" not in row


def test_csv_only_neither_deletes_a_report_nor_leaves_gaps_in_a_later_one():
    run_detect("day1", csv_only=True)
    run_detect("day2")
    assert len(read_directory_contents(OUTPUT / "pictures")) == 4
    run_detect(shutil.copy("run/data/val/000025.jpg", "new.jpg"), csv_only=True)
    assert len(read_directory_contents(OUTPUT / "pictures")) == 5 and "new.jpg" in (OUTPUT / "report.html").read_text()


@pytest.mark.parametrize("was_inspected", [False, True])
def test_non_finite_output_is_listed_as_not_inspected(monkeypatch, was_inspected):
    def raise_error(*_):
        raise NonFiniteOutputError("the output contains NaN")

    if was_inspected:
        run_detect("day1", threshold=1)
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "predict_findings", raise_error)
        survey = run_detect("day1")
    assert (survey.photos, set(survey.count_findings().values())) == ([], {None})
    assert survey.failed_inputs == [f"DJI_000{index}.JPG: the output contains NaN" for index in (1, 2)]
    assert [(row["inspected"], row["findings"]) for row in read_csv_rows(OUTPUT, "photos.csv")] == [("no", "")] * 2
    assert not (OUTPUT / "prelabels/yolo/labels").exists()
    assert "DJI_0001.JPG: the output contains NaN" in (OUTPUT / "report.html").read_text()
    second_day = run_detect("day2")
    assert (second_day.unreadable, second_day.failed_inputs) == (survey.unreadable, [])
    retried = run_detect("day1")
    assert (len(retried.photos), retried.unreadable) == (4, [])


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-300] + bytes(200) + data[-100:]],
    ids=["emptied", "truncated", "zeroed"],
)
def test_damaged_images_are_rebuilt(damage):
    review_all_images(run_detect("day1"))
    files = [next((OUTPUT / name).iterdir()) for name in ("pictures", "reviewed/images", "annotated")]
    expected = [file.read_bytes() for file in files]
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    assert apply_review().image_count == 2
    assert [file.read_bytes() for file in files] == expected


def test_damaged_image_without_its_original_is_reported_and_not_trained_on():
    review_all_images(run_detect("day1"))
    for file in [*(OUTPUT / "pictures").iterdir(), *(OUTPUT / "reviewed/images").glob("DJI_0001*")]:
        file.write_bytes(b"")
    shutil.copytree("day2", "day1", dirs_exist_ok=True)
    result = apply_review()
    assert (result.image_count, len(read_directory_contents(OUTPUT / "reviewed/images"))) == (1, 1)
    assert [entry.partition(":")[0] for entry in result.unreadable] == ["DJI_0001.JPG"]


def test_moved_survey_finds_its_originals():
    images = run_detect("day1").record.photos
    Path("archive/2026").mkdir(parents=True)
    directory = OUTPUT.rename("archive/2026/bridge")
    assert apply_review(directory, decisions=accept_findings(images), checked=make_checks(images)).image_count == 2


def test_decisions_keep_author_time_and_history():
    image = run_detect("day1").record.photos[0]
    for author, status, time in (("Ben", "rejected", 20), ("Ana", "accepted", 10), ("Ana", "accepted", 10)):
        decision = make_decision(image, [0, 0, 4, 4], ["Crack"], status, time)
        apply_review(heading={"inspector": author, "time": time}, decisions={"drawn": decision})
    latest = json.loads((OUTPUT / "review.json").read_text())["decisions"]["drawn"]
    assert (latest["author"], latest["status"]) == ("Ben", "rejected")
    with closing(sqlite3.connect(OUTPUT / "survey.sqlite")) as connection:
        history = connection.execute("SELECT author, time FROM review_entries WHERE kind = 'decision' ORDER BY time")
        assert history.fetchall() == [("Ana", 10), ("Ben", 20)]


def test_migration_keeps_the_released_numbers_and_user_edits():
    def get_numbered_rows(name):
        return [
            [row[key] for key in ("image", "finding", "label", "x1", "status")]
            for row in read_csv_rows(RELEASE_SURVEY, name)
        ]

    expected = {name: get_numbered_rows(name) for name in ("findings.csv", "rejected.csv")}
    edited_file = write_text(RELEASE_SURVEY / "prelabels/yolo/labels/p007.txt", "0 0.5 0.5 0.1 0.1\n")
    survey = run_detect(shutil.copy("run/data/val/000025.jpg", "a.jpg"), RELEASE_SURVEY)
    assert len(survey.photos) == 5
    for name, expected_rows in expected.items():
        assert [row for row in get_numbered_rows(name) if row[0] != "a.jpg"] == expected_rows != []
    assert {row.box_width_mm is None for row in survey.findings if row.image != "a.jpg"} == {False}
    assert edited_file.read_text() == "0 0.5 0.5 0.1 0.1\n"
    assert not (RELEASE_SURVEY / "updated").exists()  # every unedited file was recognized as generated


@pytest.mark.parametrize("is_in_record", [True, False])
def test_migration_takes_unchecked_images_out_of_the_dataset(is_in_record):
    record = json.loads((RELEASE_SURVEY / "detect.json").read_text())
    write_text(RELEASE_SURVEY / "detect.json", json.dumps(record if is_in_record else record | {"photos": []}))
    review = json.loads((RELEASE_SURVEY / "review.json").read_text())
    write_text(RELEASE_SURVEY / "review.json", json.dumps(review | {"checked": {}}))
    assert apply_review(RELEASE_SURVEY).dataset is None
    assert read_directory_contents(RELEASE_SURVEY / "reviewed") == {}
    assert len(read_directory_contents(RELEASE_SURVEY / "backup/reviewed")) == (0 if is_in_record else 4)


def test_migration_resumes_from_the_journal_of_a_killed_detect(monkeypatch):
    run_detect("day1")
    record = json.loads((OUTPUT / "detect.json").read_text())
    shutil.copytree(OUTPUT / "pictures", "killed/pictures")
    write_text(Path("killed/detect.json"), json.dumps(record | {"photos": [], "last_finding_number": 0}))
    lines = [json.dumps(image) for image in record["photos"]]
    write_text(Path("killed/.progress.jsonl"), "\n".join(["", *lines, '{"name": "trunc']))
    monkeypatch.delattr(Predictor, "predict_findings")
    run_detect("day1", Path("killed"))
    assert read_csv_rows(Path("killed")) == read_csv_rows(OUTPUT) and not Path("killed/.progress.jsonl").exists()


def test_damaged_database_is_refused_and_can_be_rebuilt_from_the_exports(run_failing_command):
    run_detect("day1")
    run_detect("day2", mm_per_pixel=2)
    expected = api.remove_images(OUTPUT, "DJI_0001.JPG").survey
    with closing(sqlite3.connect(OUTPUT / "survey.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert "upgrade" in run_failing_command("remove", OUTPUT, "day2")
    write_text(OUTPUT / "survey.sqlite", "not a database" * 100)
    assert "damaged" in run_failing_command("remove", OUTPUT, "day2")
    (OUTPUT / "survey.sqlite").unlink()
    assert apply_review().survey.record == expected.record


def test_wilson_interval_matches_published_values():
    """Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3."""
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize("ground_truth_counts", [[1, 20], None])
def test_no_figure_comes_from_too_few_boxes(ground_truth_counts):
    points = OperatingPoints(9, [[(0.5, 1.0, 1.0)], [(0.9, 1.0, 0.05), (0.5, 0.6, 0.75)]], ground_truth_counts)
    rare, common = (measure_threshold(points, class_index, 0.5) for class_index in (0, 1))
    assert (rare.precision, rare.recall, rare.ground_truth_count) == (None, None, 1)
    assert (common.precision, common.recall, common.true_positives, common.false_positives) == (0.6, 0.75, 15, 10)
    assert measure_threshold(points, 1, 0.9).precision is None


def test_report_gives_counts_and_intervals():
    run_detect("day1")
    page = (OUTPUT / "report.html").read_text()
    assert "too few boxes (" in page and "<td>100%" not in page
    shutil.copytree("run", "larger")
    tuning = json.loads(Path("larger/tuning.json").read_text())
    tuning["points"]["ground_truth_counts"] = [20] * len(tuning["thresholds"])
    tuning["points"]["classes"] = [[(threshold, 0.6, 0.75)] for threshold in tuning["thresholds"]]
    write_text(Path("larger/tuning.json"), json.dumps(tuning))
    Path("larger/metrics.json").unlink()
    run_detect("day1", model="larger")
    assert "75% (15 of 20; 53% to 89%)" in (OUTPUT / "report.html").read_text()
