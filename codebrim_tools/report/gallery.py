"""Images to embed in a page, as data URLs."""

import base64
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from codebrim_tools.converters.audit import Audit
from codebrim_tools.eval import error_analysis
from codebrim_tools.eval.evaluation import Evaluation
from codebrim_tools.imaging.crops import extract_crops
from codebrim_tools.imaging.draw import get_class_color
from codebrim_tools.imaging.image_io import encode_jpeg, get_image_size, read_image, read_sample_image
from codebrim_tools.imaging.preview import BoxOverlay, compute_crop_window, render_preview
from codebrim_tools.structures.boxes import Array
from codebrim_tools.structures.dataset import Sample
from codebrim_tools.structures.issues import ISSUE_KINDS
from codebrim_tools.system.errors import UnreadableImageError

if TYPE_CHECKING:
    from codebrim_tools.eval.classification import Classification

_GROUND_TRUTH_COLOR, _DETECTION_COLOR = "#00A651", "#E4002B"
_THUMBNAIL_SIZE = 360
_CROP_SOURCE_SIZE = 1600
_MAX_ERROR_COUNT = 12  # in each gallery of detection errors


@dataclass(frozen=True)
class GalleryImage:
    source: str  # a data URL
    title: str
    caption: str


Gallery = list[GalleryImage]


def format_error_kind(kind: str) -> str:
    """`kind` is one of `ERROR_KINDS`, or the kind of a suspect label."""
    return {"loose": "loose box", "missing": "missing label"}.get(kind, kind.replace("_", " "))


def _encode_data_url(pixels: Array) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(pixels, 80)).decode()


def _render_sample(sample: Sample, overlays: list[BoxOverlay], title: str, xyxy: Array | None = None) -> Gallery:
    """One thumbnail of the image, or of the region around `xyxy`; empty if the image is missing or unreadable."""
    if not sample.image:
        return []
    try:
        image = read_sample_image(sample, _THUMBNAIL_SIZE if xyxy is None else _CROP_SOURCE_SIZE)
    except UnreadableImageError:
        return []
    size = get_image_size(image.pixels)
    window = np.array([0, 0, *size]) if xyxy is None else compute_crop_window(image, xyxy, 1.6, max(1, 0.3 * max(size)))
    pixels = render_preview(image, overlays, window, _THUMBNAIL_SIZE)
    return [GalleryImage(_encode_data_url(pixels), title, sample.name)]


def _list_annotations(sample: Sample, classes: tuple[str, ...], color: str | None = None) -> list[BoxOverlay]:
    annotations = sample.annotations[:200]
    return [
        (xyxy, color or get_class_color(labels.argmax()), ", ".join(compress(classes, labels)))
        for xyxy, labels in zip(annotations.xyxy, annotations.labels, strict=True)
    ]


def build_error_gallery(result: Evaluation) -> tuple[Gallery, Gallery]:
    """The false positives with the highest scores, and the false negatives with the largest relative area."""
    match_result, thresholds = result.scores.match_result, result.scores.thresholds
    samples, classes = result.dataset.samples, result.dataset.classes
    false_positive_rows, missed_rows = error_analysis.find_error_rows(match_result, thresholds)
    detections, ground_truth = match_result.detections, match_result.ground_truth
    false_positives, false_negatives = [], []
    for row in false_positive_rows[:_MAX_ERROR_COUNT]:
        sample, xyxy = samples[detections.image[row]], detections.xyxy[row]
        kind = format_error_kind(error_analysis.ERROR_KINDS[result.errors.kind[row]])
        overlays = [(xyxy, _DETECTION_COLOR, ""), *_list_annotations(sample, classes, _GROUND_TRUTH_COLOR)]
        title = f"{classes[detections.label[row]]} {detections.score[row]:.2f}: {kind}"
        false_positives += _render_sample(sample, overlays, title, xyxy)
    image_areas = [np.prod(samples[index].size) for index in ground_truth.image[missed_rows]]
    for row in missed_rows[np.argsort(-ground_truth.area[missed_rows] / image_areas, kind="stable")[:_MAX_ERROR_COUNT]]:
        index, label, xyxy = ground_truth.image[row], ground_truth.label[row], ground_truth.xyxy[row]
        is_listed = (detections.image == index) & (detections.label == label) & (detections.score >= thresholds[label])
        overlays = [(xyxy, _GROUND_TRUTH_COLOR, "")]
        overlays += [(box, _DETECTION_COLOR, "") for box in detections.xyxy[is_listed]]
        false_negatives += _render_sample(samples[index], overlays, classes[label], xyxy)
    return false_positives, false_negatives


def build_audit_galleries(audit: Audit) -> dict[str, Gallery]:
    classes, samples = audit.dataset.classes, {sample.name: sample for sample in audit.dataset.samples}

    def render_full_image(name: str, title: str) -> Gallery:
        return _render_sample(samples[name], _list_annotations(samples[name], classes), title)

    galleries: dict[str, Gallery] = {"suspects": [], "problems": [], "leaks": [], "sample": []}
    for rank, suspect in enumerate((audit.suspects or [])[:200], 1):
        sample, xyxy = samples[suspect.image], np.array([suspect.box, suspect.suggested_box])
        overlays = [(xyxy[1], _DETECTION_COLOR, suspect.suggested_label)]
        overlays += _list_annotations(sample, classes, _GROUND_TRUTH_COLOR)
        title = f"{rank}. {suspect.label}: {format_error_kind(suspect.kind)} ({suspect.score:.2f})"
        galleries["suspects"] += _render_sample(sample, overlays, title, np.hstack([xyxy.min(0)[:2], xyxy.max(0)[2:]]))
    for kind, entries in audit.dataset.issues.list_entries().items():
        names = [name for name in dict.fromkeys(entry.partition(": tagged")[0] for entry in entries) if name in samples]
        for name in names[:6]:
            galleries["problems"] += render_full_image(name, ISSUE_KINDS[kind][0])
    leaks = [group for group in audit.duplicates if len({samples[name].split for name in group}) > 1]
    for index, group in enumerate(leaks[:20], 1):
        for split, name in list({samples[name].split: name for name in group}.items())[:2]:
            galleries["leaks"] += render_full_image(name, f"Group {index}, {split}")
    for name in list(samples)[:: max(1, len(samples) // 24)][:24]:
        galleries["sample"] += render_full_image(name, samples[name].split or "")
    return galleries


def build_patch_gallery(result: "Classification") -> Gallery:
    """The misclassified patches, in order of descending error."""
    error_rows, gallery = np.flatnonzero((result.ground_truth != result.predicted_labels).any(1)), []
    for row in error_rows[np.argsort(-result.patch_errors[error_rows], kind="stable")[: 2 * _MAX_ERROR_COUNT]]:
        patch, classes = result.data.patches[row], result.data.classes
        image = read_image(patch.image, _CROP_SOURCE_SIZE if patch.window else _THUMBNAIL_SIZE)
        pixels = extract_crops(image, np.array([patch.window]), 224)[0] if patch.window else image.pixels
        indices = np.flatnonzero(result.predicted_labels[row])
        predicted = ", ".join(f"{classes[index]} {result.probabilities[row, index]:.2f}" for index in indices)
        title = f"{', '.join(classes[index] for index in patch.labels)}, taken for {predicted or 'nothing'}"
        gallery.append(GalleryImage(_encode_data_url(pixels), title, patch.name))
    return gallery
