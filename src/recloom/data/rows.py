"""Encoded rows, and the batches made from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.embedding import SparseBatch
from recloom.errors import UserError

Integers = NDArray[np.signedinteger[Any]]

_RECTANGLES = ("dense", "ids", "labels", "weights", "groups")


class Batch(NamedTuple):
    dense: torch.Tensor  # [rows, numbers]
    sparse: SparseBatch
    labels: torch.Tensor  # [rows, tasks]; NaN where missing
    weights: torch.Tensor | None
    groups: torch.Tensor | None


class Targets(NamedTuple):
    """Each is `[rows, columns]`, with no columns if the job has none."""

    labels: NDArray[np.float32]
    weights: NDArray[np.float32]
    groups: NDArray[np.int64]

    @classmethod
    def none(cls, rows: int) -> "Targets":
        nothing = np.empty((rows, 0), np.float32)
        return cls(nothing, nothing, np.empty((rows, 0), np.int64))


@dataclass(frozen=True)
class Rows:
    """Rows as numbers, in memory or mapped from a cache. A row's values lie together."""

    dense: NDArray[np.float32]
    ids: Integers  # [rows, features with one id]
    lists: list[tuple[Integers, Integers]]  # each list feature's ids, and its rows + 1 offsets
    labels: NDArray[np.float32]
    weights: NDArray[np.float32]
    groups: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.dense)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {name: getattr(self, name) for name in _RECTANGLES}
        for number, (ids, offsets) in enumerate(self.lists):
            arrays |= {f"list{number}": ids, f"offsets{number}": offsets}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Rows":
        count = sum(name.startswith("list") for name in arrays)
        lists = [(arrays[f"list{n}"], arrays[f"offsets{n}"]) for n in range(count)]
        return cls(lists=lists, **{name: arrays[name] for name in _RECTANGLES})

    def take(self, rows: Integers) -> "Rows":
        lists = []
        for ids, offsets in self.lists:
            starts = offsets[rows]
            lengths = offsets[rows + 1] - starts
            taken = np.append(0, lengths.cumsum())
            positions = np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1])
            lists.append((ids[positions], taken))
        return Rows(
            lists=lists, **{name: getattr(self, name).take(rows, 0) for name in _RECTANGLES}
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
        weights, groups = (
            torch.from_numpy(x[:, 0]) if x.shape[1] else None for x in (self.weights, self.groups)
        )
        dense, labels = torch.from_numpy(self.dense), torch.from_numpy(self.labels)
        return Batch(dense, sparse, labels, weights, groups)
