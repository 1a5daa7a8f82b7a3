"""A spatial index of boxes, which keeps the merging of tiles linear in the box count."""

import numpy as np

from codebrim_tools.structures.boxes import Array

_BOXES_PER_CELL = 128


class BoxIndex:
    """A uniform grid in which each box of `xyxy` (N, 4) is listed in every cell that it touches."""

    def __init__(self, xyxy: Array) -> None:
        self._members, self._cell_count = np.arange(len(xyxy)), len(xyxy) // _BOXES_PER_CELL
        if self._cell_count <= 1:
            return
        centers = (xyxy[:, :2] + xyxy[:, 2:]) / 2
        self._origin, extent = centers.min(0), np.maximum(np.ptp(centers, axis=0), 1e-9)
        self._cell_size = max(np.sqrt(extent.prod() / self._cell_count), extent.max() / self._cell_count)
        self._shape = (extent / self._cell_size).astype(int) + 1  # columns, rows
        first, last = self._get_cells(xyxy[:, :2]), self._get_cells(xyxy[:, 2:])
        spans = last - first + 1
        counts = spans.prod(1)
        members = np.repeat(self._members, counts)
        offsets = np.arange(len(members)) - (np.cumsum(counts) - counts)[members]
        rows, columns = np.divmod(offsets, spans[members, 0])
        cells = (first[members, 1] + rows) * self._shape[0] + first[members, 0] + columns
        order = np.argsort(cells, kind="stable")
        self._members, self._starts = members[order], np.searchsorted(cells[order], np.arange(self._shape.prod() + 1))

    def _get_cells(self, points: Array) -> Array:
        return np.clip((points - self._origin) / self._cell_size, 0, self._shape - 1).astype(int)

    def split_by_cell(self) -> list[Array]:
        """Each cell's box indices, ascending. Two boxes that touch share at least one cell."""
        return [self._members] if self._cell_count <= 1 else np.split(self._members, self._starts[1:-1])

    def find_candidates(self, box: Array) -> Array:
        """Ascending indices of the boxes that may touch `box` (4,): a superset of those that do."""
        if self._cell_count <= 1:
            return self._members
        (left, top), (right, bottom) = self._get_cells(box.reshape(2, 2)).tolist()
        row_starts = range(top * self._shape[0], (bottom + 1) * self._shape[0], self._shape[0])
        spans = [(self._starts[start + left], self._starts[start + right + 1]) for start in row_starts]
        return np.unique(np.concatenate([self._members[start:end] for start, end in spans]))
