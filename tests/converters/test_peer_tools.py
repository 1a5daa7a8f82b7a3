"""Exchanging labels with Datumaro, which is CVAT's library, and with label-studio-sdk. Skipped without them."""

import json

import numpy as np
import pytest
from builders import list_boxes
from label_cases import CRACK_A, NAMES, SIZE, SPALLATION_B, A, B, draw_boxes, render_class, write_files

from codebrim_tools import api
from codebrim_tools.converters.prelabels import generate_prelabel_files
from codebrim_tools.converters.read import read_dataset

RING = draw_boxes((B, 1), ((130, 60, 170, 80), 0))


@pytest.fixture
def datumaro():
    return pytest.importorskip("datumaro")


@pytest.fixture
def masks(tmp_path):
    files = {"images/a.jpg": None, "masks/Crack/a.png": draw_boxes((A, 255)), "masks/Spallation/a.png": RING * 255}
    return write_files(tmp_path / "in", files)


@pytest.mark.parametrize(("to", "format"), [("coco", "coco_instances"), ("voc", "voc_detection"), ("yolo", "yolo")])
def test_datumaro_imports_our_export(tmp_path, datumaro, masks, to, format):
    api.convert(masks, tmp_path / "out", to=to)
    dataset = datumaro.Dataset.import_from(str(tmp_path / "out"), format)
    (item,), labels = dataset.get_subset("train"), dataset.categories()[datumaro.AnnotationType.label]
    shapes = {labels[shape.label].name: shape for shape in item.annotations if to != "coco" or hasattr(shape, "image")}
    assert shapes.keys() == {"Crack", "Spallation"}
    if to == "coco":
        assert np.array_equal(shapes["Spallation"].image, RING)
    else:  # it takes VOC's 1-based corner as 0-based
        assert shapes["Spallation"].points == pytest.approx(B, abs=1 if to == "voc" else 1e-3)


@pytest.mark.parametrize("format", ["coco_instances", "cvat", "voc_segmentation", "yolo", "yolo_ultralytics"])
def test_we_read_datumaros_export(tmp_path, datumaro, format):
    shapes = [datumaro.Mask(draw_boxes((A, 1)), label=0), datumaro.Mask(RING, label=1)]
    if is_yolo := format.startswith("yolo"):
        shapes = [datumaro.Bbox(20, 10, 60, 30, label=0), datumaro.Bbox(120, 50, 60, 40, label=1)]
    for shape in shapes:
        shape.attributes["occluded"] = False
    image = datumaro.Image.from_numpy(np.zeros((*SIZE[::-1], 3), np.uint8), ext=".jpg")
    items = [
        datumaro.DatasetItem(split[0], subset=split, media=image, annotations=shapes) for split in ("train", "val")
    ]
    datumaro.Dataset.from_iterable(items, categories=list(NAMES)).export(str(tmp_path), format, save_media=True)
    dataset = read_dataset(tmp_path)
    assert list_boxes(dataset.select_split("val")) == {"v.jpg": [CRACK_A, SPALLATION_B]}
    assert is_yolo or np.array_equal(render_class(dataset.samples[0], dataset.classes.index("Spallation")), RING)


def test_label_studio_validates_our_tasks(tmp_path, masks):
    interface_type = pytest.importorskip("label_studio_sdk.label_interface").LabelInterface
    api.convert(masks, tmp_path / "out", to="label-studio")
    interface = interface_type((tmp_path / "out/label-studio.xml").read_text())
    interface.validate()
    (task,) = json.loads((tmp_path / "out/label-studio.json").read_text())
    assert interface.validate_task({"data": task["data"]}) and interface.validate_annotation(task["annotations"][0])
    dataset = read_dataset(masks)
    (task,) = json.loads(dict(generate_prelabel_files(dataset.samples, dataset.classes))["label-studio.json"])
    assert interface.validate_prediction(task["predictions"][0])


def test_we_read_label_studios_brush(tmp_path):
    rle = pytest.importorskip("label_studio_sdk.converter.brush").mask2rle(RING * 255)
    result = {"original_width": 200, "original_height": 100, "value": {"rle": rle, "brushlabels": ["Spallation"]}}
    tasks = [{"data": {"image": "a.jpg"}, "annotations": [{"result": [result]}]}]
    (sample,) = read_dataset(write_files(tmp_path, {"a.jpg": None, "project.json": tasks})).samples
    assert np.array_equal(render_class(sample, 0), RING)
