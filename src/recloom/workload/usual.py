"""The reuse within batches of each feature's usual size, which is not known until the end.

An epoch's short last batch has fewer repeats, and would bias a mean over all batches. Boyer and
Moore's majority vote finds the usual size while keeping the statistics of only one size at a time.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from recloom.workload.histograms import BINS, Floats


@dataclass
class UsualBatches:
    """Sums over the batches of the leading size, since it took the lead. If a size has the
    majority, it leads at the end."""

    size_bin: NDArray[np.int64]
    lead: NDArray[np.int64]
    count: NDArray[np.int64]
    repeats: Floats
    overlap: Floats

    @classmethod
    def empty(cls, features: int) -> Self:
        size_bin, lead, count = np.zeros((3, features), np.int64)
        return cls(size_bin, lead, count, np.zeros((2, features, BINS)), np.zeros(features))

    def add(self, size_bin: NDArray[np.int32], repeats: Floats, overlap: Floats) -> None:
        ousted = (self.lead == 0) & (size_bin != self.size_bin)
        self.size_bin[ousted] = size_bin[ousted]
        self.count[ousted] = self.repeats[:, ousted] = self.overlap[ousted] = 0
        same = size_bin == self.size_bin
        self.lead += np.where(same, 1, -1)
        self.count += same
        self.repeats += repeats * same[:, None]
        self.overlap += overlap * same
