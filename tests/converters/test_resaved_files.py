"""Label files as spreadsheet programs and people save them: the clean result, or an error that names the cause."""

import openpyxl
import pytest
from builders import list_boxes
from label_cases import (
    COCO_A,
    CRACK_A,
    NAMES_TEXT,
    YOLO_A,
    A,
    B,
    build_coco,
    draw_boxes,
    read_boxes,
    render_class,
    write_files,
)

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.storage.tables import read_table
from codebrim_tools.system.errors import CodebrimError

YOLO = {"a.jpg": None, "a.txt": f"0 {YOLO_A}", "obj.names": NAMES_TEXT}
BOX_XML = "<bndbox><xmin>21</xmin><ymin>11</ymin><xmax>80</xmax><ymax>40</ymax></bndbox>"


def write_sheet(path, *rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def build_voc(content):
    return {"a.jpg": None, "classes.txt": NAMES_TEXT, "a.xml": f"<annotation>{content}</annotation>"}


@pytest.mark.parametrize(
    "files",
    [
        *(YOLO | {"a.txt": row} for row in ("0 0,25 0,25 0,3 0,3", "0;0,25;0,25;0,3;0,3;", "0, 0.25, 0.25, 0.3,0.3")),
        *(YOLO | {"obj.names": text} for text in ('"Crack"\n"Spallation"\n', "Crack;;\nSpallation;;\n;;\n")),
        YOLO | {"#recycle/a.jpg": None, "$RECYCLE.BIN/a.txt": f"1 {YOLO_A}"},
        {"a.jpg": None, "a.json": build_coco([{"bbox": COCO_A}], {1: "https://example.org/a.jpg?size=1"})},
        {"a.jpg": None, "a.json": build_coco([{"bbox": [35, -5, 30, 60], "attributes": {"rotation": "90"}}])},
        build_voc(f"<object><name>Crack</name>{BOX_XML}<part><name>tip</name>{BOX_XML}</part></object>"),
    ],
)
def test_the_clean_result(tmp_path, files):
    assert read_boxes(tmp_path, files) == {"a.jpg": [CRACK_A]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        *((YOLO | {"obj.names": f"{line}\n{NAMES_TEXT}"}, "line 1: .* ambiguous") for line in ("# v2", "sep=,", "```")),
        (YOLO | {"obj.data": "classes=2\nnames=obj.names"}, "states 2 classes, but 3 are named"),
        (YOLO | {"data.yaml": "names: [Crack, Spallation]", "classes.txt": "Spallation\nCrack"}, "another class"),
        (build_voc(f"<objects><object><name>Crack</name>{BOX_XML}</object></objects>"), "its own <object>"),
        (build_voc(f"<object><name>Crack</name>{BOX_XML}{BOX_XML}</object>"), "its own <object>"),
        (
            {"a.jpg": None, "a.json": build_coco([{"bbox": COCO_A, "segmentation": [[0.1, 0.1, 0.4, 0.2, 0.2, 0.4]]}])},
            "polygon of image 1, the coordinates are normalized",
        ),
        (
            {"a.jpg": None, "a.json": build_coco([]) | {"categories": [{"id": 1, "name": name} for name in "ab"]}},
            "category id 1 is used for two names",
        ),
        (
            {"images/a.jpg": None, "masks/a.png": 255 - draw_boxes((A, 255)), "classes.txt": "Spallation"},
            "`Spallation:0,0,0`",
        ),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, files, message):
    with pytest.raises(CodebrimError, match=message):
        read_boxes(tmp_path, files)


def test_an_image_with_a_percent_encoded_name(tmp_path):
    files = {"cul%C3%A9e%201.jpg": None, "culée 1.txt": f"0 {YOLO_A}", "obj.names": NAMES_TEXT}
    assert read_boxes(tmp_path, files) == {"cul%C3%A9e%201.jpg": [CRACK_A]}


@pytest.mark.parametrize(
    "settings",
    [
        {"data.yaml": "Train: x.txt\nValidation: y.txt\nNames: [Crack]"},
        {"obj.data": 'Train = "x.txt"\nvalid = y.txt # held out\nnames = obj.names'},
    ],
)
def test_spellings_of_split_settings(tmp_path, settings):
    files = YOLO | {"b.jpg": None, "b.txt": "", "x.txt": "a.jpg", "y.txt": "b.jpg"} | settings
    assert [sample.split for sample in read_dataset(write_files(tmp_path, files)).samples] == ["train", "val"]


def test_a_coco_file_without_annotations_does_not_make_its_images_clean(tmp_path):
    unlabelled = {key: value for key, value in build_coco([], {1: "b.jpg"}).items() if key != "annotations"}
    files = {"a.jpg": None, "b.jpg": None, "train.json": build_coco([{"bbox": COCO_A}]), "test.json": unlabelled}
    dataset = read_dataset(write_files(tmp_path, files))
    assert (list_boxes(dataset), dataset.issues["unlabelled"]) == ({"a.jpg": [CRACK_A]}, ["b.jpg"])


@pytest.mark.parametrize("has_boxes", [False, True])
def test_each_directory_of_masks_has_its_own_class_list(tmp_path, has_boxes):
    files = {}
    for day, names, value in (("day1", "Crack\nSpallation", 1), ("day2", "Spallation\nCrack", 2)):
        files |= {
            f"{day}/images/{day}.jpg": None,
            f"{day}/masks/{day}.png": draw_boxes((A, value)),
            f"{day}/classes.txt": names,
        }
        files |= {f"{day}/labels/{day}.txt": f"{value - 1} {YOLO_A}"} if has_boxes else {}
    dataset = read_dataset(write_files(tmp_path, files))
    assert list(list_boxes(dataset).values()) == [[CRACK_A]] * 2
    assert [render_class(sample, 0).sum() for sample in dataset.samples] == [60 * 30] * 2


def test_findings_in_a_workbook(tmp_path):
    data = write_files(tmp_path / "data", {"7.jpg": None, "7.txt": f"0 {YOLO_A}", "obj.names": "Crack"})
    rows = ["Findings"], ["Image", "Label", "Score", "x1", "y1", "x2", "y2"], [7, "Crack", 0.875, *A]
    assert api.evaluate(data, detections=write_sheet(tmp_path / "findings.xlsx", *rows)).scores.map == 1


def test_cells_in_a_workbook(tmp_path):
    rows = ["image", "x1", "y1", "x2", "y2", "cracked"], ["a.jpg", *A, True], ["a.jpg", *B, 0]
    write_sheet(tmp_path / "cells.xlsx", *rows)
    assert read_boxes(tmp_path, {"a.jpg": None}) == {"a.jpg": [CRACK_A, (B, [])]}


def test_a_sheet_with_a_distant_cell_is_refused(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(CodebrimError, match="limit of 10,000,000 cells"):
        read_table(tmp_path / "a.xlsx", {"image": ()})
