"""A survey as `detect` and `review` return it: one row for each label of each finding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from codebrim_tools.measurement.homography import compute_jacobians
from codebrim_tools.measurement.scale import Scale
from codebrim_tools.structures.class_names import normalize_class_name
from codebrim_tools.survey.defects import DefectSize
from codebrim_tools.survey.masks import Masks, get_finding_mask
from codebrim_tools.survey.matching import ReviewItem, list_items
from codebrim_tools.survey.merges import group_findings
from codebrim_tools.survey.records import (
    Corners,
    FindingMeasurement,
    ImageResult,
    ModelCard,
    Review,
    StoredMask,
    SurveyRecord,
)
from codebrim_tools.system.summary import summarize_fields

if TYPE_CHECKING:
    import pandas

# AASHTO's Manual for Bridge Element Inspection, for reinforced concrete. The names are normalized class names.
_AASHTO_CLASSES = {
    1080: ("spallation", "spall"),
    1090: ("exposedbars", "exposedrebar", "rebar"),
    1120: ("efflorescence", "corrosionstain", "ruststain"),
    1130: ("crack",),
}


def get_aashto_code(label: str) -> int | None:
    name = normalize_class_name(label)
    return next((code for code, names in _AASHTO_CLASSES.items() if name in names), None)


class Finding(NamedTuple):
    """A row of findings.csv. The labels of one box have the same `finding` number."""

    image: str
    finding: int
    label: str
    score: float  # 1 for a label that a decision added
    x1: float
    y1: float
    x2: float
    y2: float
    detector_score: float | None
    verifier_score: float | None
    box_width_px: float
    box_height_px: float
    box_width_mm: float | None
    box_height_mm: float | None
    aashto_code: int | None
    status: str
    condition_state: int | None
    note: str
    quantity: float | None  # the inspector's
    quantity_unit: str | None
    defect: int | None  # the lowest number among the findings that are merged with it; None unless it is listed
    measured_from: str | None = None  # mask, box, traced or line
    orientation_degrees: float | None = None
    widest_x: float | None = None
    widest_y: float | None = None
    length_px: float | None = None
    median_width_px: float | None = None
    max_width_px: float | None = None
    width_uncertainty_px: float | None = None
    extent_px: float | None = None
    area_px: float | None = None
    length_mm: float | None = None
    median_width_mm: float | None = None
    max_width_mm: float | None = None
    width_uncertainty_mm: float | None = None
    extent_mm: float | None = None
    area_mm2: float | None = None
    map_x: float | None = None  # of the box's center, in a georeferenced image
    map_y: float | None = None
    crs: str | None = None


def _list_measurement_cells(measurement: FindingMeasurement) -> list[str | float | None]:
    """The fields of `Finding` from `measured_from` to `area_mm2`."""
    values = [measurement.orientation_degrees, *(measurement.max_width_position or (None, None))]
    for size in (measurement.pixels, measurement.millimeters or DefectSize()):
        values += [size.length, size.median_width, size.width, size.width_uncertainty or None, size.extent, size.area]
    return [measurement.pixels.measured_from, *(None if value is None else round(value, 3) for value in values)]


def _list_map_cells(xyxy: Corners, image: ImageResult) -> list[str | float | None]:
    if not (georeference := image.georeference):
        return [None] * 3
    center = georeference.to_map(np.reshape(xyxy, (2, 2)).mean(0))
    return [*(float(f"{value:.12g}") for value in center), georeference.crs]


def _measure_box(xyxy: Corners, size_px: Sequence[float], scale: Scale | None) -> list[float | None]:
    """The box's width and height in mm, at the scale of its center."""
    if not scale:
        return [None, None]
    center = np.reshape(xyxy, (2, 2)).mean(0, keepdims=True)
    if not np.isfinite(factors := np.linalg.norm(compute_jacobians(scale.matrix, center)[0], axis=0)).all():
        return [None, None]
    return [round(length * factor, 1) for length, factor in zip(size_px, factors.tolist(), strict=True)]


@dataclass(frozen=True)
class Survey:
    record: SurveyRecord
    review: Review
    masks: Masks = field(default_factory=dict, repr=False)
    measurements: Mapping[tuple[int, str], FindingMeasurement] = field(
        default_factory=dict, repr=False
    )  # by number, label
    merge_proposals: Sequence[Sequence[int]] = ()
    failed_inputs: list[str] = field(default_factory=list)  # the entries of `unreadable` from this `detect` call

    __repr__ = summarize_fields

    @cached_property
    def items(self) -> dict[str, list[ReviewItem]]:
        return list_items(self.record.photos, self.review)

    @cached_property
    def items_by_number(self) -> dict[int, tuple[ImageResult, ReviewItem]]:
        return {item.number: (image, item) for image in self.record.photos for item in self.items[image.name]}

    @cached_property
    def groups(self) -> dict[int, frozenset[int]]:
        """For the number of each listed finding, those of all findings that show its defect. Proposals apply."""
        numbers = [number for number, (_, item) in self.items_by_number.items() if item.listed]
        return group_findings(numbers, self.review.merges.values(), self.merge_proposals)

    @cached_property
    def _confirmed_groups(self) -> dict[int, frozenset[int]]:
        return group_findings(self.groups, self.review.merges.values())

    def is_merge_confirmed(self, number: int) -> bool:
        return self._confirmed_groups[number] == self.groups[number]

    def is_checked(self, image: ImageResult) -> bool:
        """Whether an inspector has confirmed that `image` has no further defect."""
        return image.digest in self.review.checked and self.review.checked[image.digest].done

    def get_scale(self, image: ImageResult) -> Scale | None:
        """The inspector's decision, else `detect --mm-per-pixel`, else the image's metadata."""
        if decision := self.review.scales.get(image.digest):
            return decision.scale
        if image.mm_per_pixel:
            return Scale("mm_per_pixel", (image.mm_per_pixel, 0, 0, 0, image.mm_per_pixel, 0, 0, 0, 1))
        return image.embedded_scale

    def list_listed_items(self, image: ImageResult) -> list[ReviewItem]:
        return [item for item in self.items[image.name] if item.listed]

    def get_mask(self, image: ImageResult, item: ReviewItem, label: str) -> StoredMask | None:
        return get_finding_mask(item, label, self.masks, image.size)

    def _generate_rows(self, image: ImageResult, item: ReviewItem) -> Iterator[Finding]:
        (x1, y1, x2, y2), decision = item.xyxy, item.decision
        size_px = round(x2 - x1, 2), round(y2 - y1, 2)
        size_mm = _measure_box(item.xyxy, size_px, self.get_scale(image))
        assessment = (decision.condition, decision.note) if decision else (None, "")
        quantity = (decision and decision.quantity) or (None, None)
        defect = min(self.groups[item.number]) if item.listed else None
        for label in item.labels:
            scores = item.box.labels.get(label) if item.box else None
            score, *stage_scores = (scores.final, scores.detector, scores.verifier) if scores else (1.0, None, None)
            cells = (*item.xyxy, *stage_scores, *size_px, *size_mm, get_aashto_code(label), item.status, *assessment)
            sizes = _list_measurement_cells(self.measurements[item.number, label])
            sizes += _list_map_cells(item.xyxy, image)
            yield Finding._make((image.name, item.number, label, score, *cells, *quantity, defect, *sizes))

    def _list_rows(self, listed: bool) -> list[Finding]:
        pairs = ((image, item) for image in self.record.photos for item in self.items[image.name])
        return [row for image, item in pairs if item.listed == listed for row in self._generate_rows(image, item)]

    @cached_property
    def findings(self) -> list[Finding]:
        return self._list_rows(listed=True)

    @cached_property
    def rejected(self) -> list[Finding]:
        """Rejected by a decision, dropped by the verifier, or superseded by a later `detect`."""
        return self._list_rows(listed=False)

    @cached_property
    def inspected_images(self) -> list[ImageResult]:
        """The images without a stored failure."""
        failed_names = {failure.name for failure in self.record.failures}
        return [image for image in self.record.photos if image.name not in failed_names]

    @cached_property
    def assessed_images(self) -> list[ImageResult]:
        """The images that a model or an inspector has searched. Only those count in a condition report."""
        searched_names = {image.name for image in self.inspected_images if self.get_model(image).inspected}
        return [
            image
            for image in self.record.photos
            if image.name in searched_names or self.is_checked(image) or self.list_listed_items(image)
        ]

    @property
    def photos(self) -> list[str]:
        return [image.name for image in self.inspected_images]

    @property
    def verified(self) -> bool:
        return self.record.model.verified

    @property
    def retake(self) -> dict[str, list[str]]:
        """The quality issues of each image that should be taken again."""
        return {image.name: image.quality_issues for image in self.record.photos if image.quality_issues}

    @property
    def unfamiliar(self) -> list[str]:
        """The images that are unlike their model's training images."""
        return [image.name for image in self.inspected_images if image.is_unfamiliar]

    @property
    def unreadable(self) -> list[str]:
        return self.record.unreadable

    def table(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.findings, columns=Finding._fields)

    to_pandas = table

    def get_model(self, image: ImageResult) -> ModelCard:
        return self.record.models[str(image.model_id)]

    def list_uninspected_classes(self, image: ImageResult) -> list[str]:
        """The survey's classes that the model of `image` cannot detect."""
        return [name for name in self.record.classes if name not in self.get_model(image).inspected]

    def count_inspected_images(self) -> dict[str, int]:
        """For each class, the number of images whose model can detect it."""
        models = [self.get_model(image) for image in self.inspected_images]
        return {name: sum(name in model.inspected for model in models) for name in self.record.classes}

    def count_reviewed_detections(self, model_id: str) -> dict[str, tuple[int, int, int]]:
        """For each class of a model, its (confirmed, decided, total) detections over the threshold.

        A detection is confirmed if it is accepted and keeps its label. Drawn findings do not count.
        """
        images = [image for image in self.inspected_images if image.model_id == model_id]
        items = [item for image in images for item in self.items[image.name] if not item.superseded]
        counts = {}
        for name in self.record.models[model_id].inspected:
            detected = [item for item in items if item.box and not item.box.dropped and name in item.box.labels]
            confirmed_count = sum(item.status in ("accepted", "split") and name in item.labels for item in detected)
            counts[name] = confirmed_count, sum(item.status != "open" for item in detected), len(detected)
        return counts

    def count_findings(self) -> dict[str, tuple[int, int] | None]:
        """For each class, (finding count, image count); None if it has no findings and was not inspected."""
        counts = {}
        for name, inspected_count in self.count_inspected_images().items():
            images = [finding.image for finding in self.findings if finding.label == name]
            counts[name] = (len(images), len(set(images))) if images or inspected_count else None
        return counts
