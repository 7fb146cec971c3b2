"""Encoded rows, and the batches made from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.embedding import SparseBatch
from recloom.errors import UserError

Integers = NDArray[np.signedinteger[Any]]


class Batch(NamedTuple):
    dense: torch.Tensor  # [rows, numbers]
    sparse: SparseBatch
    labels: torch.Tensor  # [rows, tasks]; NaN where missing


@dataclass(frozen=True)
class Rows:
    """Rows as numbers, in memory or mapped from a cache. A row's values lie together."""

    dense: NDArray[np.float32]
    ids: Integers  # [rows, features with one id]
    lists: list[tuple[Integers, Integers]]  # each list feature's ids, and its rows + 1 offsets
    labels: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.dense)

    def take(self, rows: Integers) -> "Rows":
        lists = []
        for ids, offsets in self.lists:
            starts = offsets[rows]
            lengths = offsets[rows + 1] - starts
            taken = np.append(0, lengths.cumsum())
            positions = np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1])
            lists.append((ids[positions], taken))
        return Rows(
            self.dense.take(rows, 0), self.ids.take(rows, 0), lists, self.labels.take(rows, 0)
        )

    def batch(self, keys: Sequence[str], offset_dtype: str) -> Batch:
        """The rows in the embedding operator's layout. Ids keep the type that they have."""
        indices = np.concatenate([self.ids.T.ravel(), *(ids for ids, _ in self.lists)])
        if len(indices) >= 2**31:
            raise UserError(f"One batch holds {len(indices):,} ids. Use a smaller --batch-size.")
        parts, total = [np.arange(self.ids.size + 1, dtype=offset_dtype)], self.ids.size
        for ids, offsets in self.lists:
            parts.append((offsets[1:] + total).astype(offset_dtype))
            total += len(ids)
        sparse = SparseBatch(
            keys, torch.from_numpy(indices), torch.from_numpy(np.concatenate(parts))
        )
        return Batch(torch.from_numpy(self.dense), sparse, torch.from_numpy(self.labels))
