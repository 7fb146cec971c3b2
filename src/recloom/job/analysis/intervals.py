"""95% intervals for any metric, by a jackknife that leaves out one random fold at a time.

A fold has whole units, which are groups if the rows have any, and otherwise rows. Two models that
are judged on the same rows get the same folds, so that their difference is paired.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FOLDS, _FEWEST = 30, 5
_RESAMPLED_ROWS = 200_000  # The spread of more rows follows from that of so many.
_NORMAL = 1.959964


class Judged(ABC):
    """What a model has made of some rows, from which its metrics on any of them follow."""

    @property
    @abstractmethod
    def units(self) -> Array:
        """Give each row's."""

    @abstractmethod
    def metrics(self, rows: Array) -> dict[str, float]: ...


def margin(variance: Any, count: int) -> Any:
    """Give half the width for a variance from so many folds, by a series for Student's quantile."""
    if count < _FEWEST:
        return variance * math.nan
    z, free = _NORMAL, count - 1
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3) / 384,
    )
    return (z + sum(term / free**power for power, term in enumerate(terms, 1))) * variance**0.5


class Estimate(NamedTuple):
    """A value, and how it moves as each fold is left out. Their squares sum to its variance."""

    value: float
    moves: list[float]

    def minus(self, other: "Estimate") -> "Estimate":
        moves = [a - b for a, b in zip(self.moves, other.moves, strict=True)]
        return Estimate(self.value - other.value, moves)

    @property
    def interval(self) -> dict[str, float]:
        half = margin(sum(move**2 for move in self.moves), len(self.moves))
        return {"low": self.value - half, "high": self.value + half}


def drawn(units: Array) -> tuple[Array, int]:
    """Number the units in a random order that is always the same. Also give their count."""
    kinds, codes = np.unique(units, return_inverse=True)
    return np.random.default_rng(0).permutation(len(kinds))[codes], len(kinds)


def estimates(judged: Judged, rows: Array | None = None) -> dict[str, Estimate]:
    rows = np.arange(len(judged.units)) if rows is None else rows
    values, (numbers, count) = judged.metrics(rows), drawn(judged.units[rows])
    used = min(max(count * _RESAMPLED_ROWS // len(rows), FOLDS), count)
    if (size := min(FOLDS, used)) < _FEWEST:
        return {key: Estimate(value, []) for key, value in values.items()}
    rows, folds = rows[numbers < used], numbers[numbers < used] % size
    rest = [judged.metrics(rows[folds != fold]) for fold in range(size)]
    table = np.array([[own[key] for own in rest] for key in values])
    moves = (table - table.mean(1, keepdims=True)) * math.sqrt((size - 1) / size * used / count)
    return {
        key: Estimate(values[key], own) for key, own in zip(values, moves.tolist(), strict=True)
    }


def mean_of(values: Array, weights: Array, folds: Array) -> Estimate:
    """Give the same for a weighted mean, in one pass. `folds` are each row's, from 0."""
    sums, totals = (np.bincount(folds, x) for x in (values * weights, weights))
    sums, totals = sums[totals > 0], totals[totals > 0]
    if (size := len(totals)) < 2:
        return Estimate(float(sums[0] / totals[0]) if size else math.nan, [])
    rest = (sums.sum() - sums) / (totals.sum() - totals)
    moves = (rest - rest.mean()) * math.sqrt((size - 1) / size)
    return Estimate(float(sums.sum() / totals.sum()), moves.tolist())
