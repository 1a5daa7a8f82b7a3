"""What has changed between the findings of two surveys."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from codebrim_tools.measurement.correspondence import (
    Correspondence,
    Observation,
    Projection,
    group_by_image,
    iter_correspondences,
    project_observations,
)
from codebrim_tools.measurement.homography import transform_points
from codebrim_tools.measurement.registration import Registration, is_inside_image
from codebrim_tools.structures.boxes import Array, Size

ChangeStatus = Literal["new", "grown", "unchanged", "not_found_again", "not_photographed"]

_MIN_PHOTOGRAPHED_FRACTION = 0.5
_BORDER_FRACTION = 0.03  # of an image's shorter side; a defect that is cut by the border is easily missed
_MIN_GROWTH_FRACTION = 0.1
_MIN_BOX_GROWTH_FRACTION = 0.25
_COVERAGE_FACTOR = 2  # standard uncertainties


@dataclass(frozen=True, slots=True)
class Change:
    """One defect. Its ids are those of the observations that show it best, or None in a survey that lacks it.

    `not_photographed` means that the other survey, whose id is None, has no registered image of the location.
    """

    status: ChangeStatus
    previous_id: int | None
    current_id: int | None
    other_image_index: int | None = None  # for `new` and `not_found_again`: the other survey's image of the location
    other_xyxy: tuple[float, ...] | None = None  # the location in that image


@dataclass
class _Evidence:
    """What the other survey's images show of one observation's footprint points."""

    observation: Observation
    is_compared: Array  # visible in an image in which a finding matches; others may have missed the defect
    is_covered: Array
    photographed_fraction: float = 0.0  # in the image that shows most of it
    is_truncated: bool = False  # by the border of its own image
    best_view: tuple[int, tuple[float, ...]] | None = None  # that image's index, and the box in it
    matches: list[Correspondence] = field(default_factory=list)

    @property
    def extent_px(self) -> float:
        return float(np.linalg.norm(np.ptp(self.observation.footprint.points, axis=0)))

    @property
    def unmatched_fraction(self) -> float:
        return float((self.is_compared & ~self.is_covered).sum() / max(self.is_compared.sum(), 1))


def _create_evidence(observation: Observation) -> _Evidence:
    point_count = len(observation.footprint.points)
    return _Evidence(observation, np.zeros(point_count, bool), np.zeros(point_count, bool))


def _record_views(
    evidence: list[_Evidence], projections: list[Projection], image_index: int, sizes: tuple[Size, Size], matrix: Array
) -> None:
    """`matrix` maps the projections' points into the other survey's image `image_index`, of size `sizes[1]`."""
    own_size, size = sizes
    for projection in projections:
        entry, points = evidence[projection.index], transform_points(matrix, projection.points[projection.is_visible])
        fraction = is_inside_image(points, size, _BORDER_FRACTION * min(size)).sum() / len(projection.points)
        entry.is_truncated = not is_inside_image(np.reshape(entry.observation.xyxy, (2, 2)), own_size, 3).all()
        if fraction > entry.photographed_fraction:
            entry.photographed_fraction = fraction
            entry.best_view = image_index, (*points.min(0).tolist(), *points.max(0).tolist())


def _group_by_defect(evidence: list[_Evidence]) -> list[list[_Evidence]]:
    groups = defaultdict(list)
    for entry in evidence:
        observation = entry.observation
        groups[observation.id if observation.defect_id is None else observation.defect_id].append(entry)
    return list(groups.values())


def _compute_widening(match: Correspondence) -> float | None:
    """The increase of a crack's width, in standard uncertainties."""
    previous, current, factor = match.first.observation, match.second.observation, match.first.magnification
    if previous.width_px is None or current.width_px is None:
        return None
    # The medians of different parts of a crack are not comparable.
    if min(match.is_first_covered.mean(), match.is_second_covered.mean()) < 0.7:
        return None
    uncertainty = np.hypot(previous.width_uncertainty_px * factor, current.width_uncertainty_px)
    return float((current.width_px - previous.width_px * factor) / max(uncertainty, 1e-6))


def _has_extended(entry: _Evidence, previous: list[_Evidence]) -> bool:
    """Whether more of the finding is added than is lost, by more than the uncertainty of its outline."""
    match = max(entry.matches, key=lambda match: match.score)
    footprint, previous_entry = entry.observation.footprint, previous[match.first.index]
    has_box = footprint.is_box or previous_entry.observation.footprint.is_box
    if footprint.is_box and not previous_entry.observation.footprint.is_box:
        return False  # a box contains more than the defect
    added_points = footprint.points[entry.is_compared & ~entry.is_covered]
    growth = entry.unmatched_fraction - previous_entry.unmatched_fraction
    return bool(
        growth > (_MIN_BOX_GROWTH_FRACTION if has_box else _MIN_GROWTH_FRACTION)
        and np.ptp(added_points, axis=0).max() > match.tolerance_px
    )


def _classify_matched(entries: list[_Evidence], previous: list[_Evidence]) -> Change:
    extended = [entry for entry in entries if entry.matches and _has_extended(entry, previous)]
    matches = [match for entry in extended or entries for match in entry.matches]
    widenings = [widening for match in matches if (widening := _compute_widening(match)) is not None]
    has_grown = extended or (widenings and np.median(widenings) > _COVERAGE_FACTOR)
    best = max(matches, key=lambda match: match.score * match.second.is_visible.sum())
    return Change("grown" if has_grown else "unchanged", best.first.observation.id, best.second.observation.id)


def _classify_unmatched(entries: list[_Evidence], is_previous: bool) -> Change:
    # That the other survey shows most of a truncated fragment does not mean that it shows most of the defect.
    min_extent = _MIN_PHOTOGRAPHED_FRACTION * max(entry.extent_px for entry in entries)
    entries = [entry for entry in entries if not entry.is_truncated or entry.extent_px >= min_extent]
    entry = max(entries, key=lambda entry: entry.photographed_fraction)
    ids = (entry.observation.id, None) if is_previous else (None, entry.observation.id)
    if entry.best_view is None or entry.photographed_fraction < _MIN_PHOTOGRAPHED_FRACTION:
        return Change("not_photographed", *ids)
    return Change("not_found_again" if is_previous else "new", ids[0], ids[1], *entry.best_view)


def compare_findings(
    previous: Sequence[Observation], current: Sequence[Observation], registrations: Sequence[Registration]
) -> list[Change]:
    """One change for each current defect, then one for each previous defect without a match.

    `registrations` are those of `register_surveys`. Sizes are compared through them, so no scale is needed.
    """
    previous_evidence, current_evidence = list(map(_create_evidence, previous)), list(map(_create_evidence, current))
    previous_by_image, current_by_image = group_by_image(previous), group_by_image(current)
    for registration in registrations:
        first = project_observations(registration, previous_by_image[registration.first], is_first=True)
        second = project_observations(registration, current_by_image[registration.second], is_first=False)
        sizes = registration.first_size, registration.second_size
        _record_views(previous_evidence, first, registration.second, sizes, np.eye(3))
        _record_views(current_evidence, second, registration.first, sizes[::-1], np.linalg.inv(registration.matrix))
        for match in iter_correspondences(first, second, registration.error_px):
            for entry, is_visible, is_covered in (
                (previous_evidence[match.first.index], match.first.is_visible, match.is_first_covered),
                (current_evidence[match.second.index], match.second.is_visible, match.is_second_covered),
            ):
                entry.is_compared |= is_visible
                entry.is_covered |= is_covered
                entry.matches.append(match)
    changes = [
        _classify_matched(entries, previous_evidence)
        if any(entry.matches for entry in entries)
        else _classify_unmatched(entries, is_previous=False)
        for entries in _group_by_defect(current_evidence)
    ]
    unmatched = [entries for entries in _group_by_defect(previous_evidence) if not any(e.matches for e in entries)]
    return changes + [_classify_unmatched(entries, is_previous=True) for entries in unmatched]
