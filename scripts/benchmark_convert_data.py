"""The same generated labels in each source format. Usage: benchmark_convert_data.py FORMAT COUNT DIRECTORY"""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from PIL.ExifTags import Base

from codebrim_tools.converters.conversion import write_label_files
from codebrim_tools.converters.output_files import OutputWriter
from codebrim_tools.imaging.synthetic import draw_synthetic_image
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, Dataset, Sample
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.masks import PolygonMask, build_mask_column

_WIDTH, _HEIGHT = _SIZE = (320, 240)
_COLORS = [(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0), (0, 0, 128), (128, 0, 128)]
_Files = Iterator[tuple[str, str | bytes]]


def _build_sample(index: int, rng: np.random.Generator, has_polygons: bool) -> Sample:
    """Five boxes, about as CODEBRIM has; a polygon has 16 vertices."""
    corners, sizes = rng.integers(0, 120, (5, 1, 2)), rng.integers(9, 120, (5, 1, 2))
    annotations = Annotations.from_boxes(np.hstack([corners, corners + sizes]), rng.permutation(np.eye(5)))
    if has_polygons:
        angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        polygons = (corners + sizes * (1 + np.column_stack([np.cos(angles), np.sin(angles)])) / 2).round(2)
        annotations = replace(annotations, masks=build_mask_column(PolygonMask([points]) for points in polygons))
    return Sample(f"p{index:06d}.jpg", None, _SIZE, annotations, "train")


def _list_boxes(sample: Sample) -> list[tuple[str, list[float]]]:
    rows = zip(sample.annotations.labels.argmax(1), sample.annotations.xyxy.tolist(), strict=True)
    return [(CODEBRIM_CLASSES[label], xyxy) for label, xyxy in rows]


def _generate_cvat(dataset: Dataset) -> _Files:
    labels = "".join(f"<label><name>{name}</name></label>" for name in dataset.classes)
    lines = [f"<annotations><version>1.1</version><meta><task><labels>{labels}</labels></task></meta>"]
    for index, sample in enumerate(dataset.samples):
        lines.append(f'<image id="{index}" name="{sample.name}" subset="train" width="{_WIDTH}" height="{_HEIGHT}">')
        for label, (x1, y1, x2, y2) in _list_boxes(sample):
            lines.append(f'<box label="{label}" occluded="0" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"></box>')
        lines.append("</image>")
    yield "annotations.xml", "\n".join([*lines, "</annotations>"])


def _generate_labelme(dataset: Dataset) -> _Files:
    for sample in dataset.samples:
        shapes = [
            {"label": label, "points": [xyxy[:2], xyxy[2:]], "group_id": None, "shape_type": "rectangle"}
            for label, xyxy in _list_boxes(sample)
        ]
        content = {"shapes": shapes, "imagePath": sample.name, "imageWidth": _WIDTH, "imageHeight": _HEIGHT}
        yield f"train/{Path(sample.name).stem}.json", json.dumps(content, indent=2)


def _generate_voc_masks(dataset: Dataset) -> _Files:
    for sample in dataset.samples:
        image = Image.new("P", _SIZE)
        image.putpalette(np.ravel(_COLORS).tolist())
        for label in range(len(dataset.classes)):
            for mask in sample.annotations.get_class_masks(label):
                ImageDraw.Draw(image).polygon(mask.polygons[0].ravel().tolist(), label + 1)
        image.save(buffer := BytesIO(), "PNG")
        yield f"SegmentationClass/{Path(sample.name).stem}.png", buffer.getvalue()
    rows = zip(("background", *dataset.classes), _COLORS, strict=True)
    yield "labelmap.txt", "".join(f"{name}:{red},{green},{blue}::\n" for name, (red, green, blue) in rows)
    yield "ImageSets/Segmentation/train.txt", "".join(f"{Path(sample.name).stem}\n" for sample in dataset.samples)


_OTHER_WRITERS = {"cvat": _generate_cvat, "labelme": _generate_labelme, "voc-seg": _generate_voc_masks}
_IMAGE_DIRECTORIES = {"voc": "JPEGImages", "voc-seg": "JPEGImages", "cvat": "images"}


def write_dataset(label_format: str, count: int, directory: Path) -> None:
    """The images are hard links to one file, which has EXIF as a camera's does."""
    rng, writer, images = (
        np.random.default_rng(7),
        OutputWriter(directory),
        _IMAGE_DIRECTORIES.get(label_format, "train"),
    )
    samples = [_build_sample(index, rng, label_format.endswith("-seg")) for index in range(count)]
    (directory / images).mkdir(parents=True)
    (exif := Image.Exif()).update({Base.Make: "Maker", Base.Model: "Camera", Base.Orientation: 1})
    Image.fromarray(draw_synthetic_image(_SIZE, rng)[0]).save(directory / images / samples[0].name, exif=exif)
    for sample in samples[1:]:
        os.link(directory / images / samples[0].name, directory / images / sample.name)
    dataset = Dataset(CODEBRIM_CLASSES, samples)
    if label_format in _OTHER_WRITERS:
        for name, content in _OTHER_WRITERS[label_format](dataset):
            writer.write_file(name, content)
    else:
        write_label_files(dataset, label_format.replace("coco-seg", "coco"), writer, "", IssueLog())


if __name__ == "__main__":
    write_dataset(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
