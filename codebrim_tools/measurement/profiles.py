"""A crack's width from intensity profiles across it.

Blur preserves the integral of the relative darkness, 1 - intensity / background, which is the width times the contrast
of the crack's interior. That contrast is visible only in a crack wider than the blur; otherwise a prior applies.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from codebrim_tools.structures.boxes import Array

PROFILE_RADIUS = 15
OFFSETS = np.arange(-PROFILE_RADIUS, PROFILE_RADIUS + 1)
_MIN_NOISE = 0.0003  # of the relative darkness: the spacing of the templates


@dataclass(frozen=True, slots=True)
class WidthModel:
    """Constants that scripts/benchmark_measurement.py fits."""

    prior_contrast: float = 0.88
    prior_deviation: float = 0.1
    noise_inflation: float = 2.0  # residuals are correlated, so they overstate the evidence
    margin: float = 2.5  # samples that are integrated beyond the half-depth points


def find_dips(darkness: Array, search_radius: float) -> tuple[Array, Array]:
    """The offset from the middle column, and the full width at half depth, of the darkest dip in each row (N, K)."""
    rows, columns = np.arange(len(darkness)), np.arange(darkness.shape[1], dtype=np.int16)
    middle = len(columns) // 2
    radius = min(round(search_radius), middle - 1)
    peaks = darkness[:, middle - radius : middle + radius + 1].argmax(1) + middle - radius
    half_depths = darkness[rows, peaks] / 2
    is_outside = darkness < half_depths[:, None]
    is_outside[:, [0, -1]] = True
    left = len(columns) - 1 - (is_outside & (columns < peaks[:, None]))[:, ::-1].argmax(1)
    right = (is_outside & (columns > peaks[:, None])).argmax(1)
    edges = []
    for outer, step in ((left, 1), (right, -1)):
        outer_values, inner_values = darkness[rows, outer], darkness[rows, outer + step]
        fractions = (half_depths - outer_values) / np.maximum(inner_values - outer_values, 1e-6)
        edges.append(outer + step * np.clip(fractions, 0, 1))
    return (edges[0] + edges[1]) / 2 - middle, edges[1] - edges[0]


def _compute_darkness(profiles: Array, model: WidthModel) -> tuple[Array, Array, Array]:
    """The relative darkness (N, K), the dip's center (N,), and the weights (N, K) of its integration window."""
    centers, widths = find_dips(np.median(profiles, axis=1, keepdims=True) - profiles, 3)
    radii = np.minimum(widths / 2 + model.margin, PROFILE_RADIUS - 4)
    window = np.clip(radii[:, None] + 0.5 - np.abs(OFFSETS - centers[:, None]), 0, 1)
    outside_values = np.sort(np.where(window == 0, profiles, np.inf), axis=1)
    backgrounds = np.take_along_axis(outside_values, (window == 0).sum(1, keepdims=True) // 2, 1)
    return (backgrounds - profiles) / np.maximum(backgrounds, 1), centers, window


def integrate_darkness(profiles: Array, model: WidthModel) -> Array:
    """Width times contrast (N,), in samples, of `profiles` (N, 31) whose dips are near the middle."""
    darkness, _, window = _compute_darkness(profiles, model)
    return (np.maximum(darkness, 0) * window).sum(1)


@cache
def _build_templates() -> Array:
    """(T, K): rectangles of unit contrast, blurred by Gaussians."""
    from scipy.special import ndtr

    widths, sigmas = (
        grid.reshape(-1, 1) for grid in np.meshgrid(np.geomspace(0.1, 20, 140), np.geomspace(0.35, 3.5, 60))
    )
    return (ndtr((OFFSETS + widths / 2) / sigmas) - ndtr((OFFSETS - widths / 2) / sigmas)).astype(np.float32)


def estimate_contrasts(profiles: Array, model: WidthModel) -> tuple[Array, Array]:
    """The posterior mean and standard deviation (N,) of the interior's contrast, over blurred rectangles."""
    darkness, centers, _ = _compute_darkness(profiles, model)
    centered_rows = [np.interp(OFFSETS + center, OFFSETS, row) for center, row in zip(centers, darkness, strict=True)]
    darkness = np.array(centered_rows, np.float32)
    templates = _build_templates()
    products, norms = darkness @ templates.T, (templates**2).sum(1)
    energies = (darkness**2).sum(1, keepdims=True)
    residuals = np.maximum(energies - (products**2 / norms).max(1, keepdims=True), 0)
    variances = model.noise_inflation**2 * (residuals / len(OFFSETS) + _MIN_NOISE**2)
    prior_weights = variances / model.prior_deviation**2
    numerators, precisions = products + prior_weights * model.prior_contrast, norms + prior_weights
    contrasts = numerators / precisions
    log_likelihoods = numerators * contrasts / (2 * variances)
    weights = np.exp(np.maximum(log_likelihoods - log_likelihoods.max(1, keepdims=True), -30)) / np.sqrt(precisions)
    weights /= weights.sum(1, keepdims=True)
    means = (weights * contrasts).sum(1)
    deviations = np.sqrt((weights * ((contrasts - means[:, None]) ** 2 + variances / precisions)).sum(1))
    return np.clip(means, 0.05, 1), deviations
