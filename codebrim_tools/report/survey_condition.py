"""The content of a survey's condition report."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from codebrim_tools.measurement import changes
from codebrim_tools.measurement.registration import Registration
from codebrim_tools.report.condition_report import Change, ChangeSide, ChangeStatus, Comparison, ReportImage
from codebrim_tools.report.survey_page import format_fraction
from codebrim_tools.structures.class_names import normalize_class_name
from codebrim_tools.survey.defect_register import build_view
from codebrim_tools.survey.defects import Defect, DefectSize, DefectView
from codebrim_tools.survey.overlaps import OpenSurvey, list_observations
from codebrim_tools.survey.pictures import load_preview
from codebrim_tools.survey.results import Survey

_STATUSES: dict[changes.ChangeStatus, ChangeStatus] = {
    "new": "new",
    "grown": "grown",
    "unchanged": "unchanged",
    "not_found_again": "not found again",
    "not_photographed": "not photographed",
}


def list_report_images(source: OpenSurvey) -> list[ReportImage]:
    images = []
    for image in source.survey.assessed_images:
        scale = source.survey.get_scale(image)
        report_image = ReportImage(
            name=image.name,
            size=image.size,
            load_jpeg=partial(load_preview, source.files, image),
            homography=scale.matrix if scale else None,
            scale_source=scale.source.replace("_", " ") if scale else "",
            taken=image.taken or "",
            quality_issues=image.quality_issues + ["unlike the model's training images"] * image.is_unfamiliar,
        )
        images.append(report_image)
    return images


def generate_method_paragraphs(survey: Survey) -> Iterator[str]:
    """Only figures that were measured on `survey` itself are given."""
    for model_id, image_count in Counter(str(image.model_id) for image in survey.assessed_images).items():
        model, extent = survey.record.models[model_id], f"{image_count} of the {len(survey.assessed_images)} photos"
        if not model.inspected:
            yield f"In {extent}, the inspector drew every finding. No model was used."
            continue
        precisions = [
            f"{name} {format_fraction(confirmed / decided, confirmed, decided)}"
            for name, (confirmed, decided, _) in survey.count_reviewed_detections(model_id).items()
            if decided
        ]
        precision = "None of its findings was reviewed, so its precision on this survey is unknown."
        if precisions:
            precision = f"Of its reviewed findings, the inspector confirmed (95% intervals): {', '.join(precisions)}."
        yield (
            f"The model {model.name} ({model.digest[:8]}) searched {extent} for {', '.join(model.inspected)}. "
            f"{precision} How many defects it missed was not measured."
        )
    if survey.unfamiliar:
        yield f"Photos unlike the training images, where a model may miss or invent defects: {len(survey.unfamiliar)}."


def list_not_inspected(survey: Survey) -> list[tuple[str, str]]:
    """Files, and the classes that neither the model nor an inspector has searched some images for."""
    entries = [(failure.name, failure.cause) for failure in survey.record.failures]
    assessed_names = {image.name for image in survey.assessed_images}
    entries += [
        (name, "no model was used, and it was not reviewed") for name in survey.photos if name not in assessed_names
    ]
    unchecked = [image for image in survey.assessed_images if not survey.is_checked(image)]
    for name, count in Counter(name for image in unchecked for name in survey.list_uninspected_classes(image)).items():
        cause = f"no model searched for it in {count} of {len(assessed_names)} photos that are not marked complete"
        entries.append((name, cause))
    return entries


class ComparedSurvey:
    """One side of a comparison."""

    def __init__(self, survey: Survey, images: Sequence[ReportImage], defects: Sequence[Defect]) -> None:
        self.survey, self._images = survey, images
        self._images_by_name = {image.name: image for image in images}
        self._defects = {defect.number: defect for defect in defects}

    def get_defect(self, number: int) -> Defect:
        return self._defects[min(self.survey.groups[number])]

    def build_side(self, number: int | None, change: changes.Change) -> ChangeSide | None:
        if number is not None:
            view, defect = build_view(self.survey, number), self.get_defect(number)
            return ChangeSide(self._images_by_name[view.image], view, defect.number, defect.size)
        if change.other_image_index is None or change.other_xyxy is None:
            return None
        image, (x1, y1, x2, y2) = self._images[change.other_image_index], change.other_xyxy
        return ChangeSide(image, DefectView(image.name, (x1, y1, x2, y2)))

    def has_searched(self, image_index: int, labels: Sequence[str]) -> bool:
        image = self.survey.assessed_images[image_index]
        inspected = set(map(normalize_class_name, self.survey.get_model(image).inspected))
        return self.survey.is_checked(image) or not inspected.isdisjoint(map(normalize_class_name, labels))


def _explain_sizes(has_grown: bool, previous: DefectSize, current: DefectSize) -> str:
    """A remark if the two sizes seem to contradict the status, as when the photos frame the defect differently."""
    before, after = (size.length or size.area or size.extent or 0 for size in (previous, current))
    is_consistent = after >= before if has_grown else math.isclose(before, after, rel_tol=0.1)
    return "" if is_consistent else "the status is that of the part that both surveys show, whatever their scales"


def build_comparison(
    previous: ComparedSurvey, current: ComparedSurvey, registrations: Sequence[Registration], previous_name: str
) -> Comparison:
    results, previous_observations = [], list_observations(previous.survey)
    for change in changes.compare_findings(previous_observations, list_observations(current.survey), registrations):
        subject, other, other_name = (
            (current, previous, "previous") if change.current_id else (previous, current, "current")
        )
        labels, remark = subject.get_defect(change.current_id or change.previous_id or 0).labels, ""
        if change.status == "not_photographed":
            remark = f"no photo of the {other_name} survey could be matched to this location"
        elif change.other_image_index is not None and not other.has_searched(change.other_image_index, labels):
            remark = f"the {other_name} survey did not search for this class, so nothing may have changed"
        elif change.previous_id and change.current_id:
            sizes = previous.get_defect(change.previous_id).size, current.get_defect(change.current_id).size
            remark = _explain_sizes(change.status == "grown", *sizes)
        sides = previous.build_side(change.previous_id, change), current.build_side(change.current_id, change)
        results.append(Change(_STATUSES[change.status], labels, *sides, remark))
    return Comparison(previous_name, results)
