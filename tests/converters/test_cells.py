"""Cells, patches and clean images, and the classes that each dataset annotates."""

import pytest
from builders import list_boxes, write_labelled_image, write_text
from label_cases import write_files

from codebrim_tools import api
from codebrim_tools.converters.merging import align_datasets
from codebrim_tools.converters.read import read_dataset

CELLS = "image,x1,y1,x2,y2,cracked\ntrain/a.jpg,0,0,100,100,1\ntrain/a.jpg,100,0,200,100,0\nval/a.jpg,0,0,100,100,0\n"
PATCHES = {"Positive/a.jpg": None, "Negative/b.jpg": None}


def write_cells(root, text=CELLS):
    return write_files(root, {"train/a.jpg": None, "val/a.jpg": None, "cells.csv": text})


def list_annotated(dataset):
    return [sample.annotations.annotated_classes.tolist() for sample in dataset.samples]


@pytest.mark.parametrize(
    "text",
    [
        CELLS,
        "Deck 7\r\n\r\n" + CELLS.replace(",", ";").replace("cracked", " Crack ") + ";;;;;\r\n",
        CELLS.replace(",1\n", ",TRUE\n"),
    ],
)
def test_cells(tmp_path, text):
    dataset = read_dataset(write_cells(tmp_path, text))
    assert (dataset.classes, [sample.split for sample in dataset.samples]) == (("Crack",), ["train", "val"])
    assert list_boxes(dataset.select_split("train")) == {
        "a.jpg": [((0, 0, 100, 100), ["Crack"]), ((100, 0, 200, 100), [])]
    }
    assert dataset.has_cells


def test_a_cell_flag_must_be_0_or_1(tmp_path):
    with pytest.raises(api.CodebrimError, match=r"cells\.csv, row 2: `cracked` must be 0 or 1"):
        read_dataset(write_cells(tmp_path, CELLS.replace(",1\n", ",maybe\n")))


def test_cells_are_audited_and_not_converted(tmp_path, run_cli, run_failing_command):
    status, printed, _ = run_cli("check", write_cells(tmp_path / "in"))
    assert (status, "3 cells" in printed) == (0, True)
    assert "not boxes" in run_failing_command("convert", tmp_path / "in", tmp_path / "out")


def test_a_patch_is_one_cell(tmp_path):
    dataset = read_dataset(write_files(tmp_path, PATCHES), api.ReadOptions(negatives=True))
    assert list_boxes(dataset) == {"a.jpg": [((0, 0, 200, 100), ["Crack"])], "b.jpg": [((0, 0, 200, 100), [])]}


def test_images_are_clean_only_by_their_directory_or_with_negatives(tmp_path):
    write_files(tmp_path, {"clean/a.jpg": None, "site/day1/a.jpg": None, "site/day2/b.jpg": None})
    assert list_boxes(read_dataset(tmp_path / "clean")) == {"a.jpg": []}
    assert list_boxes(read_dataset(tmp_path / "site", api.ReadOptions(negatives=True))) == {"a.jpg": [], "b.jpg": []}
    with pytest.raises(api.CodebrimError, match="labels found"):
        read_dataset(tmp_path / "site")


def test_merged_datasets_annotate_the_classes_that_they_label(tmp_path):
    boxes = read_dataset(write_labelled_image(tmp_path / "boxes", objects=[((1, 1, 9, 9), ["Spallation"])]))
    patches = read_dataset(write_files(tmp_path / "patches", PATCHES))
    clean = read_dataset(write_files(tmp_path / "clean", {"a.jpg": None}))
    aligned = align_datasets([boxes, patches, clean], ["Joint", "cracks"])
    assert {dataset.classes for dataset in aligned} == {("Joint", "cracks", "Spallation")}
    assert list(map(list_annotated, aligned)) == [[[0, 0, 1]], [[1, 1, 1], [0, 1, 0]], [[1, 1, 1]]]
    assert list_boxes(aligned[0]) == {"a.jpg": [((0, 0, 9, 9), ["Spallation"])]}
    assert list_annotated(align_datasets([boxes], ["Joint"])[0]) == [[0, 1, 1, 1, 1, 1]]


def test_stated_classes_hold_without_a_label_and_survive_conversion(tmp_path):
    write_text(write_labelled_image(tmp_path / "in") / "annotated.txt", "crack\nSpalling\n")
    api.convert(tmp_path / "in", tmp_path / "out")
    cells = read_dataset(write_cells(tmp_path / "cells"))
    for name in ("in", "out"):
        dataset, _ = align_datasets([read_dataset(tmp_path / name), cells])
        assert (dataset.classes[:2], list_annotated(dataset)) == (("Crack", "Spallation"), [[1, 1]])


def test_sdnet(shared_data):
    dataset = read_dataset(shared_data / "sdnet")
    rows = (shared_data / "sdnet/cells.csv").read_text().split()[1:]
    assert dataset.count_by_split()[0] == {"train": 27, "val": 9, "test": 0}
    assert sum(len(sample.annotations) for sample in dataset.samples) == len(rows)
    assert dataset.count_labels().sum() == sum(row.endswith(",1") for row in rows)
