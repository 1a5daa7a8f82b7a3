"""Choosing on `val` how a trained segmenter is used: its thresholds, and the classes left to a run's detector."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from codebrim_tools.artifacts.segmenter_model import REFERENCE_TENSOR, DatasetMetric, SegmenterFile
from codebrim_tools.eval.mask_metrics import compute_cell_scores
from codebrim_tools.eval.operating import compute_operating_points
from codebrim_tools.eval.protocols import compute_mean_ap
from codebrim_tools.eval.scores import DEFAULT_THRESHOLD, compute_voc_curves
from codebrim_tools.eval.segmentation import SegmentationCounts, SegmentationScores
from codebrim_tools.imaging.image_io import read_sample_image
from codebrim_tools.inference.predictor import Predictor
from codebrim_tools.inference.segmenter import Segmenter
from codebrim_tools.inference.segmenter_loading import load_segmenter
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.training.tuning import map_validation_images, sample_evenly

_THRESHOLDS = np.arange(0.05, 0.9, 0.01).round(2)
_MAX_CLEAN_FLAGGED = 0.03  # the fraction of a dataset's clean cells
_MAX_VALIDATION_IMAGES = 200  # of each dataset
_THIN_AP_MARGIN = 0.05  # a crack's connected mask is worth this much box AP
_UNFAMILIAR_QUANTILE = 0.99


@dataclass(frozen=True)
class _Validation:
    dataset: Dataset
    detections: list[Detections]
    embeddings: list[Array]

    @property
    def has_cells(self) -> bool:
        return self.dataset.samples[0].annotations.has_cells


def _predict_dataset(segmenter: Segmenter, dataset: Dataset) -> _Validation:
    def predict_sample(sample: Sample) -> tuple[Detections, Array]:
        segmentation = segmenter.segment_image(read_sample_image(sample, None))
        return segmentation.detections, segmentation.embedding

    samples = sample_evenly(dataset.samples, _MAX_VALIDATION_IMAGES)
    results = list(map_readable_images(predict_sample, samples, "scoring val", dataset.issues))
    dataset = dataset.with_readable_samples([sample for sample, _ in results])
    return _Validation(dataset, [result[0] for _, result in results], [result[1] for _, result in results])


def _count_outcomes(validation: _Validation, label: int) -> tuple[Array, Array, int]:
    """True and false positives at each of _THRESHOLDS, and the count of labels: of cells, or else of boxes."""
    dataset = validation.dataset
    if not validation.has_cells:
        table = DetectionTable.from_detections(validation.detections)
        curve = compute_voc_curves(table, dataset.build_ground_truth_table(), len(dataset.classes))[label]
        points = (curve.score >= _THRESHOLDS[:, None]).sum(1)
        return (
            np.append(0, curve.true_positives)[points],
            np.append(0, curve.false_positives)[points],
            curve.ground_truth_count,
        )
    scores, labels = [np.zeros(0)], [np.zeros(0, bool)]
    for sample, detections in zip(dataset.samples, validation.detections, strict=True):
        if sample.annotations.get_annotated_classes()[label]:
            scores.append(compute_cell_scores(detections, label, sample.annotations.xyxy))
            labels.append(sample.annotations.labels[:, label])
    is_flagged, is_labelled = np.concatenate(scores) >= _THRESHOLDS[:, None], np.concatenate(labels)
    return (is_flagged & is_labelled).sum(1), (is_flagged & ~is_labelled).sum(1), int(is_labelled.sum())


def _choose_threshold(validations: list[_Validation], label: int, default: float) -> float:
    """The threshold of the best mean F2, since a missed defect costs more than a false one, among those that flag at
    most _MAX_CLEAN_FLAGGED of the clean cells. False positives in datasets without the class count against all others.
    """
    outcomes = [_count_outcomes(validation, label) for validation in validations]
    clean_false_positives = sum(false_positives for _, false_positives, count in outcomes if not count)
    f2_scores = [5 * tp / (tp + fp + clean_false_positives + 4 * count) for tp, fp, count in outcomes if count]
    if not np.any(f2_scores):
        return default
    scores = np.mean(f2_scores, 0)
    for validation, (_, false_positives, count) in zip(validations, outcomes, strict=True):
        if validation.has_cells:
            clean_count = sum(len(sample.annotations) for sample in validation.dataset.samples) - count
            scores -= false_positives > max(_MAX_CLEAN_FLAGGED * clean_count, 1)
    return float(_THRESHOLDS[scores.argmax()])


def _select_detector_classes(
    detector: Predictor, validations: list[_Validation], boxes: _Validation | None, not_inspected: tuple[str, ...]
) -> tuple[str, ...]:
    """The classes whose box AP is higher with `detector`, except those that cells label."""
    gains = np.zeros(len(detector.classes))
    if boxes:
        detector_results = map_validation_images(
            detector, boxes.dataset, lambda image: detector.run_stages(image).final
        )
        detector_aps, aps = (
            compute_mean_ap(
                DetectionTable.from_detections(results), boxes.dataset.build_ground_truth_table(), len(gains)
            )[1]
            for results in (detector_results, boxes.detections)
        )
        gains = np.nan_to_num(detector_aps - aps)
    for validation in validations:
        gains[validation.dataset.find_used_classes() & validation.has_cells] = -1
    return tuple(
        name
        for name, gain in zip(detector.classes, gains, strict=True)
        if name not in detector.not_inspected
        and (name in not_inspected or gain >= _THIN_AP_MARGIN * is_thin_class(name))
    )


def list_metrics(scores: SegmentationScores, dataset: str, split: str, image_count: int) -> list[DatasetMetric]:
    values = [(label, "pixel IoU", score.iou) for label, score in scores.masks.items()]
    values += [
        (label, "centerline F1", score.centerline_f1) for label, score in scores.masks.items() if is_thin_class(label)
    ]
    for label, score in scores.cells.items():
        if score.labelled_count:
            values += [
                (label, "labelled cells flagged", score.labelled_flagged),
                (label, "clean cells flagged", score.clean_flagged),
            ]
    return [DatasetMetric(dataset, split, *row, image_count) for row in values if np.isfinite(row[2])]


def tune_segmenter(
    file: SegmenterFile, datasets: Mapping[str, Dataset], device: str, detector: Predictor | None, reference_count: int
) -> SegmenterFile:
    """Store the settings that `val` gives, and the embeddings of about `reference_count` training images."""
    segmenter, classes = load_segmenter(file, device), file.metadata.classes
    splits = {name: dataset.select_split("val") for name, dataset in datasets.items()}
    by_name = {name: _predict_dataset(segmenter, split) for name, split in splits.items() if split.samples}
    validations, box_names = list(by_name.values()), [name for name, entry in by_name.items() if not entry.has_cells]
    thresholds = {
        name: _choose_threshold(validations, classes.index(name), file.metadata.thresholds.get(name, DEFAULT_THRESHOLD))
        for name in file.metadata.inspected_classes
    }
    boxes = points = None
    if box_names:
        samples = [sample for name in box_names for sample in by_name[name].dataset.samples]
        detections = [result for name in box_names for result in by_name[name].detections]
        boxes = _Validation(replace(validations[0].dataset, samples=samples), detections, [])
        table, ground_truth = DetectionTable.from_detections(detections), boxes.dataset.build_ground_truth_table()
        points = compute_operating_points(table, ground_truth, len(classes), len(samples))
    not_inspected = file.metadata.not_inspected
    detector_classes = _select_detector_classes(detector, validations, boxes, not_inspected) if detector else ()
    metrics, threshold_list = [], [thresholds.get(name, 1.0) for name in classes]
    for name, entry in by_name.items():
        counts = (
            SegmentationCounts.from_image(
                sample.annotations, result, threshold_list, classes, sample.size, not_inspected + detector_classes
            )
            for sample, result in zip(entry.dataset.samples, entry.detections, strict=True)
        )
        metrics += list_metrics(sum(counts, SegmentationCounts()).compute_scores(), name, "val", len(entry.detections))

    training_splits = [samples for dataset in datasets.values() if (samples := dataset.select_split("train").samples)]
    samples = [
        sample
        for split in training_splits
        for sample in sample_evenly(split, max(reference_count // len(training_splits), 1))
    ]
    embedded = map_readable_images(
        lambda sample: segmenter.embed_image(read_sample_image(sample, 2048)), samples, "embedding images", IssueLog()
    )
    references = np.array([embedding for _, embedding in embedded])
    if segmenter.reference_embeddings is not None:  # those of the base model
        references = np.vstack([segmenter.reference_embeddings, references])
    distances = [1 - (references @ embedding).max() for entry in validations for embedding in entry.embeddings]
    limit = (
        max(float(np.quantile(distances, _UNFAMILIAR_QUANTILE)), file.metadata.max_embedding_distance or 0)
        if distances
        else None
    )
    return file.update(
        {REFERENCE_TENSOR: references.astype(np.float32)},
        thresholds=thresholds,
        operating_points=points,
        validation_name=", ".join(box_names),
        metrics=metrics,
        max_embedding_distance=limit,
        detector_classes=detector_classes,
    )
