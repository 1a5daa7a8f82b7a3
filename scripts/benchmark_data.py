"""Generated inputs for benchmark.py. Usage: benchmark_data.py KIND COUNT DIRECTORY"""

import json
import sys
from pathlib import Path

import numpy as np

from codebrim_tools.converters.voc import format_annotation_xml
from codebrim_tools.imaging.image_io import encode_jpeg, resize_image
from codebrim_tools.imaging.synthetic import draw_synthetic_image
from codebrim_tools.storage.files import write_file
from codebrim_tools.structures.annotations import Annotations
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, Sample
from codebrim_tools.training.demo_dataset import draw_dataset

RNG = np.random.default_rng(7)


def _write_sample(directory: Path, index: int, image: bytes, sample: Sample) -> None:
    """Plain VOC with split lists, which every peer reads."""
    write_file(directory / "images" / sample.name, image)
    annotation_xml = format_annotation_xml(sample, CODEBRIM_CLASSES)
    write_file(directory / "annotations" / sample.name.replace(".jpg", ".xml"), annotation_xml)
    (directory / "splits").mkdir(exist_ok=True)
    with (directory / "splits" / ("val.txt" if index % 5 == 0 else "train.txt")).open("a") as file:
        file.write(sample.name + "\n")


def write_labels(count: int, directory: Path) -> None:
    """Five boxes an image, about as CODEBRIM has; the images are identical."""
    image = encode_jpeg(draw_synthetic_image((320, 240), RNG)[0], 75)
    for index in range(count):
        corners = RNG.integers(0, 120, (5, 2))
        xyxy = np.hstack([corners, corners + RNG.integers(9, 120, (5, 2))])
        ground_truth = Annotations.from_boxes(xyxy, RNG.permutation(np.eye(5)))
        _write_sample(directory, index, image, Sample(f"p{index:06d}.jpg", None, (320, 240), ground_truth))


def write_large(count: int, directory: Path) -> None:
    """16-megapixel JPEGs with sensor-like noise, about 5 MB each."""
    size = (4608, 3456)
    noise = RNG.integers(0, 10, (size[1], size[0], 1), np.uint8)
    for index in range(count):
        pixels, ground_truth = draw_synthetic_image((1152, 864), RNG)
        image = encode_jpeg(np.minimum(resize_image(pixels, size), 245) + noise, 93)
        sample = Sample(f"p{index:06d}.jpg", None, size, ground_truth.rescale_to((1152, 864), size))
        _write_sample(directory, index, image, sample)


def write_scores(count: int, directory: Path) -> None:
    """COCO files of five classes. An image has seven ground-truth boxes and 100 detections, a third of them close."""
    ground_truth = np.concatenate([RNG.uniform(0, 400, (count, 7, 2)), RNG.uniform(10, 240, (count, 7, 2))], 2).round(1)
    classes = RNG.integers(1, 6, (count, 7))
    image_index, nearest = np.arange(count)[:, None], RNG.integers(7, size=(count, 100))
    spread = np.where(RNG.random((count, 100, 1)) < 1 / 3, 0.1, 1.0)
    detections = np.abs(ground_truth[image_index, nearest] * (1 + spread * RNG.normal(0, 1, (count, 100, 4)))).round(2)
    score = (RNG.random((count, 100)) ** (1 + 4 * spread[..., 0])).round(5)

    def build_entries(boxes: np.ndarray, labels: np.ndarray) -> list[dict]:
        rows = zip(np.ndindex(labels.shape), boxes.reshape(-1, 4).tolist(), labels.ravel().tolist(), strict=True)
        return [{"image_id": position[0] + 1, "category_id": label, "bbox": box} for position, box, label in rows]

    annotations = [
        entry | {"id": n, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
        for n, entry in enumerate(build_entries(ground_truth, classes), 1)
    ]
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 640} for n in range(1, count + 1)]
    categories = [{"id": n, "name": name} for n, name in enumerate(CODEBRIM_CLASSES, 1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    results = zip(build_entries(detections, classes[image_index, nearest]), score.ravel().tolist(), strict=True)
    write_file(directory / "ground_truth.json", json.dumps(content))
    write_file(directory / "detections.json", json.dumps([entry | {"score": value} for entry, value in results]))


def write_survey(count: int, directory: Path) -> None:
    """Images of 640 pixels. Up to 200 are drawn, and each further one is one of those at another JPEG quality."""
    images = [draw_synthetic_image((640, 480), RNG)[0] for _ in range(min(count, 200))]
    for index in range(count):
        write_file(directory / "images" / f"p{index:06d}.jpg", encode_jpeg(images[index % 200], 92 - index // 200))


def write_patches(count: int, directory: Path) -> None:
    """Class directories of 227-pixel patches."""
    for index in range(count):
        pixels, ground_truth = draw_synthetic_image((227, 227), RNG)
        class_name = "Crack" if ground_truth.labels[:, 0].any() else "Other"
        write_file(directory / class_name / f"{index}.jpg", encode_jpeg(pixels))


def write_synthetic(count: int, directory: Path) -> None:
    draw_dataset(directory, count, seed=7)


if __name__ == "__main__":
    kind, count, directory = sys.argv[1:]
    globals()[f"write_{kind}"](int(count), Path(directory))
