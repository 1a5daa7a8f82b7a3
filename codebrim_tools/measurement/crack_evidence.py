"""Which branches of a mask follow a dark line in the image, and where that line runs inside the mask."""

from dataclasses import dataclass, replace

import numpy as np

from codebrim_tools.measurement.centerlines import Branch, compute_normals, resample_values, smooth_curve
from codebrim_tools.measurement.crack_tracks import MAX_OVERSHOOT_PX, average_rows, filter_median
from codebrim_tools.measurement.dark_paths import (
    compute_darkness,
    estimate_noise,
    find_darkest_path,
    find_max_sum_interval,
)
from codebrim_tools.measurement.sampling import sample_profiles
from codebrim_tools.structures.boxes import Array

_PROFILE_RADIUS = 80
_OFF_MASK_PX = 3  # how far the line may be outside its mask
_MIN_CONTRAST_TO_NOISE = 4.0
_MIN_RELATIVE_DARKNESS = 0.25  # of the upper quartile of the whole crack
_EVIDENCE_WINDOW_PX = 21
_MIN_LENGTH_PX = 10
_MIN_ELONGATION = 8  # length over half width; a more compact mask does not show a line by its shape


@dataclass(frozen=True, slots=True)
class Evidence:
    branch: Branch  # moved onto the darkest line
    darkness: Array  # (N,) along it
    noise: float  # of the darkness of its surroundings

    @property
    def is_significant(self) -> bool:
        return bool(np.median(self.darkness) > _MIN_CONTRAST_TO_NOISE * self.noise)


def find_dark_line(image: Array, branch: Branch) -> Evidence:
    """The darkest smooth line within `branch.half_widths` of `branch`, which keeps its course on a plain surface."""
    normals, offsets = compute_normals(branch.points), np.arange(-_PROFILE_RADIUS, _PROFILE_RADIUS + 1)
    darkness = compute_darkness(average_rows(sample_profiles(image, branch.points, normals, offsets)), is_rowwise=True)
    noise, radii = estimate_noise(darkness), branch.half_widths + _OFF_MASK_PX
    is_searched = np.abs(offsets) <= radii.max()
    darkness, offsets = darkness[:, is_searched], offsets[is_searched]
    distances = np.abs(offsets) / radii[:, None]
    columns = find_darkest_path(darkness - noise * distances**2 - (distances > 1), 2 * noise, 1)
    points = smooth_curve(branch.points + normals * offsets[columns, None], 3)
    values = filter_median(darkness[np.arange(len(columns)), columns], _EVIDENCE_WINDOW_PX)
    moved = replace(branch, points=points, half_widths=resample_values(branch.half_widths, len(points)))
    return Evidence(moved, resample_values(values, len(points)), noise)


def _trim_branch(evidence: Evidence, min_darkness: float) -> Branch | None:
    """Without the ends that show no dark line, apart from an overshoot in which the tip is located later."""
    branch, threshold = evidence.branch, min(min_darkness, _MIN_CONTRAST_TO_NOISE * evidence.noise)
    interval = find_max_sum_interval(np.where(evidence.darkness >= threshold, 1, -1))
    if interval.stop - interval.start < _MIN_LENGTH_PX:
        return None
    start, stop = max(interval.start - MAX_OVERSHOOT_PX, 0), interval.stop + MAX_OVERSHOOT_PX
    return Branch(branch.points[start:stop], branch.half_widths[start:stop], branch.starts_at_junction and not start)


def select_branches(image: Array, branches: list[Branch]) -> list[Branch]:
    """The parts of `branches`, which are those of one crack, that the image supports; else the longest branch."""
    if not branches:
        return []
    entries = [find_dark_line(image, branch) for branch in branches]
    lines = [
        entry
        for entry in entries
        if entry.is_significant or len(entry.darkness) > _MIN_ELONGATION * entry.branch.mask_radius
    ]
    reference = float(np.quantile(np.concatenate([entry.darkness for entry in lines or entries]), 0.75))
    selected = [branch for entry in lines if (branch := _trim_branch(entry, _MIN_RELATIVE_DARKNESS * reference))]
    return selected or [max(entries, key=lambda entry: len(entry.darkness)).branch]
