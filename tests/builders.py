"""Small datasets and networks for tests. The code under test writes none of these files."""

import csv
import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

CLASSES = ("Crack", "Spallation", "Efflorescence", "ExposedBars", "CorrosionStain")
CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _format_convolution(filters, stride, activation="leaky"):
    shape = f"filters={filters}\nsize=3\nstride={stride}\npad=1"
    return f"[convolutional]\nbatch_normalize=1\n{shape}\nactivation={activation}\n"


SMALL_CFG = (
    "[net]\nbatch=8\nsubdivisions=1\nwidth=64\nheight=64\nchannels=3\nmomentum=0.9\ndecay=0.0005\nlearning_rate=0.01\n"
    + _format_convolution(8, 2)
    + _format_convolution(16, 2, "mish")
    + _format_convolution(24, 2)
    + _format_convolution(24, 1, "mish")
    + "[convolutional]\nfilters=10\nsize=1\nstride=1\npad=1\nactivation=linear\n"
    "[yolo]\nmask=0\nanchors=20,20\nclasses=5\nnum=1\njitter=.1\nignore_thresh=.7\ntruth_thresh=1\nscale_x_y=2\n"
    "iou_thresh=0.213\niou_normalizer=0.07\niou_loss=ciou\nnms_kind=greedynms\nbeta_nms=0.6\n"
)


def create_texture(size, seed=0):
    """An image that is not a near-duplicate of any other seed's."""
    coarse = np.random.default_rng(seed).integers(40, 215, (24, 32, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))


def write_image(path, size=(100, 50), pixels=None, orientation=None, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    Image.fromarray(create_texture(size, seed) if pixels is None else pixels).save(path, **{"quality": 95} | options)
    return path


def write_text(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode(encoding))
    return path


def format_annotation_xml(objects, size=(100, 50), filename="", voc=False):
    """Each object is (corners, labels) or (corners, labels, difficult)."""
    elements = [f"<annotation><filename>{escape(filename)}</filename>"]
    if size:
        elements.append(f"<size><width>{size[0]}</width><height>{size[1]}</height></size>")
    for corners, labels, *difficult in objects:
        box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(CORNERS, corners, strict=True))
        box = f"<bndbox>{box}</bndbox>" + (f"<difficult>{difficult[0]}</difficult>" if difficult else "")
        flags = "".join(f"<{name}>{int(name in labels)}</{name}>" for name in ("Background", *CLASSES))
        if voc:
            elements += [f"<object><name>{name}</name>{box}</object>" for name in labels]
        else:
            elements.append(f"<object><name>defect</name>{box}<Defect>{flags}</Defect></object>")
    return "\n".join([*elements, "</annotation>"])


def write_labelled_image(root, stem="a", objects=(((1, 1, 100, 50), ["Crack"]),), size=(100, 50), voc=False, seed=0):
    write_image(root / "images" / f"{stem}.jpg", size, seed=seed)
    write_text(root / "annotations" / f"{stem}.xml", format_annotation_xml(objects, size, f"{stem}.jpg", voc))
    return root


def write_coco_file(path, images, annotations, categories):
    """An image is (name, width, height), and an annotation (1-based image id, category id, bbox)."""
    content = {
        "images": [{"id": n, "file_name": name, "width": w, "height": h} for n, (name, w, h) in enumerate(images, 1)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": category, "bbox": bbox}
            for n, (image, category, bbox) in enumerate(annotations, 1)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories.items()],
    }
    return write_text(path, json.dumps(content))


def write_synthetic_dataset(root, image_count=80):
    """Red is Crack, green Spallation, and blue both ExposedBars and CorrosionStain. Efflorescence never occurs."""
    rng = np.random.default_rng(0)
    label_colors = [((230, 30, 30), ["Crack"]), ((30, 230, 30), ["Spallation"]), ((30, 30, 230), list(CLASSES[3:]))]
    split_names = {"train": [], "val": [], "test": []}
    for index in range(image_count):
        pixels, objects = rng.integers(100, 140, (96, 128, 3), np.uint8), []
        for column in range(2):
            width, height = rng.integers(30, 50), rng.integers(24, 40)
            x, y = 64 * column + rng.integers(2, 62 - width), rng.integers(2, 94 - height)
            pixels[y : y + height, x : x + width], labels = label_colors[rng.integers(3)]
            objects.append(((x + 1, y + 1, x + width, y + height), labels))
        write_image(root / "images" / f"p{index:03d}.jpg", pixels=pixels)
        write_text(root / "annotations" / f"p{index:03d}.xml", format_annotation_xml(objects, (128, 96)))
        split_names[{0: "val", 1: "test"}.get(index % 6, "train")].append(f"p{index:03d}.jpg\n")
    for split, names in split_names.items():
        write_text(root / "splits" / f"{split}.txt", "".join(names))
    return root


def list_boxes(dataset):
    """For each image's file name: its (corners, labels), rounded."""
    return {
        sample.name.rpartition("/")[2]: sorted(
            (tuple(xyxy.round(2).tolist()), [dataset.classes[n] for n in labels.nonzero()[0]])
            for xyxy, labels in zip(sample.annotations.xyxy, sample.annotations.labels, strict=True)
        )
        for sample in dataset.samples
    }


def read_directory_contents(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_csv_rows(directory, name="findings.csv"):
    with (directory / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
