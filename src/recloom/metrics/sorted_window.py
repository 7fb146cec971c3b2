"""A window's rows in the order of their scores, kept from one `compute` to the next."""

import numpy as np

from recloom.metrics.definitions import Array
from recloom.metrics.history import History
from recloom.metrics.kernels import sorting

# The history keeps this share of a window beyond it, so that it still has the rows that have left.
SPARE = 0.125


class SortedWindow:
    def __init__(self) -> None:
        self._room = np.empty(0, np.int64)
        self._count: int | None = None  # This is how many rows the room holds, if it is of use.
        self._first = self._end = 0  # These are those rows' places in the stream.

    def packed(self, history: History, rows: int) -> Array | None:
        """Give the newest rows as `sorting.in_order` would. The next call overwrites them."""
        first, end, count = history.total - rows, history.total, self._count
        self._count = None
        if len(self._room) < rows:
            self._room, count = np.empty(2 * rows, np.int64), None  # Unused pages cost nothing.
        overlaps = end - history.size <= self._first <= first <= self._end
        if count is not None and overlaps and end - self._end <= SPARE * rows:
            leaving = sorting.in_order(history.between(self._first, first))
            coming = sorting.in_order(history.between(self._end, end))
            if leaving is not None and coming is not None:
                self._count = sorting.exchange(self._room, count, leaving, coming)
        elif (packed := sorting.in_order(history.between(first, end), self._room)) is not None:
            self._count = len(packed)
        self._first, self._end = first, end
        return None if self._count is None else self._room[: self._count]
