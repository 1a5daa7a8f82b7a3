"""The audit of a dataset: suspicious boxes, duplicate images and statistics."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from codebrim_tools.converters.splits import group_images, list_duplicate_groups
from codebrim_tools.imaging.duplicates import SIGNATURE_SIZE, Signature, compute_signature
from codebrim_tools.imaging.image_io import read_sample_image
from codebrim_tools.structures import boxes
from codebrim_tools.structures.dataset import Dataset, Sample
from codebrim_tools.structures.issues import ISSUE_KINDS
from codebrim_tools.structures.suspect import SuspectLabel
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.system.summary import summarize_fields

_MIN_DUPLICATE_IOU = 0.9
_PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}


def _log_suspicious_boxes(dataset: Dataset) -> None:
    """Log boxes that are valid but probably annotation errors: tiny or nearly equal ones."""
    for sample in dataset.samples:
        xyxy, labels = sample.annotations.xyxy, sample.annotations.labels
        is_tiny = (xyxy[:, 2:] - xyxy[:, :2]).min(1) < 2
        dataset.issues["tiny_box"] += [sample.name] * int(is_tiny.sum())
        order = np.argsort(xyxy[:, 0] + xyxy[:, 1])  # nearly equal boxes are near each other in this order
        for step in range(1, min(len(order), 20)):
            a, b = order[:-step], order[step:]
            is_duplicate = (boxes.compute_iou(xyxy[a], xyxy[b]) >= _MIN_DUPLICATE_IOU) & (labels[a] & labels[b]).any(1)
            dataset.issues["overlapping_boxes"] += [sample.name] * int(is_duplicate.sum())


def audit_dataset(dataset: Dataset) -> tuple[Dataset, list[list[str]]]:
    """Decode every image and mask, and log issues. Returns the readable samples, and the groups of duplicates."""

    def compute_sample_signature(sample: Sample) -> Signature:
        try:
            masks = [
                mask.rasterize() for mask in map(sample.annotations.get_mask, range(len(sample.annotations))) if mask
            ]
            dataset.issues["empty_mask"].extend([sample.name for mask in masks if mask.xyxy[0] == mask.xyxy[2]])
        except CodebrimError as error:
            dataset.issues["malformed"].append(str(error))
        return compute_signature(read_sample_image(sample, SIGNATURE_SIZE).pixels)

    signed = list(map_readable_images(compute_sample_signature, dataset.samples, "reading images", dataset.issues))
    dataset = replace(dataset, samples=[sample for sample, _ in signed])
    _log_suspicious_boxes(dataset)
    groups = list_duplicate_groups(dataset, group_images(dataset, [signature for _, signature in signed]))
    for group in groups:
        spans_splits = len({sample.split for sample in group}) > 1
        names = ", ".join(f"{sample.name} ({sample.split})" if spans_splits else sample.name for sample in group)
        dataset.issues["leak" if spans_splits else "duplicate_photo"].append(names)
    return dataset, [[sample.name for sample in group] for group in groups]


def _compute_percentiles(values: boxes.Array) -> dict[str, float]:
    return {key: float(np.percentile(values, rank)) if len(values) else np.nan for key, rank in _PERCENTILES.items()}


@dataclass(frozen=True)
class Audit:
    source: str
    dataset: Dataset
    duplicates: list[list[str]]  # names of near-duplicate images
    suspects: list[SuspectLabel] | None = None  # with a model: probable label errors, by descending score

    __repr__ = summarize_fields

    @property
    def errors(self) -> int:
        return sum(len(entries) for kind, entries in self.dataset.issues.items() if ISSUE_KINDS[kind][1])

    def as_dict(self) -> dict[str, Any]:
        """What `check --json` writes, with NaN for null."""
        dataset, classes = self.dataset, self.dataset.classes
        labels = np.concatenate([np.zeros((0, len(classes)), bool), *(s.annotations.labels for s in dataset.samples)])
        image_fractions = (boxes.compute_area(s.annotations.xyxy) / np.prod(s.size) for s in dataset.samples)
        area_fractions = np.concatenate([[], *image_fractions])
        image_counts, label_counts = dataset.count_by_split()
        return {
            "format": dataset.format,
            "errors": self.errors,
            "photos": image_counts,
            "labels": label_counts,
            "boxes": len(labels),
            "boxes_with_several_labels": int((labels.sum(1) > 1).sum()),
            "photos_without_boxes": sum(not len(sample.annotations) for sample in dataset.samples),
            "co_occurrence": {"classes": classes, "boxes": (labels.T.astype(float) @ labels).astype(int).tolist()},
            "box_share_of_photo": {
                name: _compute_percentiles(area_fractions[mask]) for name, mask in zip(classes, labels.T, strict=True)
            },
            "problems": {
                kind: {"error": ISSUE_KINDS[kind][1], "meaning": ISSUE_KINDS[kind][0], "entries": entries}
                for kind, entries in dataset.issues.list_entries().items()
            },
            "suspects": None if self.suspects is None else [vars(suspect) for suspect in self.suspects],
        }
