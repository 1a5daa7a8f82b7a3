"""Pits and holes that a crack runs through. They are part of its length, and not of its width."""

from collections.abc import Sequence

import numpy as np

from codebrim_tools.structures.boxes import Array

_MIN_WIDTH_RATIO = 3  # of a pit to the crack's median
_MAX_ELONGATION = 7  # of a pit: its length at half its width, over that width
_MIN_WIDTH_PX = 1.5
_MARGIN_PX = 4


def _find_track_pits(widths: Array, min_width: float) -> Array:
    """From the widest point down, so that a hole does not hide a wide section of the crack around it."""
    is_pit, is_visited = np.zeros(len(widths), bool), widths <= min_width
    while not is_visited.all():
        peak = int(np.where(is_visited, -1, widths).argmax())
        bounds = np.flatnonzero(np.concatenate([[True], is_pit | (widths < widths[peak] / 2), [True]]))
        start, stop = bounds[bounds <= peak][-1], bounds[bounds > peak + 1][0] - 1
        if stop - start < _MAX_ELONGATION * widths[peak]:
            margin = _MARGIN_PX + round(widths[peak] / 2)
            start, stop = max(start - margin, 0), stop + margin
            is_pit[start:stop] = True
        is_visited[start:stop] = True
    return is_pit


def find_pits(widths: Sequence[Array]) -> Array:
    """Bool, for the concatenated `widths` (N,) in pixels of each branch of one crack. It is never all True."""
    median = float(np.median(all_widths := np.concatenate(widths)))
    min_width = max(_MIN_WIDTH_RATIO * median, _MIN_WIDTH_PX)
    return np.asarray(
        np.concatenate([_find_track_pits(values, min_width) for values in widths]) & (all_widths > median)
    )
