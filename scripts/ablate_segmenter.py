"""Train the detail network alone for a short time, with or without one dataset, and score its cracks.

DATA is as for train_starter.py. Every run has the same seed and the default threshold.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from train_starter import TRAINING_DATASETS, read_training_datasets

from codebrim_tools.converters.merging import align_datasets
from codebrim_tools.converters.read import read_dataset
from codebrim_tools.eval.scores import DEFAULT_THRESHOLD
from codebrim_tools.eval.segmentation import SegmentationCounts, SegmentationScores
from codebrim_tools.imaging.image_io import read_sample_image
from codebrim_tools.inference.decoding import apply_sigmoid
from codebrim_tools.inference.detail_tiles import predict_in_tiles
from codebrim_tools.inference.instances import extract_instances
from codebrim_tools.modeling.segmenter import DetailNetwork
from codebrim_tools.structures.dataset import CODEBRIM_CLASSES, Sample
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.masks import build_mask_column
from codebrim_tools.training.segmenter import trainer, views
from codebrim_tools.training.segmenter.staging import stage_images
from codebrim_tools.training.segmenter.tuning import list_metrics

CRACK = CODEBRIM_CLASSES.index("Crack")
COLUMNS = [CRACK, *map(CODEBRIM_CLASSES.index, ("Spallation", "ExposedBars"))]


@torch.inference_mode()
def score_samples(network: torch.nn.Module, samples: list[Sample]) -> SegmentationScores:
    counts = SegmentationCounts()
    for sample in samples:
        pixels = read_sample_image(sample, None).pixels
        logits = predict_in_tiles(
            pixels, lambda tiles: torch.cat([network(torch.tensor(x[None])) for x in tiles]).numpy()
        )
        instances = list(extract_instances(apply_sigmoid(logits[0]), sample.size, True))
        masks = build_mask_column(instance.mask for instance in instances)
        scores = np.outer([instance.score for instance in instances], np.equal(CODEBRIM_CLASSES, "Crack"))
        detections = Detections(np.reshape([mask.xyxy for mask in masks], (-1, 4)), scores, masks)
        thresholds, ignored = [DEFAULT_THRESHOLD] * len(CODEBRIM_CLASSES), set(CODEBRIM_CLASSES) - {"Crack"}
        counts += SegmentationCounts.from_image(
            sample.annotations, detections, thresholds, CODEBRIM_CLASSES, sample.size, ignored
        )
    return counts.compute_scores()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--without", choices=TRAINING_DATASETS)
    parser.add_argument("--minutes", type=float, default=6)
    arguments = parser.parse_args()
    datasets = read_training_datasets(arguments.data)
    images = [
        stage_images(dataset.select_split("train"), COLUMNS)
        for name, dataset in datasets.items()
        if name.split()[0] != arguments.without
    ]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        network, iteration_count = trainer.train_network(
            DetailNetwork(1, pretrained=True),
            views.SegmenterViews(images, np.equal(COLUMNS, CRACK), False, 256, 8, 0),
            trainer.NetworkTrainingConfig(60 * arguments.minutes, "cpu", Path(directory, "state")),
        )
    print(f"without {arguments.without}: {iteration_count} iterations")
    scored = {name: datasets[name].select_split("val").samples for name in ("concrete3 cracks", "sdnet")}
    scored["ozgenel-4k"] = datasets["ozgenel-4k"].samples[::10]
    scored["uav75"] = align_datasets([read_dataset(arguments.data / "uav75")], CODEBRIM_CLASSES)[0].samples
    for name, samples in scored.items():
        for metric in list_metrics(score_samples(network, samples), name, "", len(samples)):
            print(f"{name}, {metric.name}: {metric.value:.3f}")


if __name__ == "__main__":
    main()
