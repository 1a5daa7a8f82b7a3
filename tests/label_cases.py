"""The two boxes, and the files, that the tests of label formats share. Images are 200x100."""

import json

import numpy as np
from builders import list_boxes, write_image, write_text

from codebrim_tools.converters.read import read_dataset
from codebrim_tools.structures.masks import render_masks

SIZE = (200, 100)
A, B = (20, 10, 80, 40), (120, 50, 180, 90)
COCO_A, COCO_B = [20, 10, 60, 30], [120, 50, 60, 40]
YOLO_A, YOLO_B = "0.25 0.25 0.3 0.3", "0.75 0.7 0.3 0.4"
POLYGON_A, POLYGON_B = [[20, 10], [80, 20], [50, 40]], [[120, 50], [180, 60], [150, 90]]
CRACK_A, SPALLATION_B = (A, ["Crack"]), (B, ["Spallation"])
NAMES = ("Crack", "Spallation", "ExposedBars")
NAMES_TEXT = "Crack\nSpallation\nExposedBars\n"


def write_files(root, files):
    """A value of None is a photo, an array an image, text is itself, and anything else is JSON."""
    for seed, (name, content) in enumerate(files.items()):
        if content is None or isinstance(content, np.ndarray):
            write_image(root / name, SIZE, content, seed=seed)
        else:
            write_text(root / name, content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))
    return root


def read_boxes(root, files):
    return list_boxes(read_dataset(write_files(root, files)))


def build_coco(annotations, images=None, categories=None, size=SIZE):
    """An annotation is of image 1 and category 1 unless it says otherwise."""
    return {
        "images": [
            {"id": key, "file_name": name, "width": size[0], "height": size[1]}
            for key, name in (images or {1: "a.jpg"}).items()
        ],
        "annotations": [{"id": n, "image_id": 1, "category_id": 1} | item for n, item in enumerate(annotations, 1)],
        "categories": [{"id": key, "name": name} for key, name in (categories or dict(enumerate(NAMES, 1))).items()],
    }


def draw_boxes(*boxes_and_values, channels=()):
    pixels = np.zeros((*SIZE[::-1], *channels), np.uint8)
    for (x1, y1, x2, y2), value in boxes_and_values:
        pixels[y1:y2, x1:x2] = value
    return pixels


def render_class(sample, label):
    return render_masks(sample.annotations.get_class_masks(label), sample.size)
