"""Encoding each side table once, so that the log need only point to its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from recloom.data.chunk import Chunk
from recloom.features.encoder import Encoder
from recloom.features.roles.base import Kept
from recloom.features.rows import Integers, Rows, Stored, Targets
from recloom.features.side_tables import SideTable

# For the numbers, the single ids and the lists, this gives each one's place among the parts'.
Order = Sequence[Sequence[int]]

_SMALL_BYTES = 64 << 20


@dataclass(frozen=True)
class Joined(Stored):
    """The last ids of the log's `own` rows are their rows in the side tables."""

    own: Rows
    sides: Sequence[Rows]
    order: Order

    def __len__(self) -> int:
        return len(self.own)

    @property
    def labels(self) -> NDArray[np.float32]:
        return self.own.labels

    @property
    def weights(self) -> NDArray[np.float32]:
        return self.own.weights

    @property
    def groups(self) -> NDArray[np.int64]:
        return self.own.groups

    @property
    def row_bytes(self) -> int:
        return sum(part.row_bytes for part in (self.own, *self.sides))

    def take(self, rows: Integers) -> Rows:
        return widened(self.own.take(rows), self.sides, self.order)

    def release(self) -> None:
        self.own.release()

    def unmatched(self) -> list[float]:
        """Give, for each side table, the share of the rows whose key it lacks."""
        counts, blanks = np.zeros(len(self.sides)), [len(side) - 1 for side in self.sides]
        for window in self.windows(1 << 20):
            counts += (self.own.ids[window, -len(self.sides) :] == blanks).sum(0)
        return list((counts / max(len(self), 1)).tolist())


Whole = Rows | Joined  # These have their targets at hand.


def quickest(rows: Whole) -> Whole:
    """Gathering a few rows once costs less than gathering for each batch of each epoch."""
    if isinstance(rows, Joined) and len(rows) * rows.row_bytes <= _SMALL_BYTES:
        return rows.take(np.arange(len(rows)))
    return rows


def widened(own: Rows, sides: Sequence[Rows], order: Order) -> Rows:
    if not sides:
        return own
    pointers = own.ids[:, -len(sides) :].T.astype(np.int64, order="C")
    parts = [replace(own, ids=own.ids[:, : -len(sides)]), *map(Rows.take, sides, pointers)]
    lists = [(x, part.scales.get(n)) for part in parts for n, x in enumerate(part.lists)]
    lists = [lists[place] for place in order[2]]
    return replace(
        own,
        dense=np.hstack([part.dense for part in parts]).take(order[0], 1),
        ids=np.hstack([part.ids for part in parts]).take(order[1], 1),
        lists=[each for each, _ in lists],
        scales={n: scales for n, (_, scales) in enumerate(lists) if scales is not None},
    )


class Gathering:
    """Divides an encoder's work between the log and its side tables. There may be none."""

    def __init__(self, encoder: Encoder, tables: Sequence[SideTable]) -> None:
        self._tables = tables
        others = {name for table in tables for name in table.columns}
        own = [name for name in encoder.roles if name not in others]
        self._own = encoder.only(own) if tables else encoder
        self._sides = [encoder.only(table.columns) for table in tables]
        places = [encoder.places_of(x) for x in (own, *(table.columns for table in tables))]
        self.order: Order = [
            np.argsort(np.concatenate(kind)).tolist() for kind in zip(*places, strict=True)
        ]
        self.columns = list(dict.fromkeys([*self._own.columns, *(x.join.key for x in tables)]))

    @cached_property
    def sides(self) -> list[Rows]:
        return [x.encode(table.chunk) for x, table in zip(self._sides, self._tables, strict=True)]

    def encode(self, chunk: Chunk, targets: Targets | None = None) -> Rows:
        """Give the log's own rows."""
        pointers = [table.rows_of(chunk) for table in self._tables]
        return _pointing(self._own.encode(chunk, targets), pointers)

    def encode_kept(
        self, kept: Mapping[str, Kept], targets: Targets, pointers: Sequence[Integers]
    ) -> Rows:
        return _pointing(self._own.encode_kept(kept, targets), pointers)


def _pointing(rows: Rows, pointers: Sequence[Integers]) -> Rows:
    if not pointers:
        return rows
    return replace(rows, ids=np.column_stack([rows.ids, *pointers]).astype(rows.ids.dtype))
