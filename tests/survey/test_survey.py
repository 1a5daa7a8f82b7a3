"""Surveys: input formats, the result cache, torchrun, tiling and exported files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import list_boxes, read_csv_rows, read_directory_contents, write_image, write_text
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.inference.tiling import detect_tiled
from codebrim_tools.structures.boxes import compute_iou
from codebrim_tools.structures.detections import Detections


@pytest.fixture
def predicted_images(monkeypatch):
    """The images that `Predictor.predict_findings` has been called with."""
    images, predict_findings = [], Predictor.predict_findings

    def record_call(self, image):
        images.append(image)
        return predict_findings(self, image)

    monkeypatch.setattr(Predictor, "predict_findings", record_call)
    return images


def write_geotagged_image(path, pixels, latitude, longitude):
    exif, gps = Image.Exif(), ExifTags.GPS
    exif[ExifTags.IFD.GPSInfo] = {
        gps.GPSLatitudeRef: "S",
        gps.GPSLatitude: latitude,
        gps.GPSLongitudeRef: "E",
        gps.GPSLongitude: longitude,
    }
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: "2026:05:04 10:20:30"}
    Image.fromarray(pixels).save(path, exif=exif.tobytes(), quality=95)


def test_every_format_gives_the_same_findings(tmp_path, synthetic_dataset, trained_run):
    pixels = np.asarray(Image.open(synthetic_dataset / "images/p001.jpg"))
    for suffix in ("png", "TIF", "webp"):
        write_image(tmp_path / f"in/a.{suffix}", pixels=pixels)
    for fixture_name, name in (("upright.heic", "a.HEIC"), ("rotated.heic", "rotated.heic")):  # also p001.jpg
        shutil.copy(Path(__file__).parents[1] / "fixtures/heic" / fixture_name, tmp_path / "in" / name)
    write_text(tmp_path / "in/raw.dng", "")
    (tmp_path / "in/cut.heic").write_bytes((tmp_path / "in/a.HEIC").read_bytes()[:900])
    result = api.detect(trained_run, tmp_path / "in", tmp_path / "out")
    tables = [table.sort_values(["label"]) for _, table in result.table().groupby("image")]
    assert len(tables) == 5
    for table in tables:
        assert list(table.label) == list(tables[0].label)
        assert table[["x1", "y2"]].to_numpy() == pytest.approx(tables[0][["x1", "y2"]].to_numpy(), abs=2)
    assert [entry.partition(":")[0] for entry in result.unreadable] == ["cut.heic", "raw.dng"]


def test_a_video_is_sampled(tmp_path, synthetic_dataset, trained_run, run_cli):
    path = tmp_path / "in" / "flight %d é.mp4"
    path.parent.mkdir()
    writer = cv2.VideoWriter(str(tmp_path / "v.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 10, (128, 96))
    for frame in range(25):
        writer.write(cv2.imread(str(synthetic_dataset / f"images/p{frame // 10:03d}.jpg")))
    writer.release()
    shutil.move(tmp_path / "v.mp4", path)
    (tmp_path / "in/cut.mov").write_bytes(path.read_bytes()[:2000])
    status, _, errors = run_cli("detect", trained_run, tmp_path / "in", "--out", tmp_path / "out", "--every", 1)
    assert (status, "cut.mov" in errors) == (1, True)
    for index in range(3):
        labels = [
            row["label"] for row in read_csv_rows(tmp_path / "out") if row["image"] == f"{path.name}@000{index}.000s"
        ]
        expected = api.load(trained_run)(synthetic_dataset / f"images/p{index:03d}.jpg").labels
        assert sorted(labels) == sorted(label for box_labels in expected for label in box_labels)


def test_only_new_or_changed_images_are_inspected(
    tmp_path, survey, synthetic_dataset, trained_run, verified_run, predicted_images
):
    def get_boxes(directory):
        return sorted([row[key] for key in ("image", "label", "score", "x1", "y2")] for row in read_csv_rows(directory))

    def count_predictions(model=trained_run, **options):
        predicted_images.clear()
        api.detect(model, survey, tmp_path / "out", **options)
        prediction_count = len(predicted_images)
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        api.detect(model, survey, tmp_path / "fresh", **options)
        assert get_boxes(tmp_path / "out") == get_boxes(tmp_path / "fresh")
        assert options.get("csv_only") or read_directory_contents(tmp_path / "out/pictures") == read_directory_contents(
            tmp_path / "fresh/pictures"
        )
        return prediction_count

    assert (count_predictions(), count_predictions(), count_predictions(mm_per_pixel=0.5)) == (4, 0, 0)
    shutil.copy(synthetic_dataset / "images/p010.jpg", survey / "new.jpg")
    shutil.copy(synthetic_dataset / "images/p011.jpg", survey / "b.jpg")
    (survey / "deck").rename(survey / "pier")
    assert count_predictions() == 2
    next((tmp_path / "out/pictures").iterdir()).unlink()
    assert count_predictions() == 1
    assert [count_predictions(**options) for options in ({"threshold": 0.1}, {}, {"tile": 64})] == [6, 6, 6]
    assert [count_predictions(verified_run, csv_only=csv_only) for csv_only in (False, True)] == [6, 6]


def test_a_killed_survey_resumes(tmp_path, synthetic_dataset, trained_run, predicted_images):
    script = f"""
import itertools, os
from codebrim_tools import api
from codebrim_tools.inference.predictor import Predictor
calls, predict = itertools.count(), Predictor.predict_findings
Predictor.predict_findings = lambda *args: os.kill(os.getpid(), 9) if next(calls) >= 40 else predict(*args)
api.detect({str(trained_run)!r}, {str(synthetic_dataset / "images")!r}, "out")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    assert not (tmp_path / "out/findings.csv").exists()
    api.detect(trained_run, synthetic_dataset / "images", tmp_path / "out")
    assert 40 <= len(predicted_images) < 60
    api.detect(trained_run, synthetic_dataset / "images", tmp_path / "uninterrupted")
    assert read_csv_rows(tmp_path / "out") == read_csv_rows(tmp_path / "uninterrupted")


def test_two_processes_on_loopback_match_one_process(tmp_path, synthetic_dataset, verified_run):
    shutil.copytree(synthetic_dataset / "images", tmp_path / "in", ignore=shutil.ignore_patterns("p0[4-9]*"))
    for name in ("p000a.jpg", "p000b.jpg"):
        write_text(tmp_path / "in" / name, "no image")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "codebrim_tools", "detect", verified_run, "in", "--out", "two"]
    process = subprocess.run([*launcher, *command], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.count("Inspected 40 images") == 1, process.stderr
    api.detect(verified_run, tmp_path / "in", tmp_path / "one")
    expected, actual = (read_directory_contents(tmp_path / name) for name in ("one", "two"))
    assert expected.keys() == actual.keys()
    differing_names = {name for name in expected if expected[name] != actual[name]}
    assert differing_names == {"detect.json", "report.html", "survey.sqlite"}  # they contain the random survey id


def test_positions_sizes_and_prelabels(tmp_path, synthetic_dataset, trained_run):
    (tmp_path / "in/deck").mkdir(parents=True)
    pixels = np.asarray(Image.open(synthetic_dataset / "images/p001.jpg"))
    write_geotagged_image(tmp_path / "in/deck/a.jpg", pixels, (33.0, 51.0, 36.0), (151.0, 12.0, 0.0))
    write_geotagged_image(tmp_path / "in/no fix.jpg", pixels[::-1], (0.0, 0.0, 0.0), (0.0, 0.0, 0.0))
    output_directory = tmp_path / "out"
    api.detect(trained_run, tmp_path / "in", output_directory)
    assert "box_width_mm" not in read_csv_rows(output_directory)[0]
    (feature,) = json.loads((output_directory / "photos.geojson").read_text())["features"]
    assert feature["geometry"]["coordinates"] == [151.2, -33.86]
    assert (feature["properties"]["position_of"], feature["properties"]["taken"]) == ("camera", "2026-05-04 10:20:30")

    api.detect(trained_run, tmp_path / "in", output_directory, mm_per_pixel=0.5)
    assert all(
        float(row["box_width_mm"]) == pytest.approx(float(row["box_width_px"]) / 2, abs=0.06)
        for row in read_csv_rows(output_directory)
    )
    coco = COCO(output_directory / "prelabels/coco.json")
    listed = [
        (coco.imgs[entry["image_id"]]["file_name"], coco.cats[entry["category_id"]]["name"])
        for entry in coco.anns.values()
    ]
    assert sorted(listed) == sorted((row["image"], row["label"]) for row in read_csv_rows(output_directory))
    assert min(coco.cats) == 1
    shutil.copytree(output_directory / "prelabels/yolo/labels", tmp_path / "set/labels")
    shutil.copytree(tmp_path / "in", tmp_path / "set/images")
    shutil.copy(output_directory / "prelabels/yolo/classes.txt", tmp_path / "set")
    corners = {tuple(float(row[key]) for key in ("x1", "y1", "x2", "y2")) for row in read_csv_rows(output_directory)}
    assert {box for boxes in list_boxes(read_dataset(tmp_path / "set")).values() for box, _ in boxes} == corners


def test_explain_adds_a_heatmap_to_each_finding(tmp_path, survey, verified_run, trained_run, run_failing_command):
    record = api.detect(verified_run, survey, tmp_path / "out", explain=True).record
    heatmap_names = [box.heatmap for image in record.photos for box in image.boxes]
    assert heatmap_names and all(Image.open(tmp_path / "out/pictures" / name).mode == "RGB" for name in heatmap_names)
    assert "verifier" in run_failing_command("detect", trained_run, survey, "--out", tmp_path / "other", "--explain")


def test_image_much_larger_than_the_training_images_is_tiled(tmp_path, synthetic_dataset, trained_run):
    canvas, ground_truth = np.random.default_rng(0).integers(100, 140, (600, 800, 3), np.uint8), []
    for index, (x, y) in enumerate([(10, 20), (300, 250), (650, 490)]):
        sample = read_dataset(synthetic_dataset).samples[index]
        canvas[y : y + 96, x : x + 128] = Image.open(str(sample.image))
        ground_truth += list(sample.annotations.xyxy + np.array([x, y, x, y]))
    tiled, untiled = (api.load(trained_run, tile=tile)(canvas) for tile in (None, 0))
    assert compute_iou(np.array(ground_truth)[:, None], tiled.xyxy).max(1).min() > 0.5
    assert len(tiled) <= len(ground_truth) + 1
    assert not (compute_iou(np.array(ground_truth)[:, None], untiled.xyxy) > 0.5).any()


class WhiteRegionDetector:
    """A detector that boxes whatever is white, unless it is thinner than a hundredth of the view."""

    def detect_batch(self, views):
        detections = []
        for view in views:
            stats = cv2.connectedComponentsWithStats(view.pixels[..., 0].copy())[2][1:]
            stats = stats[stats[:, 2:4].min(1) >= max(view.size) / 100]
            xyxy = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]).astype(float)
            detections.append(
                Detections(xyxy, np.full((len(xyxy), 1), 0.9 if view.size[0] < 1000 else 0.6, np.float32))
            )
        return detections


@pytest.mark.parametrize("seed", range(8))
def test_tiling_keeps_large_and_thin_defects(seed):
    rng, pixels = np.random.default_rng(seed), np.zeros((1500, 2000, 3), np.uint8)
    box_sizes = np.array([[900, 600], [700, 5], [6, 6], [150, 150]])
    corners = np.array([[50, 50], [100, 900], [1300, 100], [1400, 1000]]) + rng.integers(0, 200, (4, 2))
    ground_truth = np.hstack([corners, corners + box_sizes])
    for x1, y1, x2, y2 in ground_truth:
        pixels[y1:y2, x1:x2] = 255
    detections = detect_tiled(WhiteRegionDetector(), DecodedImage(pixels, (2000, 1500), False), 300)
    detections = detections[detections.scores[:, 0] > 0.5]
    assert len(detections) == 4
    assert compute_iou(ground_truth[:, None], detections.xyxy).max(1).min() > 0.9


def test_user_directories_in_the_output_directory_are_kept(survey, trained_run, run_failing_command):
    result = api.detect(trained_run, survey, survey, csv_only=True)
    user_files = [write_image(survey / name / "user.jpg") for name in ("pictures", "reviewed", "annotated")]
    assert "annotated" in run_failing_command("detect", trained_run, survey, "--out", survey)
    shutil.rmtree(user_files.pop().parent)
    for _ in range(2):
        assert set(api.detect(trained_run, survey, survey).photos) == {
            *result.photos,
            "pictures/user.jpg",
            "reviewed/user.jpg",
        }
    file = write_text(survey / "r.json", json.dumps({"format": 1, "survey": result.record.id}))
    api.review(survey, file)
    assert all(path.exists() for path in user_files)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_damaged_exif_never_stops_a_survey(tmp_path, trained_run):
    (tmp_path / "in").mkdir()
    write_geotagged_image(
        tmp_path / "a.jpg", np.full((96, 128, 3), 20, np.uint8), (33.0, 51.0, 36.0), (151.0, 12.0, 0.0)
    )
    rng, valid_jpeg = np.random.default_rng(0), (tmp_path / "a.jpg").read_bytes()
    for index in range(150):
        data = bytearray(valid_jpeg)
        for offset in rng.integers(valid_jpeg.index(b"Exif") + 6, valid_jpeg.index(b"\xff\xdb"), 4):
            data[offset] = rng.choice([0, 1, 2, 5, 11, 255])
        (tmp_path / f"in/{index}.jpg").write_bytes(data)
    assert len(api.detect(trained_run, tmp_path / "in", tmp_path / "out").photos) == 150
    assert len(api.enhance(tmp_path / "in", tmp_path / "enhanced").photos) == 150
