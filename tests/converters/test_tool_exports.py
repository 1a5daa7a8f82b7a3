"""What CVAT, LabelMe, Label Studio and Ultralytics export, and what they import."""

import base64
import json

import numpy as np
import pytest
from builders import format_annotation_xml, list_boxes, write_image
from label_cases import (
    COCO_A,
    COCO_B,
    CRACK_A,
    NAMES,
    NAMES_TEXT,
    POLYGON_A,
    POLYGON_B,
    SIZE,
    SPALLATION_B,
    YOLO_A,
    YOLO_B,
    A,
    B,
    build_coco,
    draw_boxes,
    read_boxes,
    render_class,
    write_files,
)
from pycocotools import mask as coco_mask

from codebrim_tools import api
from codebrim_tools.converters.prelabels import generate_prelabel_files
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.imaging.image_io import encode_png


def encode_rle(pixels):
    rle = coco_mask.encode(np.asfortranarray(pixels))
    return rle | {"counts": rle["counts"].decode()}


def list_runs(pixels):
    return np.diff([0, *np.flatnonzero(np.diff(pixels.T.ravel(), prepend=0)), pixels.size]).tolist()


def build_task(results, image="/data/upload/1/1a2b3c4d-a.jpg", size=SIZE):
    entries = [{"original_width": size[0], "original_height": size[1], "value": value} for value in results]
    return {"data": {"image": image}, "annotations": [{"result": entries}]}


def test_normalized_coco_boxes_are_refused(tmp_path, run_failing_command):
    document = build_coco([{"bbox": [0.1, 0.1, 0.3, 0.3]}, {"category_id": 2, "bbox": [0.6, 0.5, 0.3, 0.4]}])
    write_files(tmp_path / "in", {"a.jpg": None, "a.json": document})
    assert "normalized" in run_failing_command("convert", tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("format", ["coco", "cvat", "voc", "rolabelimg", "label-studio"])
def test_a_rotated_rectangle_gives_its_bounds(tmp_path, format):
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
    rotated = "<robndbox><cx>500</cx><cy>250</cy><w>300</w><h>100</h><angle>1.570796</angle></robndbox>"
    attributes = {"occluded": False, "rotation": 90.0}
    files = {
        "coco": {
            "x.json": build_coco(
                [{"bbox": [350, 200, 300, 100], "segmentation": [], "attributes": attributes}], size=(1000, 500)
            )
        },
        "cvat": {
            "x.xml": '<annotations><image name="a.jpg" width="1000" height="500">'
            '<box label="Crack" xtl="350" ytl="200" xbr="650" ybr="300" rotation="90"/></image></annotations>'
        },
        "voc": {
            "a.xml": format_annotation_xml([((351, 201, 650, 300), ["Crack"])], (1000, 500), voc=True).replace(
                "</object>", rotation
            )
        },
        "rolabelimg": {"a.xml": f"<annotation><object><name>Crack</name>{rotated}</object></annotation>"},
        "label-studio": {  # its pivot is the corner x, y
            "x.json": [
                build_task(
                    [{"x": 55, "y": 20, "width": 30, "height": 20, "rotation": 90, "labels": ["Crack"]}],
                    size=(1000, 500),
                )
            ]
        },
    }
    write_image(tmp_path / "a.jpg", (1000, 500))
    assert read_boxes(tmp_path, files[format]) == {"a.jpg": [((450, 100, 550, 400), ["Crack"])]}


@pytest.mark.parametrize(("extra", "is_crowd"), [({"attributes": {"occluded": False}}, False), ({}, True)])
def test_cvats_masks_are_not_crowds(tmp_path, extra, is_crowd):
    pixels = draw_boxes((A, 1))
    annotation = {"bbox": COCO_A, "segmentation": {"size": [100, 200], "counts": list_runs(pixels)}, "iscrowd": 1}
    document = build_coco([annotation | extra, {"category_id": 2, "bbox": COCO_B}])
    (sample,) = read_dataset(write_files(tmp_path, {"a.jpg": None, "a.json": document})).samples
    assert sample.annotations.crowd.tolist() == [is_crowd, False]
    assert np.array_equal(render_class(sample, 0), pixels)


def test_a_coco_box_that_is_absent_or_empty_comes_from_the_segmentation(tmp_path):
    polygon = {"category_id": 2, "bbox": [0, 0, 0, 0], "segmentation": [[120, 50, 180, 60, 150, 90]]}
    document = build_coco([{"iscrowd": 0, "segmentation": encode_rle(draw_boxes((A, 1)))}, polygon])
    assert read_boxes(tmp_path, {"a.jpg": None, "a.json": document}) == {"a.jpg": [CRACK_A, SPALLATION_B]}


@pytest.mark.parametrize("counts", [[5, 5], [-1, 20001], "", "0Ph"])
def test_runs_that_do_not_fill_the_image_are_refused(tmp_path, counts):
    document = build_coco([{"bbox": COCO_A, "segmentation": {"size": [100, 200], "counts": counts}}])
    with pytest.raises(api.CodebrimError, match=r"a\.json: .*run lengths"):
        read_boxes(tmp_path, {"a.jpg": None, "a.json": document})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_coco_export_keeps_holes_and_has_what_cvat_requires(tmp_path):
    pixels = draw_boxes((B, 1), ((130, 60, 170, 80), 0))
    document = build_coco([{"bbox": COCO_A}, {"category_id": 2, "bbox": COCO_B, "segmentation": encode_rle(pixels)}])
    api.convert(write_files(tmp_path / "in", {"a.jpg": None, "a.json": document}), tmp_path / "out", to="coco")
    box, mask = json.loads((tmp_path / "out/annotations/instances_train.json").read_text())["annotations"]
    assert (box["category_id"], box["segmentation"], mask["category_id"], mask["area"]) == (1, [], 2, 1600)
    assert np.array_equal(coco_mask.decode(mask["segmentation"]), pixels)


def test_prelabels_for_cvat_and_label_studio(tmp_path):
    document = build_coco([{"bbox": COCO_A}, {"category_id": 2, "segmentation": encode_rle(draw_boxes((B, 1)))}])
    samples = read_dataset(write_files(tmp_path, {"a.jpg": None, "a.json": document})).samples
    files = dict(generate_prelabel_files(samples, NAMES))
    assert [item["segmentation"] for item in json.loads(files["coco.json"])["annotations"]] == [
        [],
        encode_rle(draw_boxes((B, 1))),
    ]
    (task,) = json.loads(files["label-studio.json"])
    results = task["predictions"][0]["result"]
    assert task["data"]["image"].endswith("a.jpg")
    assert [result["type"] for result in results] == ["rectanglelabels"] * 2
    assert results[0]["value"] == {
        "x": 10,
        "y": 10,
        "width": 30,
        "height": 30,
        "rotation": 0,
        "rectanglelabels": ["Crack"],
    }
    assert [len(row.split()) for row in files["yolo-seg/labels/a.txt"].splitlines()] == [9, 9]


@pytest.mark.parametrize(
    ("shape", "expected", "has_mask"),
    [
        ({"shape_type": "rectangle", "points": [[80, 40], [20, 10]]}, A, False),
        ({"shape_type": "polygon", "points": POLYGON_A}, A, True),
        ({"shape_type": "linestrip", "points": POLYGON_A}, A, True),
        ({"shape_type": "line", "points": [[20, 10], [80, 10]]}, (20, 10, 80, 11), True),
        ({"shape_type": "circle", "points": [[50, 50], [56, 58]]}, (40, 40, 60, 60), True),
        (
            {
                "shape_type": "mask",
                "points": [[20, 10], [79, 39]],
                "mask": base64.b64encode(encode_png(np.ones((30, 60), np.uint8))).decode(),
            },
            A,
            True,
        ),
    ],
)
def test_labelme(tmp_path, shape, expected, has_mask):
    shapes = [{"label": "Crack"} | shape, {"label": "Spallation", "shape_type": "polygon", "points": POLYGON_B}]
    document = {"imagePath": "a.jpg", "imageWidth": 200, "imageHeight": 100, "imageData": None, "shapes": shapes}
    write_files(tmp_path, {"a.jpg": None, "a.json": document})
    for data in (tmp_path, tmp_path / "a.json"):
        dataset = read_dataset(data)
        assert list_boxes(dataset) == {"a.jpg": [(expected, ["Crack"]), SPALLATION_B]}
        assert render_class(dataset.samples[0], 0).any() == has_mask


def test_dacl10k(tmp_path):
    for split, stem, label, points in (("train", "a", "Crack", POLYGON_A), ("validation", "b", "Rust", POLYGON_B)):
        shapes = [{"label": label, "shape_type": "polygon", "points": points}]
        document = {"imageName": f"{stem}.jpg", "imageWidth": 200, "imageHeight": 100, "split": split, "shapes": shapes}
        write_files(tmp_path, {f"images/{split}/{stem}.jpg": None, f"annotations/{split}/{stem}.json": document})
    dataset = read_dataset(tmp_path)
    assert list_boxes(dataset) == {"a.jpg": [CRACK_A], "b.jpg": [(B, ["Rust"])]}
    assert [sample.split for sample in dataset.samples] == ["train", "val"]
    write_files(tmp_path, {"annotations/train/a.json": ""})
    with pytest.raises(api.CodebrimError, match=r"a\.json"):
        read_dataset(tmp_path)


def test_cvat_for_images(tmp_path):
    labels = "".join(f"<label><name>{name}</name></label>" for name in NAMES)
    document = (
        f'<?xml version="1.0"?>\n<annotations><meta><task><labels>{labels}</labels></task></meta>'
        '<image id="0" name="a.jpg" width="200" height="100"><box label="Crack" xtl="20" ytl="10" xbr="80" ybr="40"/>'
        '<polygon label="Spallation" points="120,50;180,60;150,90"/><tag label="Crack"/>'
        '<mask label="ExposedBars" rle="0, 200" left="100" top="10" width="20" height="10"/></image></annotations>'
    )
    write_files(tmp_path, {"images/a.jpg": None, "annotations.xml": document})
    for data in (tmp_path, tmp_path / "annotations.xml"):
        dataset = read_dataset(data)
        assert list_boxes(dataset) == {"a.jpg": [CRACK_A, ((100, 10, 120, 20), ["ExposedBars"]), SPALLATION_B]}
        assert (dataset.classes, len(dataset.issues["unsupported_shape"])) == (NAMES, 1)
        assert np.array_equal(render_class(dataset.samples[0], 2), draw_boxes(((100, 10, 120, 20), 1)))


@pytest.mark.parametrize("name", ["1a2b3c4d-a.jpg", "a.jpg"])
def test_label_studio(tmp_path, name):
    rectangle = {"x": 10, "y": 10, "width": 30, "height": 30, "rotation": 0, "rectanglelabels": ["Crack"]}
    task = build_task([rectangle, {"points": [[60, 50], [90, 60], [75, 90]], "polygonlabels": ["Spallation"]}])
    task["annotations"].append({"result": [], "was_cancelled": True})
    unlabelled = {"data": {"image": "b.jpg"}, "annotations": [], "predictions": task["annotations"]}
    files = {f"images/{name}": None, "images/b.jpg": None, "project.json": [task, unlabelled]}
    assert read_boxes(tmp_path, files) == {name: [CRACK_A, SPALLATION_B]}


def test_keypoints_are_not_a_polygon(tmp_path):
    files = {"a.jpg": None, "a.txt": f"0 {YOLO_A} 0.15 0.2 0.35 0.3", "data.yaml": "names: [Crack]\nkpt_shape: [2, 2]"}
    assert read_boxes(tmp_path, files) == {"a.jpg": [CRACK_A]}


def test_yolo_polygons_and_oriented_boxes_keep_their_masks(tmp_path):
    files = {"a.jpg": None, "a.txt": "0 0.25 0.1 0.4 0.25 0.25 0.4 0.1 0.25", "obj.names": NAMES_TEXT}
    dataset = read_dataset(write_files(tmp_path, files))
    assert list_boxes(dataset) == {"a.jpg": [CRACK_A]}
    assert render_class(dataset.samples[0], 0).sum() == pytest.approx(60 * 30 / 2, rel=0.1)


def test_a_blank_line_among_class_names_is_refused(tmp_path):
    files = {"a.jpg": None, "a.txt": f"0 {YOLO_A}\n2 {YOLO_B}", "obj.names": "Crack\n\nSpallation\nExposedBars\n"}
    with pytest.raises(api.CodebrimError, match=r"obj\.names, line 2: a blank line"):
        read_boxes(tmp_path, files)


def test_each_directory_has_its_own_class_list(tmp_path):
    files = {"day1/classes.txt": "Crack\nSpallation", "day1/a.jpg": None, "day1/a.txt": f"0 {YOLO_A}\n1 {YOLO_B}"}
    files |= {"day2/classes.txt": "Spallation\nCrack", "day2/b.jpg": None, "day2/b.txt": f"1 {YOLO_A}\n0 {YOLO_B}"}
    assert read_boxes(tmp_path, files) == {"a.jpg": [CRACK_A, SPALLATION_B], "b.jpg": [CRACK_A, SPALLATION_B]}


def test_yolo_labels_beside_their_labelme_source_are_read(tmp_path):
    files = {"a.jpg": None, "a.txt": f"0 {YOLO_A}", "obj.names": NAMES_TEXT, "a.json": {"shapes": []}}
    assert read_boxes(tmp_path, files) == {"a.jpg": [CRACK_A]}
    assert list_boxes(read_dataset(tmp_path, api.ReadOptions("yolo"))) == {"a.jpg": [CRACK_A]}
