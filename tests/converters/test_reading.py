"""Label files with the irregularities of real exports."""

import json
import os
import subprocess
import sys

import pytest
from builders import (
    CLASSES,
    format_annotation_xml,
    list_boxes,
    write_coco_file,
    write_image,
    write_labelled_image,
    write_text,
)

from codebrim_tools.api import CodebrimError, ReadOptions
from codebrim_tools.converters.read import read_dataset

FULL_IMAGE_BOX = [((0, 0, 100, 50), ["Crack"])]


def count_issues(dataset):
    return {kind: len(entries) for kind, entries in dataset.issues.list_entries().items()}


def test_background_and_unflagged_boxes_are_counted_and_give_no_row(tmp_path):
    objects = [((1, 1, 9, 9), ["Background"]), ((1, 1, 9, 9), ["Background", "Crack"]), ((2, 2, 9, 9), [])]
    dataset = read_dataset(write_labelled_image(tmp_path, objects=objects))
    assert list_boxes(dataset) == {"a.jpg": []}
    assert count_issues(dataset) == {"background": 2, "no_class": 1}
    assert dataset.classes == CLASSES


def test_an_image_without_labels_is_skipped_unless_negatives(tmp_path):
    write_labelled_image(tmp_path)
    write_image(tmp_path / "images/b.jpg")
    write_image(tmp_path / "masks/a.png")
    assert count_issues(read_dataset(tmp_path)) == {"unlabelled": 1}
    assert list_boxes(read_dataset(tmp_path, ReadOptions(negatives=True))) == {"a.jpg": FULL_IMAGE_BOX, "b.jpg": []}


@pytest.mark.parametrize(
    ("tag", "expected", "issue_kind"),
    [
        (None, (10, 10, 40, 20), "size_missing"),
        ((0, 0), (10, 10, 40, 20), "size_missing"),
        ((200, 100), (5, 5, 20, 10), "size_scaled"),
        ((80, 60), (10, 10, 40, 20), "size_wrong"),
    ],
)
def test_size_tag(tmp_path, tag, expected, issue_kind):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "a.xml", format_annotation_xml([((11, 11, 40, 20), ["Crack"])], tag))
    dataset = read_dataset(tmp_path)
    assert list_boxes(dataset) == {"a.jpg": [(expected, ["Crack"])]}
    assert count_issues(dataset) == {issue_kind: 1}


@pytest.mark.parametrize(
    ("corners", "expected", "issues"),
    [
        ((45.7, 1, 60, 10), [(44.7, 0, 60, 10)], {}),
        ((60, 10, 41, 1), [(40, 0, 60, 10)], {"swapped": 1}),
        ((91, 41, 102, 52), [(90, 40, 100, 50)], {"clipped": 1}),
        ((101, 1, 110, 10), [], {"no_area": 1}),
    ],
)
def test_corners_are_repaired_and_counted(tmp_path, corners, expected, issues):
    dataset = read_dataset(write_labelled_image(tmp_path, objects=[(corners, ["Crack"])]))
    assert [box for box, _ in list_boxes(dataset)["a.jpg"]] == expected
    assert count_issues(dataset) == issues


@pytest.mark.parametrize("name", ["a.JPG", "a.jpeg", "a.Jpg", "a.tif", "a.png", "pier.2.jpg"])
@pytest.mark.parametrize("filename", ["a", "other.jpg", ""])
def test_pairing_uses_the_xml_stem(tmp_path, name, filename):
    write_image(tmp_path / "images" / name)
    write_image(tmp_path / "images/other.jpg")
    write_text(
        tmp_path / "annotations" / f"{name.rpartition('.')[0]}.xml",
        format_annotation_xml([((1, 1, 100, 50), ["Crack"])], filename=filename),
    )
    assert list_boxes(read_dataset(tmp_path)) == {name: FULL_IMAGE_BOX}


def test_filename_is_the_fallback(tmp_path):
    write_image(tmp_path / "IMG 7.jpg")
    write_text(
        tmp_path / "export-1.xml",
        format_annotation_xml([((1, 1, 100, 50), ["Crack"])], filename="C:\\images\\IMG 7.JPG"),
    )
    assert list_boxes(read_dataset(tmp_path)) == {"IMG 7.jpg": FULL_IMAGE_BOX}


def test_labels_of_a_missing_image_are_not_paired_with_another_of_its_name(tmp_path):
    write_labelled_image(tmp_path / "bridge")
    write_text(tmp_path / "tunnel/annotations/a.xml", format_annotation_xml([((1, 1, 9, 9), ["Spallation"])]))
    dataset = read_dataset(tmp_path)
    assert list_boxes(dataset) == {"a.jpg": FULL_IMAGE_BOX}
    assert count_issues(dataset) == {"missing_photo": 1}


def test_system_files_are_ignored(tmp_path):
    write_labelled_image(tmp_path)
    for name in ("annotations/._a.xml", "__MACOSX/images/a.jpg", "images/Thumbs.db", ".DS_Store", "images/._a.jpg"):
        write_text(tmp_path / name, "\0\5litter")
    dataset = read_dataset(tmp_path)
    assert (list_boxes(dataset), count_issues(dataset)) == ({"a.jpg": FULL_IMAGE_BOX}, {})


@pytest.mark.parametrize(("encoding", "declared"), [("utf-8-sig", None), ("utf-16", "UTF-16"), ("gbk", "GBK")])
def test_xml_encodings(tmp_path, encoding, declared):
    write_image(tmp_path / "a.jpg")
    prolog = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
    write_text(tmp_path / "a.xml", prolog + format_annotation_xml([((1, 1, 100, 50), ["裂缝"])], voc=True), encoding)
    assert list_boxes(read_dataset(tmp_path)) == {"a.jpg": [((0, 0, 100, 50), ["裂缝"])]}


def test_chinese_names_under_the_c_locale(tmp_path):
    write_labelled_image(tmp_path / "in", "桥", [((1, 1, 100, 50), ["裂缝"])], voc=True)
    command = [sys.executable, "-m", "codebrim_tools", "convert", tmp_path / "in", tmp_path / "out"]
    subprocess.run(command, env=os.environ | {"LANG": "C", "LC_ALL": "C"}, check=True)
    assert (tmp_path / "out/obj.names").read_text("utf-8") == "裂缝\n"
    assert (tmp_path / "out/train/桥.txt").exists()


def test_entities_are_not_resolved(tmp_path):
    secret = write_text(tmp_path / "secret", "hunter2")
    write_image(tmp_path / "in/a.jpg")
    doctype = f'<!DOCTYPE annotation [<!ENTITY x SYSTEM "file://{secret}">]>'
    write_text(tmp_path / "in/a.xml", doctype + format_annotation_xml([((1, 1, 9, 9), ["a&x;"])], voc=True))
    assert read_dataset(tmp_path / "in").classes == ("a",)


def write_yolo_dataset(root, rows):
    write_image(root / "a.jpg")
    write_text(root / "obj.names", "Crack\r\nSpall\r\n\r\n")
    write_text(root / "a.txt", rows)
    return root


@pytest.mark.parametrize(
    "rows",
    [
        "1 0.5 0.5 0.2 0.4",
        "\ufeff1\t0.5  0.5 0.2 0.4 \r\n\r\n",
        "1.0 5e-1 .5 0.2 0.4\n",
        "1 0.4 0.3 0.6 0.3 0.6 0.7 0.45 0.6\n",
        "1 0.5 0.5 0.2 0.4 0.93\n",
    ],
)
def test_yolo_text(tmp_path, rows):
    assert list_boxes(read_dataset(write_yolo_dataset(tmp_path, rows))) == {"a.jpg": [((40, 15, 60, 35), ["Spall"])]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1 50 25 20 20", "pixels"),
        ("2 .5 .5 .2 .2", "class 2"),
        ("-1 .5 .5 .2 .2", "class -1"),
        ("Crack .5 .5 .2 .2", "not a class number"),
        ("0 .5 .5 .2", "4 columns"),
        ("0 nan .5 .2 .2", "not a class number"),
    ],
)
def test_bad_yolo_text_names_file_and_line(tmp_path, row, cause):
    with pytest.raises(CodebrimError, match=rf"a\.txt, line 3: .*{cause}"):
        read_dataset(write_yolo_dataset(tmp_path, f"0 .5 .5 .2 .2\n\n{row}\n"))


@pytest.mark.parametrize(
    ("images", "labels", "files"),
    [
        (
            "images/{}",
            "labels/{}",
            {"data.yaml": "path: /gone\ntrain: images/train\nval: images/valid\nnames:\n  0: no\n"},
        ),
        ("{}/images", "{}/labels", {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: ['no']\n"}),
        (
            "obj/{}x",
            "obj/{}x",
            {
                "obj.data": "classes = 1\ntrain = data/a.txt\nvalid = data/b.txt\nnames = data/obj.names\n",
                "obj.names": "no\n",
                "a.txt": "C:\\darknet\\data\\obj\\trainx\\1.jpg\r\n",
                "b.txt": "/content/data/obj/validx/1.jpg\n",
            },
        ),
    ],
)
def test_yolo_layouts(tmp_path, images, labels, files):
    for split, width in (("train", 0.2), ("valid", 0.4)):
        write_image(tmp_path / images.format(split) / "1.jpg")
        write_text(tmp_path / labels.format(split) / "1.txt", f"0 .5 .5 {width} 1")
    for name, content in (files | {"README.roboflow.txt": "Exported by hand"}).items():
        write_text(tmp_path / name, content)
    for data in (tmp_path, tmp_path / next(iter(files))):
        dataset = read_dataset(data)
        assert dataset.classes == ("no",)
        assert {s.split: s.annotations.xyxy.round().tolist() for s in dataset.samples} == {
            "train": [[40, 0, 60, 50]],
            "val": [[30, 0, 70, 50]],
        }


@pytest.mark.parametrize("ids", [(0, 1, 3), (7, 2, 90)])
def test_coco_category_ids_keep_their_names(tmp_path, ids):
    write_image(tmp_path / "a.jpg")
    annotations = [(1, index, [10 * position, 0, 5, 5]) for position, index in enumerate(ids)]
    write_coco_file(tmp_path / "a.json", [("a.jpg", 100, 50)], annotations, dict(zip(ids, "xyz", strict=True)))
    assert [labels for _, labels in list_boxes(read_dataset(tmp_path))["a.jpg"]] == [["x"], ["y"], ["z"]]


def test_roboflows_coco_has_split_directories_and_a_parent_category(tmp_path):
    for split in ("train", "valid"):
        write_image(tmp_path / split / "a.jpg")
        path = write_coco_file(
            tmp_path / split / "_annotations.coco.json", [("a.jpg", 100, 50)], [(1, 1, [0, 0, 5, 5])], {}
        )
        categories = [
            {"id": 0, "name": "walls", "supercategory": "none"},
            {"id": 1, "name": "crack", "supercategory": "walls"},
        ]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"categories": categories}))
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ("crack",)
    assert [(s.name, s.split) for s in dataset.samples] == [("train/a.jpg", "train"), ("valid/a.jpg", "val")]


def test_cvats_voc_has_a_label_map_and_named_subsets(tmp_path):
    for stem in "ab":
        write_image(tmp_path / f"JPEGImages/{stem}.jpg")
        write_text(tmp_path / f"Annotations/{stem}.xml", format_annotation_xml([((1, 1, 9, 9), ["crack"])], voc=True))
    write_text(
        tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nspall:1,2,3::\ncrack:4,5,6::\n"
    )
    write_text(tmp_path / "ImageSets/Main/Train.txt", "a\n")
    write_text(tmp_path / "ImageSets/Main/Validation.txt", "b\n")
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, [s.split for s in dataset.samples]) == (("spall", "crack"), ["train", "val"])


def test_a_directory_with_two_formats_is_ambiguous(tmp_path):
    write_yolo_dataset(tmp_path, "1 .5 .5 1 1")
    write_text(tmp_path / "a.xml", format_annotation_xml([((1, 1, 100, 50), ["Crack"])]))
    with pytest.raises(CodebrimError, match=r"several formats.*--from"):
        read_dataset(tmp_path)
    assert list_boxes(read_dataset(tmp_path, ReadOptions("codebrim"))) == {"a.jpg": FULL_IMAGE_BOX}


def test_classes_are_selected_renamed_merged_and_ordered(tmp_path):
    objects = [
        ((1, 1, 9, 9), ["Crack"]),
        ((11, 1, 19, 9), ["Spallation", "ExposedBars"]),
        ((21, 1, 29, 9), ["Efflorescence"]),
    ]
    write_labelled_image(tmp_path, objects=objects)
    dataset = read_dataset(tmp_path, ReadOptions(classes="Damage=Spallation+ExposedBars, Crack"))
    assert dataset.classes == ("Damage", "Crack")
    assert list_boxes(dataset)["a.jpg"] == [((0, 0, 9, 9), ["Crack"]), ((10, 0, 19, 9), ["Damage"])]
    assert count_issues(dataset) == {"unselected": 1}
    with pytest.raises(CodebrimError, match="`crak` is not one of Crack"):
        read_dataset(tmp_path, ReadOptions(classes="crak"))


def test_limits(tmp_path):
    write_labelled_image(tmp_path / "xml")
    with (tmp_path / "xml/annotations/a.xml").open("ab") as file:
        file.truncate(50_000_001)
    with pytest.raises(CodebrimError, match="limit of 50 MB"):
        read_dataset(tmp_path / "xml")
    write_text(tmp_path / "xml/annotations/a.xml", "<annotation>" + "<object/>" * 100_001 + "</annotation>")
    write_yolo_dataset(tmp_path / "yolo", "0 .5 .5 .1 .1\n" * 100_001)
    write_coco_file(tmp_path / "coco/a.json", [("a.jpg", 9, 9)], [(1, 1, [0, 0, 1, 1])] * 100_001, {1: "x"})
    for directory in ("xml", "yolo", "coco"):
        with pytest.raises(CodebrimError, match="limit of 100,000 boxes"):
            read_dataset(tmp_path / directory)


def test_concrete3(shared_data):
    dataset = read_dataset(shared_data / "concrete3", ReadOptions(negatives=True))
    images, labels = dataset.count_by_split()
    assert images == {"train": 1142, "val": 173, "test": 194}
    assert labels["ExposedBars"] == {"train": 2450 - len(dataset.issues["duplicate_box"]), "val": 328, "test": 305}
    assert labels["Crack"] == {"train": 386, "val": 74, "test": 104}


def test_a_data_yaml_outside_the_dataset_selects_only_its_listed_images(tmp_path):
    for directory in ("walls/{}/train", "walls/{}/val", "walls/old/{}/train", "walls/old/{}/test"):
        write_image(tmp_path / directory.format("images") / "1.jpg")
        write_text(tmp_path / directory.format("labels") / "1.txt", "0 .5 .5 1 1")
    settings = write_text(
        tmp_path / "cfg/my.yaml", "path: ../walls\ntrain: images/train\nval: images/val\nnames: [crack]"
    )
    assert [sample.name for sample in read_dataset(settings).samples] == ["images/train/1.jpg", "images/val/1.jpg"]


@pytest.mark.parametrize("name", ["", "two\nlines"])
def test_a_class_name_that_no_names_file_could_hold(tmp_path, name):
    write_image(tmp_path / "a.jpg")
    write_coco_file(tmp_path / "a.json", [("a.jpg", 100, 50)], [(1, 1, [0, 0, 5, 5])], {1: name})
    with pytest.raises(CodebrimError, match="rename it"):
        read_dataset(tmp_path)


def test_an_emptied_coco_split_is_an_error(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_coco_file(tmp_path / "instances_train.json", [("a.jpg", 100, 50)], [(1, 1, [0, 0, 5, 5])], {1: "x"})
    write_text(tmp_path / "instances_val.json", "")
    with pytest.raises(CodebrimError, match="instances_val"):
        read_dataset(tmp_path)
