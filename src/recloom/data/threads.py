"""Using several cores to read. Arrow, NumPy and Numba all release the GIL."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")

_MIN_ROWS = 4096  # for fewer, handing the work over costs more than doing it


def thread_count() -> int:
    return int(min(pa.cpu_count(), 16))


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_count(), "recloom-data")


def each(function: Callable[[T], R], items: Sequence[T], rows: int) -> list[R]:
    """`function` of each item, where that is work on so many rows. The first error is raised."""
    run = map if rows < _MIN_ROWS else _pool(os.getpid()).map
    return list(run(function, items))


def ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, of which another thread always fetches the next."""
    wrapped = ((item,) for item in items)
    with ThreadPoolExecutor(1, "recloom-reader") as reader:
        coming = reader.submit(next, wrapped, ())
        while fetched := coming.result():
            coming = reader.submit(next, wrapped, ())
            yield from fetched
