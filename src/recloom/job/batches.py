"""Streaming batches from encoded rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from recloom.embedding import SparseBatch
from recloom.errors import UserError
from recloom.features.encoder import Shape
from recloom.features.rows import Rows
from recloom.features.sampling import shuffled
from recloom.profiler import annotate

_ROWS_PER_SHUFFLE = 1 << 16  # enough to make the cost of each NumPy call negligible

SCORING_BATCH = 4096


class Batch(NamedTuple):
    dense: torch.Tensor  # [rows, numbers]
    sparse: SparseBatch
    labels: torch.Tensor  # [rows, tasks]; NaN where missing
    weights: torch.Tensor | None
    groups: torch.Tensor | None


def _as_batch(rows: Rows, keys: Sequence[str], offset_dtype: str) -> Batch:
    """Put the rows into the embedding operator's layout. Ids keep the type that they have."""
    indices = np.concatenate([rows.ids.T.ravel(), *(ids for ids, _ in rows.lists)])
    if len(indices) >= 2**31:
        raise UserError(f"One batch holds {len(indices):,} ids. Use a smaller --batch-size.")
    parts, total = [np.arange(rows.ids.size + 1, dtype=offset_dtype)], rows.ids.size
    for ids, offsets in rows.lists:
        parts.append((offsets[1:] + total).astype(offset_dtype))
        total += len(ids)
    sparse = SparseBatch(keys, torch.from_numpy(indices), torch.from_numpy(np.concatenate(parts)))
    weights, groups = (
        torch.from_numpy(x[:, 0]) if x.shape[1] else None for x in (rows.weights, rows.groups)
    )
    dense, labels = torch.from_numpy(rows.dense), torch.from_numpy(rows.labels)
    return Batch(dense, sparse, labels, weights, groups)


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
                    batch = _as_batch(self._rows.take(chosen), self._keys, self._offset_dtype)
                yield batch
        self._passes, self._given = self._passes + 1, 0

    def state_dict(self) -> dict[str, int]:
        return {"passes": self._passes, "batches": self._given}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass starts where the saved one stood."""
        self._passes = state["passes"]
        self._given = self._resume_at = state["batches"]
