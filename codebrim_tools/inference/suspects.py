"""`check --model`: ranking the labels that a model disagrees with."""

from dataclasses import replace

import numpy as np

from codebrim_tools.converters.originals import identify_sample
from codebrim_tools.eval.label_errors import LabelVerification, find_suspect_labels
from codebrim_tools.imaging.crops import compute_crop_windows
from codebrim_tools.imaging.image_io import DecodedImage
from codebrim_tools.inference.decoding import apply_sigmoid
from codebrim_tools.inference.fusion import to_crop_units
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.inference.scoring import map_samples, map_to_dataset_classes, match_model_classes
from codebrim_tools.inference.split_selection import is_in_split, read_split_digests
from codebrim_tools.storage.files import PathLike
from codebrim_tools.structures import boxes
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.suspect import SuspectLabel
from codebrim_tools.system.parallel import map_readable_images

MAX_SUSPECT_COUNT = 2000


def find_suspects(
    predictor: Predictor,
    sample: Sample,
    image: DecodedImage,
    detections: Detections,
    classes: tuple[str, ...],
    columns: Array,
) -> list[SuspectLabel]:
    """The verifier, if there is one, also scores the annotated boxes, including those that the detector misses."""
    verification = None
    if predictor.verifier_stage and len(sample.annotations):
        verifier, xyxy = predictor.verifier_stage.verifier, sample.annotations.xyxy
        output = verifier.score_boxes(image, xyxy)
        scores = np.zeros((len(xyxy), len(classes)))
        scores[:, columns[columns >= 0]] = apply_sigmoid(output.class_logits)[:, columns >= 0]
        labels = sample.annotations.labels[:, columns] & (columns >= 0)
        best_labels = np.where(labels, output.class_logits, output.class_logits - 1e3).argmax(1)
        refined = xyxy + output.box_deltas[np.arange(len(xyxy)), best_labels]
        edges = to_crop_units(refined[:, None], compute_crop_windows(xyxy, max(image.size), verifier.context))[:, 0]
        center_offsets = np.hypot(*(edges[:, :2] + edges[:, 2:]).T) / 2
        verification = LabelVerification(scores, boxes.clip_boxes(refined, sample.size), center_offsets)
    return find_suspect_labels(sample, map_to_dataset_classes([detections], columns), classes, verification)


def rank_suspects(predictor: Predictor, dataset: Dataset, model: PathLike) -> list[SuspectLabel]:
    """Training images are left out and recorded in `dataset.issues`: `model` has learned their label errors."""
    columns, split_digests = match_model_classes(predictor, dataset, model), read_split_digests(model)
    unseen_samples, suspects = [], []
    for sample, identity in map_readable_images(identify_sample, dataset.samples, "identifying images", dataset.issues):
        if is_in_split(identity.aliases, split_digests, "train"):
            dataset.issues["trained_on"].append(sample.name)
        else:
            unseen_samples.append(sample)

    def process_sample(sample: Sample, image: DecodedImage) -> list[SuspectLabel]:
        (detections,) = predictor.predict_images([image])
        return find_suspects(predictor, sample, image, detections, dataset.classes, columns)

    for _, (image_suspects, _) in map_samples(predictor, replace(dataset, samples=unseen_samples), process_sample):
        suspects += image_suspects
    return sorted(suspects, key=lambda suspect: -suspect.score)[:MAX_SUSPECT_COUNT]
