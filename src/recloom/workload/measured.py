"""Ids that come back as often as was measured, whatever the reason.

Independent draws cannot give sessions that repeat a user, ids that drift with time, or a small
data set that is read once through. Here the rows form classes, and each class is read round and
round: all of its rows once in each period of so many batches. A window of w batches then holds
`rows * min(1, w / period)` of a class, and a sum of such terms can follow any measured curve.
"""

import math

import numpy as np

from recloom.workload import histograms
from recloom.workload.fields import Reuse
from recloom.workload.histograms import Floats, Integers
from recloom.workload.zipf import ZipfRanks

GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, modulo 1
_PERIODS = np.unique(np.round(2 ** np.arange(0, 20.1, 0.5)))
_BATCH_TOLERANCE, _WINDOW_TOLERANCE = 0.01, 0.04
_NEAR = 0.15  # a batch within this of the mean size counts as one of the recorded kind


def _measurements(reuse: Reuse) -> tuple[float, Floats, Floats]:
    """A batch's lookups; then the lengths of windows, from 1, and their distinct rows."""
    counts, amounts = np.array(reuse.repeats).T
    lengths, distinct = np.array([(1, amounts.sum()), *reuse.windows], np.float64).T
    return float(counts @ amounts), lengths, distinct


def is_zipf(reuse: Reuse, zipf: ZipfRanks) -> bool:
    """Whether independent draws give the measurements, batch after batch."""
    lookups, lengths, distinct = _measurements(reuse)
    errors = np.abs(zipf.distinct(lookups * lengths) / distinct - 1)
    one, two = zipf.distinct(lookups * np.array([1.0, 2.0]))
    scatter = math.sqrt(max(0, min(two - one, 2 * one - two))) / one
    return bool(max(errors[0], scatter) <= _BATCH_TOLERANCE and errors.max() <= _WINDOW_TOLERANCE)


class MeasuredRanks:
    """Draws ranks. The fitted distribution shapes the curve between and beyond the measurements."""

    def __init__(self, reuse: Reuse, zipf: ZipfRanks, rows: int, rng: np.random.Generator) -> None:
        self._lookups, lengths, distinct = _measurements(reuse)
        periods = np.union1d(_PERIODS, lengths)
        correction = np.interp(
            np.log(periods), np.log(lengths), distinct / zipf.distinct(self._lookups * lengths)
        )
        curve = np.minimum(zipf.distinct(self._lookups * periods) * correction, rows)
        curve = np.minimum(curve, _ceiling(periods, lengths, distinct))
        self._sizes, self._rates = _classes(periods, curve, rows)
        self._firsts = self._sizes.cumsum() - self._sizes
        self._cursors, self._phase = rng.integers(self._sizes), rng.random()

        self._extras = np.array(sorted(reuse.repeats, reverse=True)) - [1, 0]
        self._singles = sum(amount for count, amount in reuse.repeats if count == 1)
        self._waiting = np.empty(0, np.int64)

    def draw(self, count: int, rng: np.random.Generator) -> Integers:
        if count and abs(count - self._lookups) <= max(1, _NEAR * self._lookups):
            return self._batch(count, rng)
        # Another batch size cuts the same stream of ids in other places.
        size = max(1, round(self._lookups))
        more = [self._batch(size, rng) for _ in range(-((len(self._waiting) - count) // size))]
        stream: Integers = np.concatenate([self._waiting, *more])
        self._waiting = stream[count:]
        return stream[:count]

    def _batch(self, count: int, rng: np.random.Generator) -> Integers:
        # One more lookup finds a new row as often as a lookup is its row's only one.
        usual = self._rates.sum()
        more = np.clip(usual + (count / self._lookups - 1) * self._singles, 1, count) - usual
        room = self._rates * (1 - self._rates / self._sizes) if more > 0 else self._rates
        rates = (self._rates + room * more / max(room.sum(), 1e-9)).clip(0) * (1 + 1e-9)
        self._phase = (self._phase + GOLDEN) % 1
        taken = histograms.round_together(np.append(0, rates.cumsum()), self._phase)
        taken = np.minimum(taken, self._sizes)
        steps = np.arange(taken.sum()) + (self._cursors - taken.cumsum() + taken).repeat(taken)
        ranks: Integers = (self._firsts.repeat(taken) + steps % self._sizes.repeat(taken))[:count]
        self._cursors = (self._cursors + taken) % self._sizes
        # The rows that come back soonest also repeat the most within a batch.
        ranks = ranks.repeat(1 + histograms.deal(self._extras, len(ranks), count - len(ranks), rng))
        rng.shuffle(ranks)
        return ranks


def _corners(lengths: Floats, distinct: Floats) -> Floats:
    """Of the least concave, rising curve from the origin that covers these points: [2, corners]."""
    corners = [(0.0, 0.0)]
    for x, y in zip(lengths.tolist(), np.maximum.accumulate(distinct).tolist(), strict=True):
        while len(corners) > 1:
            (x0, y0), (x1, y1) = corners[-2:]
            if (y1 - y0) * (x - x1) > (y - y1) * (x1 - x0):
                break
            corners.pop()
        corners.append((x, y))
    return np.array(corners).T


def _ceiling(periods: Floats, lengths: Floats, distinct: Floats) -> Floats:
    """The highest that a concave, rising curve through the measurements can be at each period."""
    x, y = np.append(0, lengths), np.append(0, np.interp(lengths, *_corners(lengths, distinct)))
    lines = y[1:] + np.diff(y) / np.diff(x) * (periods[:, None] - x[1:])
    between = (periods[:, None] > x[:-1]) & (periods[:, None] < x[1:])
    ceiling: Floats = np.where(between, y[1:], lines).min(1)
    return ceiling


def _classes(periods: Floats, curve: Floats, rows: int) -> tuple[Integers, Floats]:
    """Each class's rows, and how many of them a batch reads."""
    periods, curve = _corners(periods, curve)
    rates = -np.diff(np.diff(curve) / np.diff(periods), append=0)
    edges = np.append(0, (rates * periods[1:]).cumsum())
    whole = np.unique(np.append(edges.round(), np.ceil(edges[-1])).clip(0, rows))
    rates = np.diff(np.interp(whole, edges, np.append(0, rates.cumsum())))
    return np.diff(whole).astype(np.int64), rates
