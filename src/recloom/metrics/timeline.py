"""When rows arrived: which of them are in the window, and how long they took."""

import array
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recloom.metrics.definitions import Array

_FIELDS = _UPDATE, _ROWS, _TIMED, _BEGAN, _ENDED = range(5)
_MIN_TRIMMED = 4096 * len(_FIELDS)


class Tick(NamedTuple):
    """One update, on a clock that runs only after the warm-up."""

    update: int
    timed: bool
    began: float
    ended: float


class Clock:
    def __init__(self, warmup: int, seconds: float = 0.0) -> None:
        self.updates, self.seconds = 0, seconds
        self._untimed, self._last = warmup, time.monotonic()

    def tick(self) -> Tick:
        now, began, timed = time.monotonic(), self.seconds, not self._untimed
        if timed:
            self.seconds += now - self._last
        else:
            self._untimed -= 1
        self._last = now
        self.updates += 1
        return Tick(self.updates, timed, began, self.seconds)


class Timeline:
    """A record of each update that may still have rows in the window."""

    def __init__(self, window: int, entries: Array | None = None) -> None:
        self._window = window
        self._replace(np.empty((0, len(_FIELDS))) if entries is None else entries)

    def add(self, tick: Tick, rows: int) -> None:
        if rows:
            self._log.extend((tick.update, rows, tick.timed, tick.began, tick.ended))
            if len(self._log) > self._trim_at:
                self._replace(self.entries())

    def entries(self, origin: int = 0) -> Array:
        """Updates are numbered from `origin`. Saved ones end at 0, where every new set starts."""
        entries = np.array(self._log).reshape(-1, len(_FIELDS))
        entries[:, _UPDATE] -= origin
        needed: Array = entries[_taken(entries[:, _ROWS], self._window) > 0]
        return needed

    def rows(self) -> int:
        return int(self.entries()[:, _ROWS].sum())

    def _replace(self, entries: Array) -> None:
        self._log = array.array("d", entries.tobytes())
        self._trim_at = 2 * len(self._log) + _MIN_TRIMMED


class Share(NamedTuple):
    """One rank's part of a window."""

    rows: int  # its newest so many
    timed: Array  # for each of its updates there, whether it came after the warm-up
    taken: Array  # and how many of its rows are there
    seconds: float


def share(timelines: Sequence[Array], rank: int, window: int, now: float) -> Share:
    """The window is the newest rows of all ranks, taken by update and then by rank."""
    entries = np.concatenate(timelines)
    order = np.argsort(entries[:, _UPDATE], kind="stable")
    taken = np.empty(len(entries), np.int64)
    taken[order] = _taken(entries[order, _ROWS], window)
    own = timelines[rank]
    own_taken = taken[sum(map(len, timelines[:rank])) :][: len(own)]
    seconds = 0.0
    if len(entries):
        oldest = entries[taken > 0, _UPDATE].min()
        cut = entries[:, _UPDATE] == oldest
        for entry in own[own[:, _UPDATE] >= oldest][:1]:
            # An update that is partly in the window brings that part of its time.
            part = taken[cut].sum() / entries[cut, _ROWS].sum() if entry[_UPDATE] == oldest else 1
            seconds = now - entry[_ENDED] + part * (entry[_ENDED] - entry[_BEGAN])
    return Share(int(own_taken.sum()), own[:, _TIMED] > 0, own_taken, seconds)


def _taken(rows: Array, window: int) -> Array:
    """Count how many of each entry's rows are among the last `window`."""
    newer = rows[::-1].cumsum()[::-1] - rows
    taken: Array = np.clip(window - newer, 0, rows)
    return taken
