"""Scoring a model on a dataset."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from codebrim_tools.converters.alignment import map_class_columns
from codebrim_tools.converters.originals import ImageIdentity, identify_image
from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.eval.protocols import Protocol
from codebrim_tools.eval.scores import DEFAULT_THRESHOLD, Scores, score_detections
from codebrim_tools.eval.segmentation import SegmentationCounts
from codebrim_tools.imaging.image_io import DecodedImage, read_image_bytes, read_sample_image
from codebrim_tools.inference.split_selection import SplitDigests, describe_seen_images, read_split_digests
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.class_names import map_class_names
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.detections import Detections
from codebrim_tools.structures.tables import DetectionTable
from codebrim_tools.system.errors import CodebrimError, format_name_list
from codebrim_tools.system.parallel import map_readable_images

if TYPE_CHECKING:
    from codebrim_tools.inference.predictor import Predictor

T = TypeVar("T")


def map_samples(
    predictor: "Predictor", dataset: Dataset, function: Callable[[Sample, DecodedImage], T]
) -> Iterator[tuple[Sample, tuple[T, ImageIdentity]]]:
    """Yield each readable sample, with the result of `function` for its enhanced image, and the image's identity."""

    def process_sample(sample: Sample) -> tuple[T, ImageIdentity]:
        assert sample.image
        data = read_image_bytes(sample.image)
        image = predictor.enhance_image(read_sample_image(sample, predictor.get_decode_size, data))
        return function(sample, image), identify_image(data, sample.original)

    return map_readable_images(process_sample, dataset.samples, "detecting", dataset.issues)


def map_to_dataset_classes(detections: list[Detections], columns: Array) -> DetectionTable:
    """Map each label to the dataset's class `columns[label]`, dropping the rows for which that is negative."""
    rows = DetectionTable.from_detections(detections)
    rows = replace(rows, label=columns[rows.label])
    return rows[rows.label >= 0]


def match_model_classes(predictor: "Predictor", dataset: Dataset, source: object) -> Array:
    """The dataset's column for each of the model's classes, or -1.

    With a segmenter, which is run on other people's data, names are normalized, and one shared class suffices.
    """
    if not predictor.segmenter:
        return map_class_columns(predictor.classes, dataset, source)
    columns = np.array(map_class_names(predictor.classes, dataset.classes))
    if (columns < 0).all():
        raise CodebrimError(
            f"{source}: has none of the data's classes ({format_name_list(list(dataset.classes), 10)}), only "
            f"{format_name_list(list(predictor.classes), 10)}; rename the data's with --classes New=Old,..."
        )
    return columns


def _count_segmentation(
    predictor: "Predictor", sample: Sample, detections: Detections, columns: Array
) -> SegmentationCounts:
    """Counted in the model's classes, since cell data also scores the findings of classes that it lacks."""
    annotations, is_shared = sample.annotations, columns >= 0
    annotated_classes = annotations.get_annotated_classes()[columns] & is_shared
    labels = annotations.labels[:, columns] & is_shared
    annotations = replace(annotations, labels=labels, annotated_classes=annotated_classes)
    skipped = set(predictor.not_inspected)
    if predictor.segmenter and not annotations.has_cells:  # a class that only the detector finds has no masks
        skipped |= set(predictor.classes) - set(predictor.segmenter.metadata.inspected_classes)
    thresholds, classes = predictor.thresholds, predictor.classes
    return SegmentationCounts.from_image(annotations, detections, thresholds, classes, sample.size, skipped)


def score_model(
    predictor: "Predictor",
    source: str,
    dataset: Dataset,
    split: str,
    protocol: Protocol,
    split_digests: SplitDigests | None = None,
) -> Evaluation:
    """Score every sample of `dataset`. `split_digests` are the model's images; by default those of its run."""
    if split_digests is None and predictor.run:
        split_digests = read_split_digests(predictor.run.path)
    columns = match_model_classes(predictor, dataset, source)
    counts_masks = any(s.annotations.masks is not None or s.annotations.has_cells for s in dataset.samples)

    def score_image(sample: Sample, image: DecodedImage) -> tuple[Detections, Detections, SegmentationCounts]:
        """The masks are reduced to counts here, so that memory does not grow with them."""
        stages, counts = predictor.run_stages(image), SegmentationCounts()
        if counts_masks:
            counts = _count_segmentation(predictor, sample, stages.final, columns)
        return replace(stages.detector_only, masks=None), replace(stages.final, masks=None), counts

    samples, aliases, detector_only, final, total_counts = [], [], [], [], SegmentationCounts()
    for sample, ((proposals, detections, image_counts), identity) in map_samples(predictor, dataset, score_image):
        samples.append(sample)
        aliases.append(identity.aliases)
        detector_only.append(proposals)
        final.append(detections)
        total_counts += image_counts
    dataset = dataset.with_readable_samples(samples)
    ground_truth, classes = dataset.build_ground_truth_table(), dataset.classes

    def compute_scores(detections: list[Detections], thresholds: list[float]) -> Scores:
        table = map_to_dataset_classes(detections, columns)
        by_column = dict(zip(columns.tolist(), thresholds, strict=True))
        thresholds = [by_column.get(column, DEFAULT_THRESHOLD) for column in range(len(classes))]
        return score_detections(table, ground_truth, classes, protocol, thresholds)

    inspected_columns = columns[[name not in predictor.not_inspected for name in predictor.classes]]
    return Evaluation(
        source,
        split,
        dataset,
        scores=compute_scores(final, predictor.thresholds),
        alone=compute_scores(detector_only, predictor.detector_thresholds) if predictor.verifier_stage else None,
        warnings=describe_seen_images(aliases, split_digests, "photos") if split_digests else (),
        not_inspected=tuple(name for column, name in enumerate(classes) if column not in inspected_columns),
        unverified=predictor.unverified,
        segmentation=total_counts.compute_scores(),
    )
