"""One branch of a mask, moved onto the crack that the image shows, with the width at each point."""

from dataclasses import dataclass, replace

import numpy as np

from codebrim_tools.measurement.centerlines import (
    Branch,
    compute_normals,
    compute_tangents,
    resample_values,
    smooth_curve,
)
from codebrim_tools.measurement.profiles import OFFSETS, WidthModel, estimate_contrasts, find_dips, integrate_darkness
from codebrim_tools.measurement.sampling import sample_profiles
from codebrim_tools.structures.boxes import Array

_SEARCH_OFFSETS = np.arange(-80, 81)  # a 50-pixel crack fits on either side of the mask
MAX_OVERSHOOT_PX = 6  # of a branch beyond the tip of its crack
_SNAP_RADIUS_PX = 2
_MAX_DIP_WIDTH_PX = 70
_MAX_WIDTH_SAMPLES = 8  # a wider crack is sampled more than one pixel apart
_AVERAGED_PROFILE_COUNT = 5
_CONTRAST_SEGMENT_PX, _MAX_CONTRAST_SEGMENTS = 16, 64
_POOLED_NOISE_INFLATION = 1.6
_MIN_CONTRAST_UNCERTAINTY = 0.04
_WIDTH_FLOOR_UNCERTAINTY_PX = 0.2


@dataclass(frozen=True, slots=True)
class Track:
    points: Array  # (N, 2), about one pixel apart
    widths: Array  # (N,), in pixels, along the normal in the image
    width_uncertainties: Array  # (N,)


def filter_median(values: Array, size: int) -> Array:
    """Padded here, since scipy's own padding reads out of bounds if `values` is much shorter than `size`."""
    from scipy.ndimage import median_filter

    return median_filter(np.pad(values, size, "reflect"), size)[size:-size]


def average_rows(profiles: Array) -> Array:
    import cv2

    return cv2.blur(profiles, (1, _AVERAGED_PROFILE_COUNT))


def _snap_to_crack(image: Array, points: Array, junction_px: float) -> tuple[Array, Array]:
    """`points` moved to the middle of the nearest dark line, and its full width at half depth at each."""
    normals = compute_normals(points)
    profiles = average_rows(sample_profiles(image, points, normals, _SEARCH_OFFSETS))
    # The darker side limits the background, so that the edge of a shadow is not a wide crack.
    left, right = np.sort(profiles[:, :80:5])[:, 12], np.sort(profiles[:, -1:80:-5])[:, 12]
    backgrounds = np.minimum(np.sort(profiles[:, ::5])[:, 18], np.minimum(left, right))
    shifts, widths = find_dips(backgrounds[:, None] - profiles, _SNAP_RADIUS_PX)
    # At a tip, in a gap and within `junction_px` of the start, the dip is unreliable: its neighbors' values apply.
    indices = np.arange(len(points))
    depths = backgrounds - profiles[indices, np.rint(shifts).astype(int) + 80]
    is_valid = depths >= 0.5 * np.median(depths)
    end_margin = np.median(widths) / 2
    is_valid &= (indices >= end_margin + junction_px) & (indices[::-1] >= end_margin)
    if is_valid.any():
        shifts, widths = (np.interp(indices, indices[is_valid], values[is_valid]) for values in (shifts, widths))
    # The middle of a hole or a stain is not that of the crack.
    shifts *= np.clip(3 - widths / (np.median(widths) + 2), 0, 1) * (widths < _MAX_DIP_WIDTH_PX)
    widths = filter_median(widths, 21)
    points = points + normals * filter_median(shifts, 7)[:, None]
    smoothed = smooth_curve(points, 2 + np.median(widths) / 4)
    return smoothed, resample_values(widths, len(smoothed))


def _locate_tip(image: Array, points: Array, mask_radius: float, width: float) -> Array:
    """`points` with their last part replaced by a straight segment that ends where the crack's contrast halves.

    A mask overshoots a tip by about its radius. Where the contrast persists, the end of the mask is kept.
    """
    trimmed_count = round(1.5 * mask_radius + 3 + width / 4)
    baseline = max(round(width / 3), 8)
    if len(points) <= trimmed_count + baseline:
        return points
    anchor = points[-1 - trimmed_count]
    direction = compute_tangents(np.stack([points[-1 - trimmed_count - baseline], anchor]))[0]
    distances = np.arange(-baseline, trimmed_count + 6)
    line = anchor + distances[:, None] * direction
    offsets = np.linspace(-1, 1, 21) * (width + 6)
    profiles = sample_profiles(image, line, compute_normals(line), offsets)
    flanks = np.minimum(profiles[:, :3].mean(1), profiles[:, -3:].mean(1))
    contrasts = flanks - np.sort(profiles[:, 6:15])[:, :3].mean(1)
    excess = contrasts[baseline:] - np.median(contrasts[:baseline]) / 2
    tip_distance = np.concatenate([[0], excess.cumsum()]).argmax() - 0.5
    if tip_distance > distances[-1] - 1:
        return points
    return np.concatenate([points[:-trimmed_count], [anchor + max(tip_distance, 0.1) * direction]])


def _sample_scaled_profiles(image: Array, points: Array, strides: Array) -> Array:
    """(N, 31): each value is the mean over `strides` (N,) pixels along the normal."""
    subsample_count = int(np.ceil(strides.max()))
    offsets = OFFSETS[:, None] + (np.arange(subsample_count) + 0.5) / subsample_count - 0.5
    profiles = sample_profiles(image, points, compute_normals(points) * strides[:, None], offsets.ravel())
    return profiles.reshape(len(points), -1, subsample_count).mean(2)


def _estimate_local_contrasts(profiles: Array, model: WidthModel) -> tuple[Array, Array]:
    """The interior's contrast and its standard deviation (N,).

    The mean of all `profiles` has the least noise, so it shows the contrast of a narrower crack than one segment does.
    Within the prior's range, its estimate is the prior of each segment.
    """
    indices = np.arange(len(profiles))
    if len(indices) > 3 * _CONTRAST_SEGMENT_PX:
        mean_profile = profiles[_CONTRAST_SEGMENT_PX // 2 : -_CONTRAST_SEGMENT_PX // 2].mean(0, keepdims=True)
        pooled_contrast = estimate_contrasts(mean_profile, replace(model, noise_inflation=_POOLED_NOISE_INFLATION))[0][
            0
        ]
        model = replace(model, prior_contrast=max(pooled_contrast, model.prior_contrast - 3 * model.prior_deviation))
    segment_count = int(np.clip(len(indices) // _CONTRAST_SEGMENT_PX, 1, _MAX_CONTRAST_SEGMENTS))
    segments = [segment[:_CONTRAST_SEGMENT_PX] for segment in np.array_split(indices, segment_count)]
    estimates = estimate_contrasts(np.stack([profiles[segment].mean(0) for segment in segments]), model)
    centers = [segment.mean() for segment in segments]
    contrasts, deviations = (np.interp(indices, centers, filter_median(values, 3)) for values in estimates)
    return contrasts, deviations


def track_crack(image: Array, branch: Branch, model: WidthModel) -> Track:
    """`branch` is on the crack already: see `crack_evidence.find_dark_line`."""
    junction_px = 2 * branch.mask_radius + 4 if branch.starts_at_junction else 0
    points, dip_widths = _snap_to_crack(image, branch.points, junction_px)
    width = float(np.median(dip_widths))
    mask_radius = min(branch.mask_radius, width / 2 + MAX_OVERSHOOT_PX)
    points = _locate_tip(image, points, mask_radius, width)
    if not branch.starts_at_junction:
        points = _locate_tip(image, points[::-1], mask_radius, width)[::-1]
    points = smooth_curve(np.clip(points, 0, image.shape[1::-1]), 1)
    points, dip_widths = _snap_to_crack(image, points, junction_px)

    strides = np.maximum(dip_widths / _MAX_WIDTH_SAMPLES, 1)
    profiles = _sample_scaled_profiles(image, points, strides)
    contrasts, deviations = _estimate_local_contrasts(profiles, model)
    profiles = average_rows(profiles)
    # Blur only widens a dip, so darkness beyond its half-depth width is that of a chipped edge or a stain.
    max_widths = find_dips(np.median(profiles, axis=1, keepdims=True) - profiles, _SNAP_RADIUS_PX)[1]
    widths = np.minimum(integrate_darkness(profiles, model) / contrasts, max_widths) * strides
    relative_uncertainties = np.hypot(deviations / contrasts, _MIN_CONTRAST_UNCERTAINTY)
    return Track(points, widths, np.hypot(widths * relative_uncertainties, _WIDTH_FLOOR_UNCERTAINTY_PX))
