import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import yaml
from builders import (
    CLASSES,
    format_annotation_xml,
    list_boxes,
    read_directory_contents,
    write_image,
    write_labelled_image,
    write_text,
)
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset


@pytest.fixture
def source(tmp_path):
    return write_labelled_image(tmp_path / "in")


def test_rows_and_files(tmp_path, source):
    write_labelled_image(source, "pier.2", [((11, 11, 30, 20), ["Spallation", "ExposedBars"])], seed=1)
    write_labelled_image(source, "clean", [], seed=2)
    output = tmp_path / "out"
    api.convert(source, output, split="100/0/0")
    assert (output / "train/a.txt").read_text() == "0 0.500000 0.500000 1.000000 1.000000\n"
    assert (output / "train/pier.2.txt").read_text() == "".join(
        f"{n} 0.200000 0.300000 0.200000 0.200000\n" for n in (1, 3)
    )
    assert (output / "train/clean.txt").read_text() == ""
    assert (output / "train.txt").read_text() == "./train/a.jpg\n./train/clean.jpg\n./train/pier.2.jpg\n"
    assert (output / "obj.names").read_text().split() == list(CLASSES)
    assert yaml.safe_load((output / "data.yaml").read_text())["names"] == dict(enumerate(CLASSES))
    assert list_boxes(read_dataset(output))["pier.2.jpg"] == [((10, 10, 30, 20), ["Spallation", "ExposedBars"])]


@pytest.fixture(scope="module")
def random_dataset(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("varied"), np.random.default_rng(1)
    for index in range(12):
        size = tuple(rng.integers(60, 400, 2).tolist())
        objects = []
        for _ in range(index % 4):
            (x1, y1), (x2, y2) = np.sort(rng.integers(1, np.add(size, 1), (2, 2)), 0)
            objects.append(((x1, y1, x2, y2), rng.choice(CLASSES, rng.integers(1, 4)), rng.integers(2)))
        write_labelled_image(root, f"p{index}", objects, size, seed=index)
    return root


@pytest.mark.parametrize(("source_format", "target_format"), list(itertools.product(["yolo", "voc", "coco"], repeat=2)))
def test_round_trips(tmp_path, random_dataset, source_format, target_format):
    result = api.convert(random_dataset, tmp_path / "1", to=source_format, split="50/25/25")
    api.convert(tmp_path / "1", tmp_path / "2", to=target_format)
    api.convert(tmp_path / "2", tmp_path / "3", to=source_format)
    original, once, twice = (read_dataset(path) for path in (random_dataset, tmp_path / "1", tmp_path / "2"))
    assert twice.classes == CLASSES
    assert list_boxes(twice) == list_boxes(original)
    assert all(
        list_boxes(once.select_split(split)) == list_boxes(twice.select_split(split))
        for split in ("train", "val", "test")
    )
    difficult = [sum(sample.annotations.difficult.sum() for sample in item.samples) for item in (original, twice)]
    assert difficult[0] > 0
    assert difficult[1] == (0 if "yolo" in (source_format, target_format) else difficult[0])
    assert len(result.notes["flags_lost"]) == (difficult[0] if source_format == "yolo" else 0)
    if source_format == "yolo":
        assert {**read_directory_contents(tmp_path / "1"), "convert.json": 0} == {
            **read_directory_contents(tmp_path / "3"),
            "convert.json": 0,
        }


def test_the_coco_export_scores_one_against_itself_in_pycocotools(tmp_path, random_dataset):
    api.convert(random_dataset, tmp_path / "out", to="coco", split="100/0/0")
    ground_truth = COCO(tmp_path / "out/annotations/instances_train.json")
    evaluator = COCOeval(
        ground_truth,
        ground_truth.loadRes([item | {"score": 1} for item in ground_truth.dataset["annotations"]]),
        "bbox",
    )
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    assert evaluator.stats[0] == pytest.approx(1)
    assert len(ground_truth.anns) == read_dataset(random_dataset).count_labels().sum()
    assert sorted(ground_truth.cats) == [1, 2, 3, 4, 5]


def test_darknet_counts_the_same_boxes(tmp_path, synthetic_dataset, trained_run, real_darknet):
    output = tmp_path / "My Drive" / "run 1 (é)"
    result = api.convert(synthetic_dataset, output)
    command = [real_darknet, "detector", "map", "obj.data", trained_run / "model.cfg", trained_run / "model.weights"]
    stdout = subprocess.run(command, cwd=output, capture_output=True, text=True).stdout
    assert f"unique_truth_count = {sum(item['val'] for item in result.labels.values())} " in stdout


def test_images_with_one_stem_get_distinct_output_names(tmp_path):
    names = {
        "a/001.jpg": "a/001.xml",
        "b/001.jpg": "b/001.xml",
        "a/001.png": "a/001.png.xml",
        "c/A_001_jpg.jpg": "c/A_001_jpg.xml",
    }
    for index, (name, label) in enumerate(names.items()):
        write_image(tmp_path / "in" / name, (100 + index, 50), seed=index)
        write_text(
            tmp_path / "in" / label, format_annotation_xml([((1, 1, 9, 9), [CLASSES[index]])], (100 + index, 50), name)
        )
    api.convert(tmp_path / "in", tmp_path / "out")
    samples = read_dataset(tmp_path / "out").samples
    assert sorted((s.size[0] - 100, s.annotations.labels.argmax()) for s in samples) == [(n, n) for n in range(4)]


def test_outputs_are_copies(tmp_path, source):
    before = read_directory_contents(source)
    api.convert(source, tmp_path / "out")
    assert (tmp_path / "out/train/a.jpg").read_bytes() == before["images/a.jpg"]
    with (tmp_path / "out/train/a.jpg").open("r+b") as file:
        file.write(b"rewritten in place")
    assert read_directory_contents(source) == before


def test_the_output_is_never_the_source_or_a_foreign_directory(tmp_path, source, run_failing_command):
    write_text(tmp_path / "out/notes.txt", "mine")
    before = read_directory_contents(tmp_path)
    for output in (source, source / "yolo", tmp_path, tmp_path / "out", tmp_path / "out/notes.txt"):
        assert str(output) in run_failing_command("convert", source, output)
    assert read_directory_contents(tmp_path) == before


def test_an_untouched_conversion_is_replaced_and_an_edited_one_is_not(tmp_path, source, run_failing_command):
    output = tmp_path / "out"
    api.convert(source, output)
    label = source / "annotations/a.xml"
    label.write_text(label.read_text().replace("<xmin>1<", "<xmin>9<"))
    api.convert(source, output)
    assert (output / "train/a.txt").read_text().startswith("0 0.540000")
    write_text(output / "train/a.txt", "0 0.550000 0.500000 0.920000 1.000000\n")
    assert "changed" in run_failing_command("convert", source, output)


@pytest.mark.parametrize("content", ["<annotation><object>", "", format_annotation_xml([(("x", 1, 2, 3), ["Crack"])])])
def test_a_malformed_file_is_named_and_nothing_is_written(tmp_path, source, run_failing_command, content):
    write_labelled_image(source, "b")
    write_text(source / "annotations/b.xml", content)
    assert "b.xml" in run_failing_command("convert", source, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_failure_while_writing_leaves_nothing(tmp_path, source, run_failing_command, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("codebrim_tools.converters.output_files.OutputWriter.write_file", raise_disk_full)
    assert "No space left" in run_failing_command("convert", source, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_max_side_shrinks_images_and_their_boxes(tmp_path):
    write_labelled_image(tmp_path / "in", objects=[((401, 201, 800, 600), ["Crack"])], size=(1600, 1200))
    api.convert(tmp_path / "in", tmp_path / "out", to="voc", max_side=400)
    assert "<folder>JPEGImages</folder>" in (tmp_path / "out/Annotations/a.xml").read_text()
    assert Image.open(tmp_path / "out/JPEGImages/a.jpg").size == (400, 300)
    assert list_boxes(read_dataset(tmp_path / "out")) == {"a.jpg": [((100, 50, 200, 150), ["Crack"])]}


def test_labels_only_writes_the_same_labels(tmp_path, random_dataset):
    api.convert(random_dataset, tmp_path / "whole")
    api.convert(random_dataset, tmp_path / "labels", labels_only=True)
    expected = {
        name: data
        for name, data in read_directory_contents(tmp_path / "whole").items()
        if not name.endswith((".jpg", ".json"))
    }
    assert {
        name: data for name, data in read_directory_contents(tmp_path / "labels").items() if name != "convert.json"
    } == expected


def test_tiles_contain_their_boxes_and_keep_the_split_of_their_image(tmp_path):
    for index in range(6):
        pixels = np.random.default_rng(index).integers(0, 90, (300, 500, 3), np.uint8)
        pixels[40 * index : 40 * index + 30, 50:450] = 255
        write_image(tmp_path / f"in/p{index}.png", pixels=pixels)
        write_text(
            tmp_path / f"in/p{index}.xml",
            format_annotation_xml([((51, 40 * index + 1, 450, 40 * index + 30), ["Crack"])], (500, 300)),
        )
    api.convert(tmp_path / "in", tmp_path / "out", tiles=200, split="2/2/2")
    samples = read_dataset(tmp_path / "out").samples
    assert len(samples) == 6 * (1 + 3 * 2)
    assert len({(s.split, s.name.partition("/")[2][:2]) for s in samples}) == 6
    assert sum(len(sample.annotations) for sample in samples) > 6 * 4
    for sample in samples:
        for x1, y1, x2, y2 in sample.annotations.xyxy.round().astype(int):
            assert np.asarray(Image.open(str(sample.image)))[y1:y2, x1:x2].mean() > 240


def test_the_summary_counts_the_repairs(tmp_path, source, run_cli):
    write_labelled_image(source, "b", [((1, 1, 9, 9), ["Background"]), ((1, 1, 102, 9), ["Crack"])], seed=1)
    write_image(source / "images/c.jpg")
    status, stdout, _ = run_cli("convert", source, tmp_path / "out")
    assert status == 0
    assert all(phrase in stdout for phrase in ("Background, left out: 1", "clipped: 1", "without labels, left out: 1"))
    assert json.loads((tmp_path / "out/convert.json").read_text())["notes"]["unlabelled"] == ["images/c.jpg"]


def test_labels_only_without_any_image(tmp_path, run_cli):
    write_text(tmp_path / "in/pier.2.xml", format_annotation_xml([((1, 1, 100, 50), ["Crack"])]))
    status, stdout, _ = run_cli("convert", tmp_path / "in", tmp_path / "out", "--labels-only")
    assert (status, "EXIF rotation is missed" in stdout) == (0, True)
    assert (tmp_path / "out/train/pier.2.txt").read_text() == "0 0.500000 0.500000 1.000000 1.000000\n"


@pytest.mark.parametrize("labels_only", [False, True])
def test_worker_processes_give_the_same_output(tmp_path, labels_only):
    """Only a command that has not imported torch forks, and only for many images."""
    for index in range(210):
        write_labelled_image(tmp_path / "in/train", f"p{index}", [((1, 1, 20, 10), ["Crack"])])
    write_image(tmp_path / "in/train/images/p7.jpg", orientation=6)
    write_text(tmp_path / "in/train/images/p8.jpg", "")
    api.convert(tmp_path / "in", tmp_path / "here", labels_only=labels_only)
    arguments = ["convert", tmp_path / "in", tmp_path / "forked", *["--labels-only"] * labels_only]
    assert subprocess.run([sys.executable, "-m", "codebrim_tools", *arguments]).returncode == 1
    assert read_directory_contents(tmp_path / "forked") == read_directory_contents(tmp_path / "here")
