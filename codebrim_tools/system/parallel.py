"""Ordered maps on a thread pool, with a progress bar."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from codebrim_tools.system.errors import UnreadableImageError
from codebrim_tools.system.logging import create_progress_bar

T = TypeVar("T")
R = TypeVar("R")


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def count_workers() -> int:
    return min(count_cores(), 8)


def map_in_threads(function: Callable[[T], R], items: Sequence[T], description: str) -> Iterator[R]:
    """`map(function, items)` in order, with at most two pending results per thread."""
    thread_count = count_workers() + 1  # one extra, since threads block on I/O, on a model or on the GIL
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count) as pool, create_progress_bar(description, len(items)) as progress_bar:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
                progress_bar.update()
        while pending:
            yield pending.popleft().result()
            progress_bar.update()


def map_readable_images(
    function: Callable[[T], R], items: Sequence[T], description: str, issues: Mapping[str, list[str]]
) -> Iterator[tuple[T, R]]:
    """`map_in_threads`, as (item, result). An item whose image is unreadable is skipped and logged in `issues`."""

    def catch_unreadable(item: T) -> R | UnreadableImageError:
        try:
            return function(item)
        except UnreadableImageError as error:
            return error

    for item, result in zip(items, map_in_threads(catch_unreadable, items, description), strict=True):
        if isinstance(result, UnreadableImageError):
            issues["unreadable"].append(str(result))
        else:
            yield item, result
