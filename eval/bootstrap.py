"""Bootstrap confidence intervals. Images are resampled, since the boxes of one image are correlated."""

import numpy as np

from codebrim_tools.eval.protocols import MatchResult, compute_average_precision
from codebrim_tools.structures.boxes import Array

RESAMPLE_COUNT = 1000


def sample_image_weights(image_count: int, seed: int = 0) -> Array:
    """(images, RESAMPLE_COUNT): the count of each image in each resample. Paired comparisons use the same weights."""
    resamples = np.random.default_rng(seed).integers(image_count, size=(RESAMPLE_COUNT, image_count))
    counts = [np.bincount(resample, minlength=image_count) for resample in resamples]
    return np.ascontiguousarray(np.transpose(counts), np.float32)


def resample_aps(result: MatchResult, weights: Array) -> Array:
    """(C, resamples): AP per class in each resample; NaN where it holds no ground truth box of the class."""
    from scipy.sparse import csr_array

    def sum_weights(rows: Array, images: Array, count: int) -> Array:
        return csr_array((np.ones(len(rows), np.float32), (rows, images)), (count, len(weights))) @ weights

    ground_truth = result.ground_truth[result.is_counted]
    counts = sum_weights(ground_truth.label, ground_truth.image, result.class_count)
    aps, protocol = np.zeros(counts.shape), result.protocol
    for threshold_index in range(len(protocol.thresholds)):
        true_positive, false_positive = result.classify_detections(threshold_index)
        for label, rows in enumerate(result.get_class_slices()):
            # The curve matters only where it steps up, so the detections between two true positives are summed first.
            points = np.unique(result.find_tie_ends(rows)[true_positive[rows]])
            step, images = np.searchsorted(points, np.arange(rows.stop - rows.start)), result.detections.image[rows]
            masks = true_positive[rows], false_positive[rows] & (step < len(points))
            tp, fp = (sum_weights(step[mask], images[mask], len(points)).cumsum(0) for mask in masks)
            aps[label] += compute_average_precision(tp, fp, counts[label], protocol.points) / len(protocol.thresholds)
    return aps if protocol.name == "darknet" else np.where(counts > 0, aps, np.nan)


def resample_map(aps: Array) -> Array:
    defined_count = (~np.isnan(aps)).sum(0)
    return np.nansum(aps, 0) / np.where(defined_count, defined_count, np.nan)


def compute_interval(values: Array) -> tuple[float, float]:
    """The middle 95% of the resampled values that are defined."""
    values = values[~np.isnan(values)]
    low, high = np.percentile(values, [2.5, 97.5]) if len(values) else (np.nan, np.nan)
    return float(low), float(high)
