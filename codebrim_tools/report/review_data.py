"""A survey as the review front end reads it. report.html embeds this data, and the server sends it on request."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict, replace

from codebrim_tools.imaging.draw import Outline, get_class_color
from codebrim_tools.measurement.scale import Scale
from codebrim_tools.report.sizes import format_size
from codebrim_tools.report.survey_tables import get_reference_resolution
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.survey.conditions import ConditionLimits, suggest_state
from codebrim_tools.survey.defects import Defect
from codebrim_tools.survey.elements import assign_images
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.records import ImageResult, StoredFinding
from codebrim_tools.survey.results import Survey, get_aashto_code
from codebrim_tools.survey.units import UnitSystem
from codebrim_tools.system.errors import CodebrimError

_IMAGE_FIELDS = ("name", "digest", "size", "taken", "position", "corrections", "tile")


def _format_svg_path(outline: Outline) -> str:
    """Relative coordinates, which take half the characters."""
    offsets = (" ".join(str(b - a) for a, b in zip(contour, contour[2:], strict=False)) for contour in outline)
    return "".join(f"M{x} {y}l{steps or '0 0'}z" for (x, y, *_), steps in zip(outline, offsets, strict=True))


def _format_scale(scale: Scale) -> str:
    location = " at the reference" * bool(scale.corners)
    source = "given" if scale.source == "mm_per_pixel" else scale.source.replace("_", " ")
    return f"{get_reference_resolution(scale):.3g} mm per pixel{location} ({source})"


def _attach_source_box(finding: StoredFinding, item: ReviewItem) -> StoredFinding:
    """A part of a cut finding shows the scores of its source, and not its pictures."""
    return replace(finding, box=replace(item.box, crop=None, heatmap=None)) if item.cuts and item.box else finding


def _describe_class(name: str, index: int, inspected_count: int, image_count: int) -> dict[str, Any]:
    coverage = f" (inspected in {inspected_count} of {image_count} images)" * (inspected_count < image_count)
    return {
        "name": name,
        "title": name + (coverage if inspected_count else " (not inspected)"),
        "color": get_class_color(index),
        "code": get_aashto_code(name),
        "isInspected": bool(inspected_count),
        "isThin": is_thin_class(name),
    }


def find_image_elements(survey: Survey) -> dict[str, str]:
    """The element id of each image that has one; none while an assignment is ambiguous, which `report` explains."""
    table = survey.review.element_table
    if table.elements:
        with suppress(CodebrimError):
            return assign_images([image.name for image in survey.record.photos], table.elements, table.assignments)
    return {}


def describe_images(survey: Survey, without_preview: Collection[str] = ()) -> list[dict[str, Any]]:
    causes = {failure.name: failure.cause for failure in survey.record.failures}
    return [
        {
            **{key: getattr(image, key) for key in _IMAGE_FIELDS},
            "preview": None if image.name in without_preview else image.preview,
            "qualityIssues": image.quality_issues,
            "isUnfamiliar": image.is_unfamiliar,
            "scale": _format_scale(scale) if (scale := survey.get_scale(image)) else None,
            "failure": causes.get(image.name),
            "uninspectedClasses": survey.list_uninspected_classes(image),
            "findings": list(map(_attach_source_box, image.findings, survey.items[image.name])),
        }
        for image in survey.record.photos
    ]


def build_index(survey: Survey, units: UnitSystem, without_preview: Collection[str] = ()) -> dict[str, Any]:
    """Everything but the findings' details. It needs neither masks nor measurements."""
    counts, image_count = survey.count_inspected_images(), len(survey.inspected_images)
    groups = sorted(sorted(group) for group in set(survey.groups.values()) if len(group) > 1)
    return {
        "classes": [_describe_class(name, index, counts[name], image_count) for index, name in enumerate(counts)],
        "review": survey.review,
        "images": describe_images(survey, without_preview),
        "groups": [{"numbers": group, "isConfirmed": survey.is_merge_confirmed(group[0])} for group in groups],
        "elements": [asdict(element) | {"id": element.id} for element in survey.review.element_table.elements],
        "imageElements": list(find_image_elements(survey).items()),
        "failureCount": len(survey.record.failures),
        "units": units,
    }


def describe_findings(
    survey: Survey, image: ImageResult, image_elements: Mapping[str, str], units: UnitSystem, limits: ConditionLimits
) -> dict[int, dict[str, Any]]:
    """The details of each finding, by number. They apply while it has their `xyxy`, `shape` and `labels`."""
    materials, details = {element.id: element.material for element in survey.review.element_table.elements}, {}
    for item in survey.items[image.name]:
        material = materials.get((item.decision and item.decision.element) or image_elements.get(image.name, ""))
        sizes = {label: survey.measurements[item.number, label].size for label in item.labels}
        defects = (Defect(number=item.number, labels=[label], views=[], size=size) for label, size in sizes.items())
        suggestions = [suggest_state(defect, material, limits) for defect in defects]
        mask = next(filter(None, (survey.get_mask(image, item, label) for label in item.labels)), None)
        details[item.number] = {
            "xyxy": item.xyxy,
            "shape": item.decision and item.decision.shape,
            "labels": item.labels,
            "sizes": list(dict.fromkeys(format_size(size, units) for size in sizes.values())),
            "outline": mask and _format_svg_path(mask.outline),
            # A label without a state may be in a worse one than 1.
            "suggestedState": max(suggestions, key=lambda suggestion: suggestion.state or 1.5).state,
            "remarks": list(dict.fromkeys(remark for suggestion in suggestions for remark in suggestion.remarks)),
        }
    return details
