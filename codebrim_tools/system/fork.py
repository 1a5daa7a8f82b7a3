"""Pure-Python work on a second core, which threads cannot use because of the GIL."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from codebrim_tools.system.parallel import count_cores

T = TypeVar("T")
R = TypeVar("R")
MIN_FORKED_FILES = 200  # fewer files take less time than the fork
# These keep native threads, which `threading` cannot count. NumPy's OpenBLAS stops its threads before a fork.
_THREADED_MODULES = {"torch", "cv2", "openvino", "onnxruntime"}


def _run_worker(task: Callable[[], Any], send: Callable[[Any], None], wait_for_parent: Callable[[], None]) -> None:
    def exit_with_parent() -> None:  # an orphaned worker would hold its inherited directory locks forever
        wait_for_parent()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(BaseException):  # the parent repeats the task, and raises the error itself
        send(task())


@contextmanager
def run_in_background(task: Callable[[], R], enabled: bool) -> Iterator[Callable[[], R]]:
    """Start `task`, which must be safe to repeat, in a forked process; yield a function that returns its result once.

    That function runs `task` itself if the worker fails, or if this process has other threads and so cannot fork.
    """
    can_fork = sys.platform == "linux" and threading.active_count() == 1 and not _THREADED_MODULES & sys.modules.keys()
    if not (enabled and can_fork and count_cores() > 1):
        yield task
        return
    import multiprocessing

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()

    def get_result() -> R:
        with suppress(EOFError, OSError):
            return receiver.recv()
        return task()

    receiver, sender = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(target=_run_worker, args=(task, sender.send, wait_for_parent))
    with receiver:
        with sender:
            worker.start()
        try:
            yield get_result
        finally:
            worker.kill()
            worker.join()


def map_halves(function: Callable[[Sequence[T]], R], files: Sequence[T], enabled: bool) -> tuple[R, R]:
    """`function` of each half of `files`, the second by `run_in_background`."""
    middle = (len(files) + 1) // 2
    with run_in_background(lambda: function(files[middle:]), enabled and len(files) > MIN_FORKED_FILES) as get_result:
        return function(files[:middle]), get_result()
