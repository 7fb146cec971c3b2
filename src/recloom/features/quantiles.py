"""A number's rank among the training rows, which no outlier or choice of unit disturbs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recloom._native.compiler import loop

Floats = NDArray[np.float64]

_FINE_BINS, _MIN_BINS = 255, 8
_ROWS_PER_BIN, _ROWS_PER_FINE_BIN = 500, 100  # with fewer, a bin learns noise


@loop
def _count_below(edges: Floats, numbers: Floats, counts: NDArray[np.int64]) -> None:
    """`np.searchsorted` without branches. Each halving goes over all numbers, so none waits."""
    counts[:], size = 0, len(edges)
    while size:
        half = max(size >> 1, 1)
        for index in range(len(numbers)):
            edge = edges[np.uint64(counts[index] + half - 1)]
            counts[index] += half * (edge < numbers[index])
        size -= half


def _below(edges: Floats, numbers: Floats) -> NDArray[np.int64]:
    counts = np.empty(len(numbers), np.int64)
    # One kind of array, so that the loop is compiled once.
    _count_below(edges, np.require(numbers, np.float64, ["C", "W"]), counts)
    return counts


def binned(edges: Floats, numbers: Floats) -> NDArray[np.int64]:
    """Counted from 1; a missing number is 0."""
    return _below(edges, numbers) + ~np.isnan(numbers)


@dataclass(frozen=True)
class Quantiles:
    values: Floats
    ranks: Floats  # of those values, from 0 to 1
    edges: Floats  # between bins
    # Coarse bins learn a trend from few rows, and fine ones the values that depart from it.
    fine_edges: Floats

    @classmethod
    def fit(cls, sample: Floats, bins: int) -> "Quantiles":
        ordered = np.sort(sample[np.isfinite(sample)])
        if not len(ordered):
            ordered = np.zeros(1)
        values, counts = np.unique(ordered, return_counts=True)
        # An edge on a value would let float32's rounding move that value to the next bin.
        middles = values[:-1] / 2 + values[1:] / 2
        coarse = min(bins, max(len(sample) // _ROWS_PER_BIN, _MIN_BINS))
        sizes = coarse, min(len(sample) // _ROWS_PER_FINE_BIN, _FINE_BINS)
        edges, fine = (_edges(middles, counts, max(size, 1)) for size in sizes)
        if len(values) > max(bins, 1):
            values = np.unique(ordered[np.linspace(0, len(ordered) - 1, 257).astype(int)])
        below, through = ordered.searchsorted(values), ordered.searchsorted(values, "right")
        ranks = (below + through) / (2 * len(ordered))
        return cls(values, ranks, edges, fine if len(fine) > 1.5 * len(edges) else np.empty(0))

    def scaled(self, numbers: Floats) -> Floats:
        """Between -1 and 1; a missing number is 0."""
        within = numbers.clip(self.values[0], self.values[-1])
        high = _below(self.values, within)
        # In halves, as the distance between two floats may be too large for one.
        slopes = np.append(0, np.diff(self.ranks) / np.diff(self.values / 2).clip(1e-300))
        ranks = self.ranks[high] - (self.values[high] / 2 - within / 2) * slopes[high]
        return np.where(np.isnan(numbers), 0, 2 * ranks - 1)


def _edges(middles: Floats, counts: NDArray[np.int64], bins: int) -> Floats:
    if len(counts) <= bins:
        return middles
    # A value that fills many bins, as 0 often does, keeps one; the rest go to the others.
    mass = np.minimum(counts, counts.sum() / bins).cumsum()
    cuts = mass.searchsorted(np.linspace(0, mass[-1], bins + 1)[1:-1])
    return np.unique(middles[cuts.clip(max=len(middles) - 1)])
