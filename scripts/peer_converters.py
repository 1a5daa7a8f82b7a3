"""Label conversion by other tools, with their defaults. Usage: peer_converters.py TOOL SOURCE TARGET DATA OUT [images]

DATA is from benchmark_convert_data.py. Each tool is called through its Python API, which is no slower than its CLI.
"""

import sys
from pathlib import Path

CLASS_NAMES = ("Crack", "Spallation", "Efflorescence", "ExposedBars", "CorrosionStain")
_COCO_FILE = "annotations/instances_train.json"


def run_globox(source: str, target: str, data: Path, output_directory: Path, with_images: bool) -> None:
    from globox import AnnotationSet

    labels = {
        "voc": lambda: AnnotationSet.from_pascal_voc(data / "Annotations"),
        "yolo": lambda: AnnotationSet.from_yolo_v5(data / "train", image_folder=data / "train"),
        "coco": lambda: AnnotationSet.from_coco(data / _COCO_FILE),
        "cvat": lambda: AnnotationSet.from_cvat(data / "annotations.xml"),
        "labelme": lambda: AnnotationSet.from_labelme(data / "train"),
    }[source]()
    if source == "yolo":
        labels.map_labels({str(index): name for index, name in enumerate(CLASS_NAMES)})
    output_directory.mkdir()
    if target == "yolo":
        labels.save_yolo_v5(output_directory, label_to_id={name: index for index, name in enumerate(CLASS_NAMES)})
    elif target == "coco":
        labels.save_coco(output_directory / "coco.json", auto_ids=True)
    else:
        labels.save_pascal_voc(output_directory)


def run_supervision(source: str, target: str, data: Path, output_directory: Path, with_images: bool) -> None:
    from supervision import DetectionDataset

    images, has_masks = f"{data}/train", source.endswith("-seg")
    dataset = {
        "voc": lambda: DetectionDataset.from_pascal_voc(f"{data}/JPEGImages", f"{data}/Annotations"),
        "yolo": lambda: DetectionDataset.from_yolo(images, images, f"{data}/data.yaml", has_masks),
        "coco": lambda: DetectionDataset.from_coco(images, f"{data}/{_COCO_FILE}", has_masks),
        "labelme": lambda: DetectionDataset.from_labelme(images, images),
    }[source.removesuffix("-seg")]()
    save = {"yolo": dataset.as_yolo, "coco": dataset.as_coco, "voc": dataset.as_pascal_voc}[target.removesuffix("-seg")]
    save(f"{output_directory}/images" if with_images else None, f"{output_directory}/labels")


def run_datumaro(source: str, target: str, data: Path, output_directory: Path, with_images: bool) -> None:
    from datumaro import Dataset

    formats = {"voc": "voc_detection", "coco": "coco_instances", "coco-seg": "coco_instances"}
    formats |= {"voc-seg": "voc_segmentation", "masks": "voc_segmentation"}
    dataset = Dataset.import_from(str(data), formats.get(source, source))
    if target == "masks":
        dataset.transform("polygons_to_masks")
    dataset.export(str(output_directory), formats.get(target, target), save_media=with_images)


if __name__ == "__main__":
    tool, source, target, data, output, *flags = sys.argv[1:]
    globals()[f"run_{tool}"](source, target, Path(data), Path(output), "images" in flags)
