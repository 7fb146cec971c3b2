"""Streaming batches from encoded rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from recloom.embedding import SparseBatch
from recloom.errors import UserError
from recloom.features.encoder import Shape
from recloom.features.rows import Chain, Integers, Rows
from recloom.features.sampling import WindowedOrder, shuffled
from recloom.profiler import annotate

_ROWS_PER_SHUFFLE = 1 << 16  # enough to make the cost of each NumPy call negligible

SCORING_BATCH = 4096

Change = Callable[[Rows, Integers, int], Rows]


class Batch(NamedTuple):
    dense: torch.Tensor  # [rows, numbers]
    sparse: SparseBatch
    labels: torch.Tensor  # [rows, tasks]; NaN where missing
    weights: torch.Tensor | None
    groups: torch.Tensor | None


def as_batch(rows: Rows, keys: Sequence[str], offset_dtype: str) -> Batch:
    """Put the rows into the embedding operator's layout. Ids keep the type that they have."""
    indices = _joined([rows.ids.T.flatten(), *(ids for ids, _ in rows.lists)])
    if len(indices) >= 2**31:
        raise UserError(f"One batch holds {len(indices):,} ids. Use a smaller --batch-size.")
    parts, total = [np.arange(rows.ids.size + 1, dtype=offset_dtype)], rows.ids.size
    for ids, offsets in rows.lists:
        parts.append((offsets[1:] + total).astype(offset_dtype))
        total += len(ids)
    sparse = SparseBatch(keys, torch.from_numpy(indices), torch.from_numpy(_joined(parts)))
    weights, groups = (
        torch.from_numpy(x[:, 0]) if x.shape[1] else None for x in (rows.weights, rows.groups)
    )
    dense, labels = torch.from_numpy(rows.dense), torch.from_numpy(rows.labels)
    return Batch(dense, sparse, labels, weights, groups)


def _joined(parts: list[Integers]) -> Integers:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Loader:
    """Every row once per pass: in order or, given a seed, in a new random order each pass.

    Args:
        share: Gives the part of a batch of so many rows that this rank takes. It reads no other.
        window: The most rows to hold in memory for the shuffle, or 0 for all.
        change: Is given each batch's rows, their numbers and the pass, and gives the rows to use.
    """

    def __init__(
        self,
        rows: Rows | Chain,
        shape: Shape,
        batch_size: int,
        seed: int | None = None,
        share: Callable[[int], slice] = slice,
        window: int = 0,
        change: Change = lambda rows, numbers, epoch: rows,
    ) -> None:
        self._window, self._change = window if window < len(rows) else 0, change
        self._rows, self._batch_size, self._seed, self._share = rows, batch_size, seed, share
        self._keys, self._offset_dtype = tuple(shape.features), shape.offset_dtype
        self._passes = self._given = self._resume_at = 0

    def __len__(self) -> int:
        return -(-len(self._rows) // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        count, size = len(self._rows), self._batch_size
        self._given, self._resume_at = self._resume_at, 0
        stretch = size * max(1, _ROWS_PER_SHUFFLE // size)
        for order in self._stretches(range(self._given * size, count, stretch)):
            for first in range(0, len(order), size):
                self._given += 1
                chosen = order[first : first + size]
                chosen = chosen[self._share(len(chosen))]
                with annotate("recloom.load_batch", rows=len(chosen)):
                    rows = self._change(self._rows.take(chosen), chosen, self._passes)
                    batch = as_batch(rows, self._keys, self._offset_dtype)
                yield batch
        self._passes, self._given = self._passes + 1, 0

    def _stretches(self, starts: range) -> Iterator[Integers]:
        """Give the rows' numbers, and let go of the rows that this pass is done with."""
        count, seed, window = len(self._rows), (self._seed or 0, self._passes), 0
        windowed = WindowedOrder(count, self._window, seed) if self._window else None
        for start in starts:
            places = np.arange(start, min(start + starts.step, count))
            if self._seed is None:
                yield places
                if count > starts.step:
                    self._rows.release()
            elif windowed is None:
                yield shuffled(places, count, seed)
            else:
                if window != (window := int(windowed.window_of(places[-1:])[0])):
                    self._rows.release()
                yield windowed.rows(places)

    def state_dict(self) -> dict[str, int]:
        return {"passes": self._passes, "batches": self._given}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass starts where the saved one stood."""
        self._passes = state["passes"]
        self._given = self._resume_at = state["batches"]
