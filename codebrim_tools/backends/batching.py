"""Dynamic batching: the rows that concurrent callers submit share the batches of one thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from codebrim_tools.structures.boxes import Array

BatchFunction = Callable[[Array], list[Array]]  # each output has one row for each input row


class DynamicBatcher:
    """Calls `run_batch` with exactly `batch_size` rows, so a row's result does not depend on the callers' timing.

    All calls are made on one thread, since cuDNN's handles and plans are thread-local.
    """

    def __init__(self, run_batch: BatchFunction, batch_size: int) -> None:
        self._run_batch, self._batch_size = run_batch, batch_size
        self._pending: deque[tuple[Array, Future[list[Array]]]] = deque()
        self._executor = ThreadPoolExecutor(1)

    def __call__(self, rows: Array) -> list[Array]:
        requests = [(row, Future[list[Array]]()) for row in rows]
        self._pending.extend(requests)
        self._executor.submit(self._run_pending)
        return [np.stack(outputs) for outputs in zip(*(future.result() for _, future in requests), strict=True)]

    def _run_pending(self) -> None:
        while row_count := min(len(self._pending), self._batch_size):
            rows, futures = zip(*(self._pending.popleft() for _ in range(row_count)), strict=True)
            try:
                outputs = self._run_batch(np.stack(rows + rows[:1] * (self._batch_size - row_count)))
            except Exception as error:
                for future in futures:
                    future.set_exception(error)
            else:
                for index, future in enumerate(futures):
                    future.set_result([output[index] for output in outputs])
