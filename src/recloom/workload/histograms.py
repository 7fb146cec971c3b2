"""Binning whole numbers, and dealing them out again."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom.workload.fields import Histogram

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

BINS = 2 + 8 * 31
_BITS_OF_ONE = 127 << 3


def bin_of(values: NDArray[np.integer]) -> NDArray[np.int32]:
    """A bin for each number up to 16, then eight to each doubling: a float's leading bits."""
    leading = values.astype(np.float32).view(np.int32) >> 20
    return np.maximum(leading - (_BITS_OF_ONE - 1), 0)


def short(value: float) -> float:
    """More digits would only lengthen the file."""
    return float(f"{value:.6g}")


def from_bins(bins: Floats, per: float) -> Histogram:
    """Each occupied bin's mean value, and its items for each `per`."""
    items, totals = bins
    pairs = zip(items[items > 0].tolist(), totals[items > 0].tolist(), strict=True)
    return tuple((short(total / count), short(count / per)) for count, total in pairs)


def total_below(histogram: Floats, items: NDArray[Any]) -> Floats:
    """The sum of the values of the first so many items."""
    values, counts = histogram.T
    edges, sums = np.append(0, counts.cumsum()), np.append(0, (values * counts).cumsum())
    return np.asarray(np.interp(items, edges, sums))


def deal(histogram: Floats, count: int, total: float, rng: np.random.Generator) -> Integers:
    """`count` whole numbers in the histogram's order and proportions, that add up to `total`.

    They are its quantiles, not draws from it, so that even a single batch has the right mean.
    """
    running = total_below(histogram, np.linspace(0, histogram[:, 1].sum(), count + 1))
    shares = running / running[-1] if running[-1] > 0 else np.linspace(0, 1, count + 1)
    return round_together(shares * total, rng.random())


def round_together(running: Floats, offset: float) -> Integers:
    """The parts of a running total as whole numbers, right on average over offsets in [0, 1)."""
    return np.diff(np.floor(running + offset)).astype(np.int64)
