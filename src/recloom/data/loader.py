"""Streaming batches from encoded rows."""

from collections.abc import Iterator

import numpy as np

from recloom.data.encoder import Encoder
from recloom.data.rows import Batch, Rows
from recloom.data.sampling import shuffled

_ROWS_PER_SHUFFLE = 1 << 16  # enough to make the cost of each NumPy call negligible


class Loader:
    """Every row once per pass: in order or, given a seed, in a new random order each pass."""

    def __init__(
        self, rows: Rows, encoder: Encoder, batch_size: int, seed: int | None = None
    ) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self._keys, self._offset_dtype = tuple(encoder.table_rows), encoder.settings.offset_dtype
        self._passes = 0

    def __len__(self) -> int:
        return -(-len(self._rows) // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        count, size, this_pass = len(self._rows), self._batch_size, self._passes
        self._passes += 1
        stretch = size * max(1, _ROWS_PER_SHUFFLE // size)
        for start in range(0, count, stretch):
            order = np.arange(start, min(start + stretch, count))
            if self._seed is not None:
                order = shuffled(order, count, (self._seed, this_pass))
            for first in range(0, len(order), size):
                rows = self._rows.take(order[first : first + size])
                yield rows.batch(self._keys, self._offset_dtype)
