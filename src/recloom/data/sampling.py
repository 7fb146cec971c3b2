"""Choosing and ordering rows by their number alone, so that nothing grows with the data."""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def held_out(first: int, count: int, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Which of these rows are for validation.

    Multiples of the golden ratio spread evenly over every stretch and every stride of a file, so
    even a short or sorted one gives up the right share of each part.
    """
    shift = np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
    points = np.arange(first, first + count, dtype=np.uint64) * _GOLDEN + shift
    return points < np.uint64(int(fraction * 2**64))


def shuffled(positions: Rows, count: int, seed: tuple[int, ...]) -> Rows:
    """The entries at `positions` of a random permutation of `range(count)`.

    A Feistel network permutes the next power of four; results past `count` go through it again.
    """
    half = np.uint64((max(count - 1, 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.default_rng(seed).integers(2**64, size=4, dtype=np.uint64)
    result, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= count]
    return result.astype(np.int64)


class Reservoir:
    """An even sample of a stream: of at most `size` rows, however the stream was cut up."""

    def __init__(self, size: int) -> None:
        self._size, self._seen = size, 0
        self._ranks = np.empty(0, np.uint64)

    def offer(self, count: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which of the rows kept so far stay, and which of `count` new ones join them."""
        numbers = np.arange(self._seen, self._seen + count, dtype=np.uint64)
        ranks = np.concatenate([self._ranks, _mix(numbers + _GOLDEN)])
        last = min(self._size, len(ranks)) - 1
        keep = ranks <= np.partition(ranks, last)[last] if len(ranks) else np.zeros(0, np.bool_)
        old = len(self._ranks)
        self._ranks, self._seen = ranks[keep], self._seen + count
        return keep[:old], keep[old:]
