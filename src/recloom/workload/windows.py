"""Counting each feature's distinct rows in windows of batches, in fixed memory and without ids.

Each window length has a HyperLogLog sketch (Flajolet et al., 2007), read with Ertl's estimator
(2017), which needs no correction for small counts. The standard error is 1.6% at most.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recloom.workload.histograms import Floats

LENGTHS = (4, 16, 64, 256, 1024, 4096)
_INDEX_BITS = 12
_REGISTERS = 1 << _INDEX_BITS
_POWERS = np.append(0, 0.5 ** np.arange(1, 256))  # empty registers are counted apart


@dataclass
class Windows:
    """A sketch takes the one before it whenever that one's window is full. The last never fills."""

    sketches: NDArray[np.uint8]  # [lengths + 1, features, registers]
    sums: Floats  # [lengths, features]: the distinct rows of every full window

    @classmethod
    def empty(cls, features: int) -> Self:
        sketches = np.zeros((len(LENGTHS) + 1, features, _REGISTERS), np.uint8)
        return cls(sketches, np.zeros((len(LENGTHS), features)))

    def add(self, features: NDArray[np.int64], rows: NDArray[np.uint32], batches: int) -> None:
        """Take the rows of the batch that makes `batches`."""
        bits = features.view(np.uint64) << 32 | rows
        bits += 0x9E3779B97F4A7C15
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
            bits ^= bits >> shift
            bits *= factor
        places = features * _REGISTERS + (bits >> 64 - _INDEX_BITS).view(np.int64)
        zeros = 33 - np.frexp((bits >> 20).astype(np.uint32))[1]
        np.maximum.at(self.sketches[0].reshape(-1), places, zeros.astype(np.uint8))
        for level, length in enumerate(LENGTHS):
            if batches % length:
                break
            full, longer = self.sketches[level : level + 2]
            self.sums[level] += _estimate(full)
            np.maximum(longer, full, out=longer)
            full[:] = 0

    def distinct(self, batches: int) -> dict[int, Floats]:
        """By the length of a window, up to all the batches: each feature's mean distinct rows."""
        means = {
            length: sums / (batches // length)
            for length, sums in zip(LENGTHS, self.sums, strict=True)
            if length < batches
        }
        return means | ({batches: _estimate(self.sketches.max(0))} if batches > 1 else {})


def _estimate(sketches: NDArray[np.uint8]) -> Floats:
    empty = 1 - np.count_nonzero(sketches, axis=1) / _REGISTERS
    exponents = 2.0 ** np.arange(1, 20)
    sigma = empty + (empty[:, None] ** exponents) @ (exponents / 2)
    total = _POWERS.take(sketches).sum(1) + _REGISTERS * sigma
    estimates: Floats = np.where(empty < 1, _REGISTERS**2 / (2 * math.log(2)) / total, 0)
    return estimates
