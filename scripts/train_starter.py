"""Train the model that ships in the package, and store its figures in it.

DATA holds concrete3, sdnet and ozgenel-4k, which train it, and uav75, whose licence lets it only be scored.
With --without, one dataset is left out of training, which shows how well the others generalize to it.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from codebrim_tools import api
from codebrim_tools.artifacts.segmenter_model import SEGMENTER_FILE, STARTER_DIRECTORY, DatasetMetric, SegmenterFile
from codebrim_tools.converters.merging import align_datasets
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, Dataset, Sample
from codebrim_tools.training.segmenter.stage import train_segmenter
from codebrim_tools.training.segmenter.tuning import list_metrics

TRAINING_DATASETS = ("concrete3", "sdnet", "ozgenel-4k")
SCORED_SPLITS = {"concrete3": "test", "sdnet": "val", "uav75": "all"}
HAS_DATA = np.isin(CODEBRIM_CLASSES, ("Crack", "Spallation", "ExposedBars"))
IS_CRACK = np.equal(CODEBRIM_CLASSES, "Crack")


def declare_classes(sample: Sample, annotated_classes: np.ndarray) -> Sample:
    annotations = replace(sample.annotations, annotated_classes=annotated_classes)
    return replace(sample, annotations=annotations, split=sample.split or "train")


def read_training_datasets(data: Path, excluded: str | None = None) -> dict[str, Dataset]:
    """concrete3 joins two sets, of which the spall set leaves cracks unlabelled. No crack set has spalls or bars."""
    names = [name for name in TRAINING_DATASETS if name != excluded]
    datasets: dict[str, Dataset] = {}
    for name, dataset in zip(
        names, align_datasets([read_dataset(data / name) for name in names], CODEBRIM_CLASSES), strict=True
    ):
        subsets: dict[str, list[Sample]] = {}
        for sample in dataset.samples:
            lacks_cracks = name == "concrete3" and not sample.annotations.labels[:, IS_CRACK].any()
            subset = f"{name} {'spalls' if lacks_cracks else 'cracks'}" if name == "concrete3" else name
            subsets.setdefault(subset, []).append(declare_classes(sample, HAS_DATA & ~(IS_CRACK & lacks_cracks)))
        datasets |= {subset: replace(dataset, samples=samples) for subset, samples in subsets.items()}
    return datasets


def measure_model(data: Path, directory: Path, device: str | None) -> list[DatasetMetric]:
    metrics = []
    for name, split in SCORED_SPLITS.items():
        result = api.evaluate(data / name, model=directory, split=split, device=device)
        scores, image_count = result.segmentation, len(result.dataset.samples)
        metrics += list_metrics(scores, name, split, image_count)
        values = [(label, "findings per image", count) for label, count in scores.other_findings_per_image.items()]
        if name == "concrete3":
            values += [(label, "box AP", score.ap) for label, score in result.classes.items() if score.truths]
        if name == "uav75":
            values += [(label, "images with a finding", score.image_recall) for label, score in scores.masks.items()]
        metrics += [DatasetMetric(name, split, *row, image_count) for row in values]
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--out", type=Path, default=STARTER_DIRECTORY, help="default: the package's own model")
    parser.add_argument("--minutes", type=float, default=60, help="of training, or 0 to score --out as it is")
    parser.add_argument("--without", choices=TRAINING_DATASETS)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    if arguments.without and arguments.out == STARTER_DIRECTORY:
        parser.error("--without needs --out")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("codebrim_tools").setLevel(logging.INFO)
    if arguments.minutes:
        datasets = read_training_datasets(arguments.data, arguments.without)
        train_segmenter(arguments.out, datasets, minutes=arguments.minutes, device=arguments.device, seed=0)
    metrics = measure_model(arguments.data, arguments.out, arguments.device)
    SegmenterFile.read(arguments.out / SEGMENTER_FILE).update(metrics=metrics)
    for metric in metrics:
        print(f"{metric.dataset} {metric.split}, {metric.label}, {metric.name}: {metric.value:.3f}")


if __name__ == "__main__":
    main()
