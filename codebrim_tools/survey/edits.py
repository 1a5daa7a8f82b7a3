"""A user's changes to a survey: a review file, the report's heading, and the removal of images."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from codebrim_tools.storage.files import read_record
from codebrim_tools.survey.field_versions import FIELDS
from codebrim_tools.survey.records import Decision, Review
from codebrim_tools.survey.regions import RegionReader
from codebrim_tools.survey.shapes import store_shape_masks
from codebrim_tools.survey.store import SurveyStore
from codebrim_tools.survey.units import UNITS
from codebrim_tools.system.errors import CodebrimError


def validate_decision(decision: Decision, image_size: Sequence[float]) -> None:
    (x1, y1, x2, y2), (width, height) = decision.xyxy, image_size
    if not (0 <= x1 <= x2 <= width and 0 <= y1 <= y2 <= height):
        raise CodebrimError(f"a box on {decision.image} lies outside the image")
    if shape := decision.shape:
        points = np.array(shape.points)
        low, high = ((0, 0), image_size) if decision.part else ((x1, y1), (x2, y2))  # a part has the whole shape
        is_inside = (points >= low).all() and (points <= high).all()
        if not is_inside or np.ptp(points, axis=0).max() < 1 or (shape.kind == "polygon" and len(points) < 3):
            raise CodebrimError(f"a {shape.kind} on {decision.image} is degenerate or lies outside its box")
    if not decision.labels or not all(label.splitlines() == [label] for label in decision.labels):
        raise CodebrimError(f"a finding on {decision.image} has no usable label")
    if decision.quantity and decision.quantity[1] not in UNITS:
        raise CodebrimError(f"a quantity on {decision.image} has the unknown unit {decision.quantity[1]!r}")


def validate_review(review: Review, sizes: Mapping[str, Sequence[float]]) -> None:
    """`sizes` are those of the images, by digest."""
    for decision in review.decisions.values():
        size = sizes.get(decision.digest, decision.xyxy[2:])
        validate_decision(decision, size)
        for conflict in decision.conflicts:
            values = {name: getattr(conflict, name) for name in FIELDS[conflict.field]}
            if conflict.version.time > decision.time or any(values.get(name, 0) is None for name in ("status", "xyxy")):
                raise CodebrimError(f"a conflict on {decision.image} is malformed")
            validate_decision(replace(decision, **values), size)
    for scale in (entry.scale for entry in review.scales.values() if entry.scale):
        if len(scale.homography) != 9 or len(scale.corners) not in (0, 4) or not np.linalg.det(scale.matrix):
            raise CodebrimError("a scale is malformed")
    for element in review.element_table.elements:
        if element.unit not in UNITS or element.total_quantity <= 0:
            raise CodebrimError(f"element {element.id!r} has no valid quantity and unit")


def import_review(store: SurveyStore, path: Path) -> None:
    """Validate the review file at `path` against the stored images, and apply it."""
    review = read_record(path, Review)
    sizes = {image.result.digest: image.result.size for image in store.list_images()}
    digests = {decision.digest for decision in review.decisions.values()} | review.checked.keys() | review.scales.keys()
    if review.survey != store.get_setting("id"):
        if digests.isdisjoint(sizes):
            raise CodebrimError(f"{path}: is the review of another survey, with none of these images; check both paths")
        review = replace(review, merges={}, matches={})  # they refer to that survey's finding numbers
    try:
        validate_review(review, sizes)
    except CodebrimError as error:
        raise CodebrimError(f"{path}: {error}; save the review again") from error
    store.apply_review(review)
    store_shape_masks(store, RegionReader(store.directory))


def update_heading(store: SurveyStore, **fields: str | None) -> None:
    """Set those `fields` of the heading that are not None."""
    if changes := {name: value for name, value in fields.items() if value is not None}:
        review = store.read_review(())
        heading = replace(review.heading, time=max(time.time(), review.heading.time + 0.001), **changes)
        store.apply_review(Review(survey=review.survey, heading=heading))


def select_names(selectors: Iterable[str], names: Collection[str]) -> set[str]:
    """Each selector is the name of an image, of a directory or of a video, and must match one of `names`."""
    selected = set()
    for selector in selectors:
        prefixes = f"{selector.removesuffix('/')}/", f"{selector}@"
        if not (matches := {name for name in names if name == selector or name.startswith(prefixes)}):
            raise CodebrimError(f"the survey has no image {selector}; use a name from the image column of photos.csv")
        selected |= matches
    return selected


def remove_selected_images(store: SurveyStore, selectors: Iterable[str]) -> None:
    images, failures = [image for image in store.list_images() if not image.is_removed], store.list_failures()
    names = [*(image.result.name for image in images), *(failure.name for failure in failures)]
    selected = select_names(selectors, names)
    with store.transaction():
        store.save_images([image._replace(is_removed=True) for image in images if image.result.name in selected])
        store.replace_failures(failure for failure in failures if failure.name not in selected)
