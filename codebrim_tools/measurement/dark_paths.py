"""The darkest connected path through an array of pixels or of intensity profiles."""

import numpy as np

from codebrim_tools.structures.boxes import Array

_CLOSING_SIZES = (9, 61)  # pixels: for a hairline crack, and for the widest that can be measured


def compute_darkness(gray: Array, is_rowwise: bool = False) -> Array:
    """(H, W): how much darker each value is than both its sides, as a fraction of them; 0 at the median.

    With `is_rowwise`, only the sides within the value's row count.
    """
    import cv2

    kernels = [np.ones((1 if is_rowwise else size, size), np.uint8) for size in _CLOSING_SIZES]
    backgrounds = sum(cv2.morphologyEx(gray, cv2.MORPH_CLOSE, kernel) for kernel in kernels) / np.float32(len(kernels))
    darkness = (backgrounds - gray) / np.maximum(backgrounds, 1)
    return np.asarray(darkness - np.median(darkness[::3, ::3]))


def estimate_noise(darkness: Array) -> float:
    """The robust standard deviation of a result of `compute_darkness`."""
    return 1.4826 * float(np.median(np.abs(darkness[::3, ::3]))) + 0.001


def find_darkest_path(darkness: Array, step_cost: float, max_step: int) -> Array:
    """The column (N,) in each row of the path through `darkness` (N, K) with the largest sum.

    The path moves by at most `max_step` columns for each row, at `step_cost` for each column.
    """
    from numpy.lib.stride_tricks import sliding_window_view

    steps = np.arange(-max_step, max_step + 1)
    totals, costs = np.full(darkness.shape[1] + 2 * max_step, -np.inf), step_cost * np.abs(steps)[:, None]
    inner, windows = totals[max_step:-max_step], sliding_window_view(totals, darkness.shape[1])
    inner[:], choices = 0, []
    for row in darkness:
        candidates = windows - costs
        choices.append(candidates.argmax(0).astype(np.int8))
        inner[:] = candidates.max(0) + row
    columns = [inner.argmax()]
    for choice in choices[:0:-1]:
        columns.append(columns[-1] + steps[choice[columns[-1]]])
    return np.array(columns[::-1])


def find_max_sum_interval(values: Array) -> slice:
    sums = np.concatenate([[0], values.cumsum()])
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return slice(int(sums[: stop + 1].argmin()), stop)
