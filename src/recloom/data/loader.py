"""Streaming batches from encoded rows."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from recloom.data.encoder import Shape
from recloom.data.rows import Batch, Rows
from recloom.data.sampling import shuffled
from recloom.profiler import annotate

_ROWS_PER_SHUFFLE = 1 << 16  # enough to make the cost of each NumPy call negligible


class Loader:
    """Every row once per pass: in order or, given a seed, in a new random order each pass.

    `share` gives the part of a batch of so many rows that this rank takes. It reads no other.
    """

    def __init__(
        self,
        rows: Rows,
        shape: Shape,
        batch_size: int,
        seed: int | None = None,
        share: Callable[[int], slice] = slice,
    ) -> None:
        self._rows, self._batch_size, self._seed, self._share = rows, batch_size, seed, share
        self._keys, self._offset_dtype = tuple(shape.features), shape.offset_dtype
        self._passes = self._given = self._resume_at = 0

    def __len__(self) -> int:
        return -(-len(self._rows) // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        count, size = len(self._rows), self._batch_size
        self._given, self._resume_at = self._resume_at, 0
        stretch = size * max(1, _ROWS_PER_SHUFFLE // size)
        for start in range(self._given * size, count, stretch):
            order = np.arange(start, min(start + stretch, count))
            if self._seed is not None:
                order = shuffled(order, count, (self._seed, self._passes))
            for first in range(0, len(order), size):
                self._given += 1
                chosen = order[first : first + size]
                chosen = chosen[self._share(len(chosen))]
                with annotate("recloom.load_batch", rows=len(chosen)):
                    batch = self._rows.take(chosen).batch(self._keys, self._offset_dtype)
                yield batch
        self._passes, self._given = self._passes + 1, 0

    def state_dict(self) -> dict[str, int]:
        return {"passes": self._passes, "batches": self._given}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass starts where the saved one stood."""
        self._passes = state["passes"]
        self._given = self._resume_at = state["batches"]
