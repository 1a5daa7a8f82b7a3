"""For each parser of the toolkit: valid input files, and the call that reads them. fuzz.py mutates the files."""

import base64
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xlsxwriter
from PIL import Image, TiffImagePlugin

from codebrim_tools.converters import coco, yolo_segmentation
from codebrim_tools.converters.alignment import align_results
from codebrim_tools.converters.patches import read_patches
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.converters.results import read_results
from codebrim_tools.darknet_cfg.architectures import generate_cfg
from codebrim_tools.darknet_cfg.graph import build_graph
from codebrim_tools.darknet_cfg.hyperparameters import read_hyperparameters
from codebrim_tools.darknet_cfg.model import read_cfg, read_model
from codebrim_tools.darknet_cfg.text import format_cfg
from codebrim_tools.imaging import exif, mosaic
from codebrim_tools.imaging.image_io import read_image
from codebrim_tools.measurement.metadata_scale import read_embedded_scale
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.survey.elements import read_assignments, read_elements
from codebrim_tools.survey.scales import read_scale_table
from codebrim_tools.training.darknet.log import TrainingLog


class Target(NamedTuple):
    read: Callable[[Path], object]  # takes the directory of the files
    mutated_files: dict[str, Any]  # bytes, text, or a value that is stored as JSON
    fixed_files: dict[str, Any]


class _SurveyImage(NamedTuple):
    name: str
    digest: str
    size: tuple[int, int] = (200, 100)


def _encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def _build_mask(value: Any, mode: str = "L") -> Image.Image:
    image = Image.new(mode, (200, 100))
    image.paste(value, (20, 10, 80, 40))
    return image


def _build_zip(files: dict[str, Any]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _build_xlsx(table: str) -> bytes:
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"strings_to_numbers": True}) as workbook:
        sheet = workbook.add_worksheet()
        for index, line in enumerate(table.splitlines()):
            sheet.write_row(index, 0, line.split(","))
    return buffer.getvalue()


def _build_camera_images() -> dict[str, bytes]:
    tags = Image.Exif()
    tags.update({0x0112: 6, 0x010F: "DJI", 0x8769: {0x9003: "2024:01:02 03:04:05", 0x920A: 8.8, 0xA405: 24}})
    tags[0x8825] = {1: "S", 2: (12.0, 20.25, 0.0), 3: "W", 4: (23.0, 27.75, 0.0), 6: 123.5}
    xmp = b'<d drone-dji:GpsLatitude="-12.3" exif:GPSLongitude="23,27.75W" drone-dji:LRFTargetDistance="5.2"/>'
    geotiff = TiffImagePlugin.ImageFileDirectory_v2()
    geotiff.update({33550: (0.001, 0.001, 0.0), 33922: (0.0, 0.0, 0.0, 5e5, 1e3, 0.0)})
    geotiff[34735] = (1, 1, 0, 3, 1024, 0, 1, 1, 3072, 0, 1, 32632, 3076, 0, 1, 9001)
    image = Image.new("RGB", (8, 6), "gray")
    return {
        "a.jpg": _encode_image(image, "JPEG", exif=tags, xmp=xmp),
        "a.png": _encode_image(image, "PNG", exif=tags),
        "a.tif": _encode_image(image, "TIFF", tiffinfo=geotiff),
    }


def _convert_labels(path: Path) -> object:
    """Reading alone leaves masks undecoded, so the labels are also encoded as COCO and as polygons."""
    dataset = read_dataset(path)
    coco.build_document(dict(enumerate(dataset.samples)), dataset.classes, {})
    list(map(yolo_segmentation.format_label_text, dataset.samples))
    rows = [(s.name, s.split, s.annotations.xyxy.round(2).tolist(), s.annotations.labels) for s in dataset.samples]
    return dataset.classes, rows, list(dataset.issues.list_entries())


def _read_detections(directory: Path) -> object:
    dataset, path = read_dataset(directory / "data"), directory / "results"
    rows = align_results(read_results(path, dataset.classes), dataset, dataset, path)
    return rows.image, rows.label, rows.xyxy.round(2), rows.score


def _read_metadata(directory: Path) -> object:
    results = []
    for path in sorted(directory.iterdir()):
        data, file = path.read_bytes(), FileRef.from_path(path)
        mosaic.read_mosaic_tags(file)
        pixels = read_image(file, 64).pixels
        georeference = mosaic.read_georeference(data) if exif.read_metadata(data).is_georeferenced else None
        results.append((exif.read_metadata(data), read_embedded_scale(data), georeference))
        exif.encode_with_metadata(pixels, data, "JPEG")
    return results


def _read_network(directory: Path) -> object:
    sections = read_cfg(directory / "a.cfg")
    return read_hyperparameters(sections, graph := build_graph(sections)), graph


def _read_darknet_log(directory: Path) -> object:
    (log := TrainingLog()).feed((directory / "train.log").read_text(errors="replace"))
    return log


def _read_element_tables(directory: Path) -> object:
    elements = read_elements(next(directory.glob("elements.*")))
    return elements, read_assignments(directory / "assignments.csv", elements, ["deck/a.jpg", "pier/b.jpg"])


def _read_scales(directory: Path) -> object:
    images: Any = [_SurveyImage(name, name) for name in ("a.jpg", "b.jpg", "Brücke.jpg")]
    return read_scale_table(directory / "scales.csv", images, directory)


_JPEG = _encode_image(Image.new("RGB", (200, 100), "gray"), "JPEG")
_PNG = _encode_image(_build_mask(255), "PNG")
_IMAGES = {"images/train/a.jpg": _JPEG, "images/train/Brücke.jpg": _JPEG}
_NAMES = "Crack\nÉclat\n"
_ROWS = "0 0.25 0.25 0.3 0.3\n1 0.6 0.5 0.9 0.6 0.75 0.9\n"
_YOLO_LABELS = {"labels/train/a.txt": _ROWS, "labels/train/Brücke.txt": _ROWS}
_VOC = """<?xml version="1.0" encoding="UTF-8"?>
<annotation><filename>a.jpg</filename><size><width>200</width><height>100</height></size>
<object><name>Éclat</name><difficult>0</difficult>{}
<bndbox><xmin>21</xmin><ymin>11</ymin><xmax>80.5</xmax><ymax>40</ymax></bndbox></object>{}</annotation>
"""
_FLAGS = "<Background>0</Background><Crack>1</Crack><Spallation>0</Spallation>"
_VOC_POLYGON = "<polygon><x1>20</x1><y1>10</y1><x2>80</x2><y2>20</y2><x3>50</x3><y3>40</y3></polygon>"
_ROTATED = "<object><name>Crack</name><robndbox><cx>50</cx><cy>50</cy><w>20</w><h>9</h><angle>1</angle></robndbox>"
_CVAT = """<?xml version="1.0" encoding="utf-8"?>
<annotations><meta><task><labels><label><name>Crack</name></label></labels></task></meta>
<image id="0" name="Brücke.jpg" subset="train" width="200" height="100">
<box label="Crack" xtl="20" ytl="10" xbr="80.5" ybr="40" rotation="30"/>
<polygon label="Éclat" points="120,50;180,60;150,90"/><polyline label="Crack" points="1,5;30,9"/>
<ellipse label="Crack" cx="50" cy="50" rx="9" ry="5"/>
<mask label="Crack" rle="0, 200" left="100" top="10" width="20" height="10"/></image></annotations>
"""
_POLYGON = [[120, 50], [180, 60], [150, 90]]
_ANNOTATION = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 10, 60.5, 30], "area": 9, "iscrowd": 0}
_COCO = {
    "images": [{"id": 1, "file_name": "Brücke.jpg", "width": 200, "height": 100}],
    "categories": [{"id": 1, "name": "Crack", "supercategory": "none"}, {"id": 2, "name": "Éclat"}],
    "annotations": [
        _ANNOTATION | {"segmentation": [[120, 50, 180, 60, 150, 90]]},
        _ANNOTATION | {"segmentation": {"size": [100, 200], "counts": [2010, 30, 70, 30, 17860]}, "bbox": None},
        _ANNOTATION | {"segmentation": {"size": [100, 200], "counts": "jn1n0V20n[a0"}, "category_id": 2},
        _ANNOTATION | {"attributes": {"occluded": False, "rotation": 90.0}},
    ],
}
_LABELME = {"imagePath": "a.jpg", "imageWidth": 200, "imageHeight": 100, "split": "train"} | {
    "shapes": [
        {"label": "Éclat", "shape_type": kind, "points": _POLYGON[:count], "group_id": 1}
        | ({"mask": base64.b64encode(_PNG).decode()} if kind == "mask" else {})
        for kind, count in {"polygon": 3, "rectangle": 2, "circle": 2, "linestrip": 3, "mask": 2}.items()
    ]
}
_REGIONS = [
    {"x": 10, "y": 10, "width": 30.5, "height": 30, "rotation": 10, "rectanglelabels": ["Crack"]},
    {"points": [[60, 50], [90, 60], [75, 90]], "polygonlabels": ["Éclat"]},
    {"x": 50, "y": 50, "radiusX": 9, "radiusY": 5, "ellipselabels": ["Crack"]},
    {"rle": [0, 1, 56, 128, 57, 27, 255, 156, 63, 0, 243, 135, 255, 224], "brushlabels": ["Crack"]},
]
_RESULTS = [{"id": "r", "original_width": 200, "original_height": 100, "value": value} for value in _REGIONS]
_TASKS = [{"data": {"image": "/data/upload/1/1a2b3c4d-a.jpg"}, "annotations": [{"result": _RESULTS}]}]
_SCORED = {"data/Brücke.jpg": _JPEG, "data/_annotations.coco.json": _COCO}
_FINDINGS = "image,label,score,x1,y1,x2,y2\nBrücke.jpg,Crack,0.9,20.5,10,80,40\nBrücke.jpg,Éclat,0.125,1,2,30,40\n"
_DARKNET_JSON = """[\n{\n "frame_id":1, \n "filename":"C:\\new\\Brücke.jpg", \n "objects": [ \n  {"class_id":0, \
"name":"Crack", "relative_coordinates":{"center_x":0.25, "center_y":0.25, "width":0.3, "height":0.3}, \
"confidence":0.9}\n ] \n}\n]"""
_ELEMENTS = """number,name,material,quantity,unit,images,axis,cs1,cs2
12,Deck,Béton armé,1250.5,m2,deck,horizontal,1200,50.5
205,Pier,Concrete,4,each,pier/*,vertical,,
"""
_ASSIGNMENTS = {"assignments.csv": "image,element\na.jpg,12\npier/*,Pier\n"}
_SCALES = """image,mm_per_pixel,x1,y1,x2,y2,x3,y3,x4,y4,length_mm,width_mm,height_mm
a.jpg,0.25,,,,,,,,,,,
Brücke.jpg,,10,10,90.5,10,,,,,1200,,
b.jpg,,10,10,90,12,95,80,8,85,,300,200
"""
_SMALL_CFG = """[net]\nwidth=32\nheight=32\nchannels=3\n[convolutional]\nfilters=7\nsize=1\nactivation=linear
[yolo]\nmask=0\nanchors=9,9\nclasses=2\nnum=1\n"""
_SCHEDULE = "[net]\nmax_batches=9\nsteps=5,7\nscales=.1,.1"
_TRAINING_CFG = format_cfg(generate_cfg("yolov4-tiny", 2, 416)).replace("[net]", _SCHEDULE)
_WEIGHTS = np.array([0, 2, 5, 0, 0], "<i4").tobytes() + np.ones(28, "<f4").tobytes()
_LOG = """ 12: 3.5, 4.25 avg loss, 0.001 rate, 1.2 seconds, 768 images, 0.5 hours left
Cannot load image a.jpg\nDarknet error location: a.c\nCUDA Error: out of memory: File exists\n"""

TARGETS = {
    "codebrim": Target(_convert_labels, {"a.xml": _VOC.format(f"<Defect>{_FLAGS}</Defect>", "")}, _IMAGES),
    "voc": Target(
        _convert_labels,
        {"a.xml": _VOC.format(_VOC_POLYGON, _ROTATED + "</object>"), "classes.txt": _NAMES}
        | {"splits/train.txt": "a\nBrücke\n", "annotated.txt": _NAMES},
        _IMAGES,
    ),
    "yolo": Target(_convert_labels, {"labels/train/a.txt": _ROWS, "obj.names": _NAMES}, _IMAGES),
    "yolo-yaml": Target(
        _convert_labels,
        {"data.yaml": "path: .\ntrain: images/train\nnames:\n  0: Crack\n  1: Éclat\n"},
        _IMAGES | _YOLO_LABELS,
    ),
    "yolo-data": Target(
        _convert_labels,
        {"obj.data": "classes=2\ntrain=fit.txt\nvalid=holdout.txt\nnames=defects.list\n", "defects.list": _NAMES}
        | {"fit.txt": "./images/train/a.jpg\n", "holdout.txt": "C:\\data\\images\\train\\Brücke.jpg\n"},
        _IMAGES | _YOLO_LABELS,
    ),
    "coco": Target(_convert_labels, {"instances_train.json": _COCO}, _IMAGES),
    "cvat": Target(_convert_labels, {"annotations.xml": _CVAT}, _IMAGES),
    "labelme": Target(_convert_labels, {"a.json": _LABELME}, _IMAGES),
    "label-studio": Target(_convert_labels, {"project.json": _TASKS}, _IMAGES),
    "color-masks": Target(
        _convert_labels,
        {"labelmap.txt": "background:0,0,0::\nÉclat:128,0,0::\n"}
        | {"masks/a.png": _encode_image(_build_mask((128, 0, 0), "RGB"), "PNG")},
        _IMAGES,
    ),
    "index-masks": Target(
        _convert_labels,
        {"_classes.csv": "Pixel Value,Class\n0,background\n1,Crack\n2,Éclat\n"}
        | {"masks/a.tif": _encode_image(_build_mask(2).resize((20, 10), 0), "TIFF")},
        _IMAGES,
    ),
    "cells": Target(
        _convert_labels,
        {"cells.csv": "image,x1,y1,x2,y2,cracked,Éclat\na.jpg,0,0,50.5,50,1,0\nBrücke.jpg,50,0,100,50,0,1\n"},
        _IMAGES,
    ),
    "crops": Target(
        lambda directory: [patch.labels for patch in read_patches(directory).patches],
        {"metadata/defects.xml": f'<Annotation><Defect name="a_crop_1.png">{_FLAGS}</Defect></Annotation>'},
        {"train/defects/a_crop_1.png": _PNG},
    ),
    "zip": Target(
        lambda directory: _convert_labels(directory / "a.zip"),
        {"a.zip": _build_zip({"Brücke.jpg": _JPEG, "Brücke.txt": _ROWS, "obj.names": _NAMES})},
        {},
    ),
    "findings": Target(_read_detections, {"results/findings.csv": _FINDINGS}, _SCORED),
    "coco-results": Target(_read_detections, {"results/a.json": [_ANNOTATION | {"score": 0.9}] * 2}, _SCORED),
    "darknet-results": Target(_read_detections, {"results/a.json": _DARKNET_JSON}, _SCORED),
    "comp4": Target(_read_detections, {"results/comp4_det_test_Crack.txt": "Brücke 0.9 21.5 11 80 40\n"}, _SCORED),
    "yolo-results": Target(_read_detections, {"results/Brücke.txt": _ROWS.replace("\n", " 0.9\n")}, _SCORED),
    "elements": Target(_read_element_tables, {"elements.csv": _ELEMENTS} | _ASSIGNMENTS, {}),
    "xlsx": Target(_read_element_tables, {"elements.xlsx": _build_xlsx(_ELEMENTS)}, _ASSIGNMENTS),
    "scales": Target(_read_scales, {"scales.csv": _SCALES}, {}),
    "cfg": Target(_read_network, {"a.cfg": _TRAINING_CFG}, {}),
    "weights": Target(
        lambda directory: read_model(directory / "a.weights").classes,
        {"a.weights": _WEIGHTS, "a.cfg": _SMALL_CFG, "a.names": _NAMES},
        {},
    ),
    "darknet-log": Target(_read_darknet_log, {"train.log": _LOG}, {}),
    "metadata": Target(_read_metadata, _build_camera_images(), {}),
}


def encode_content(content: Any) -> bytes:
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)).encode()
