"""The same jobs, done by other tools. benchmark.py runs this with the Python that has them installed.

Usage: peers.py JOB ARGUMENT...
"""

import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CLASS_NAMES = ("Crack", "Spallation", "Efflorescence", "ExposedBars", "CorrosionStain")


def run_globox(data: str, output_directory: str) -> None:
    from globox import AnnotationSet

    labels = AnnotationSet.from_pascal_voc(Path(data, "annotations"))
    labels.save_yolo_v5(Path(output_directory), label_to_id={name: index for index, name in enumerate(CLASS_NAMES)})


def run_supervision(data: str, output_directory: str) -> None:
    from supervision import DetectionDataset

    dataset = DetectionDataset.from_pascal_voc(f"{data}/images", f"{data}/annotations")
    dataset.as_yolo(
        annotations_directory_path=f"{output_directory}/labels", data_yaml_path=f"{output_directory}/data.yaml"
    )


def run_opencv(data: str, output_directory: str, threads: str) -> None:
    """Read, resize to 1024 and write."""
    from concurrent.futures import ThreadPoolExecutor

    import cv2

    def shrink_file(path: Path) -> None:
        pixels = cv2.imread(str(path))
        assert pixels is not None
        scale = 1024 / max(pixels.shape)
        resized = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        cv2.imwrite(f"{output_directory}/{path.name}", resized)

    Path(output_directory).mkdir()
    with ThreadPoolExecutor(int(threads)) as pool:
        list(pool.map(shrink_file, Path(data, "images").iterdir()))


def run_opencv_dnn(run: str, data: str, output_directory: str) -> None:
    """The usual script on OpenCV 4's DNN module."""
    import csv

    import cv2

    cfg = Path(run, "model.cfg")
    input_size = int(next(line for line in cfg.read_text().splitlines() if line.startswith("width")).partition("=")[2])
    model = cv2.dnn.DetectionModel(f"{run}/model.weights", str(cfg))
    model.setInputParams(1 / 255, (input_size, input_size), swapRB=True)
    Path(output_directory).mkdir()
    with Path(output_directory, "findings.csv").open("w", newline="") as file:
        for path in sorted(Path(data, "images").iterdir()):
            pixels = cv2.imread(str(path))
            assert pixels is not None
            detections = zip(*model.detect(pixels, 0.25, 0.45), strict=True)
            csv.writer(file).writerows([path.name, label, score, *box] for label, score, box in detections)


def run_ultralytics(weights: str, data: str, output_directory: str) -> None:
    """`predict`, on all cores, at the size that the model was trained at."""
    os.environ |= {"YOLO_OFFLINE": "1", "OMP_NUM_THREADS": str(os.cpu_count())}
    library = importlib.import_module("ultralytics")
    library.utils.torch_utils.NUM_THREADS = os.cpu_count()
    model = library.YOLO(weights)
    for _ in model.predict(f"{data}/images", stream=True, verbose=False, save_txt=True, project=output_directory):
        pass


def predict_with_sahi(weights: str, data: Path, size: int, threshold: float = 0.3) -> Iterator[tuple[Path, list[Any]]]:
    """An Ultralytics model through SAHI, with its default overlap and merging, on slices of `size` pixels."""
    os.environ |= {"YOLO_OFFLINE": "1", "OMP_NUM_THREADS": str(os.cpu_count())}
    importlib.import_module("ultralytics").utils.torch_utils.NUM_THREADS = os.cpu_count()
    factory = importlib.import_module("sahi").AutoDetectionModel
    model = factory.from_pretrained(
        "ultralytics", model_path=weights, image_size=size, confidence_threshold=threshold, device="cpu"
    )
    predict = importlib.import_module("sahi.predict").get_sliced_prediction
    for path in sorted(data.iterdir()):
        yield path, predict(str(path), model, size, size, verbose=0).object_prediction_list


def run_sahi(weights: str, data: str) -> None:
    for path, predictions in predict_with_sahi(weights, Path(data), 640):
        print(path.name, len(predictions))


def run_sahi_centerline(weights: str, data: str, size: str, threshold: str) -> None:
    """The centerline score of the class Crack, on a directory with `images/` and `masks/`."""
    import cv2
    import numpy as np

    from codebrim_tools.eval.mask_metrics import count_centerline_matches

    counts = np.zeros(4, int)
    for path, predictions in predict_with_sahi(weights, Path(data, "images"), int(size), float(threshold)):
        expected = np.asarray(cv2.imread(f"{data}/masks/{path.stem}.png", cv2.IMREAD_GRAYSCALE)) > 0
        masks = [entry.mask.bool_mask > 0 for entry in predictions if entry.category.name == "Crack"]
        counts += count_centerline_matches(np.any([np.zeros_like(expected), *masks], 0), expected)
    precision, recall = counts[::2] / counts[1::2].clip(1)
    f1_score = 2 * precision * recall / max(precision + recall, 1e-9)
    print(f"precision {precision:.3f}, recall {recall:.3f}, F1 {f1_score:.3f}")


def run_coco(library: str, data: str, protocol: str) -> None:
    """COCO's twelve figures, or only AP at IoU 0.5 over all sizes."""
    if library == "pycocotools":
        coco_type = importlib.import_module("pycocotools.coco").COCO
        evaluator_type = importlib.import_module("pycocotools.cocoeval").COCOeval
    else:
        module = importlib.import_module(library)
        coco_type, evaluator_type = module.COCO, getattr(module, "COCOeval_faster", None) or module.COCOeval
    ground_truth = coco_type(f"{data}/ground_truth.json")
    run = evaluator_type(ground_truth, ground_truth.loadRes(f"{data}/detections.json"), "bbox")
    if protocol != "coco":
        settings = run.params
        settings.iouThrs, settings.areaRng, settings.areaRngLbl, settings.maxDets = [0.5], [[0, 1e10]], ["all"], [100]
        run.params = settings
    run.evaluate()
    run.accumulate()
    if protocol == "coco":
        run.summarize()
    else:
        print(run.eval["precision"].mean())


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
