"""Where a table lies, and what that costs each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recloom.embedding import DynamicTable, Table
from recloom.embedding.store.region import Region

Kind = Literal["table", "row", "column", "replicated"]

_ID_BYTES = 4  # also of a bag's length


class Placement(NamedTuple):
    kind: Kind
    ranks: tuple[int, ...]  # in the order of their shards

    def region(self, table: Table, rank: int) -> Region:
        """The region is empty on a rank that holds none of the table."""
        whole = Region.whole(table)
        if rank not in self.ranks:
            return whole._replace(rows=range(0))
        return self.shard(table, self.ranks.index(rank))

    def shard(self, table: Table, place: int) -> Region:
        whole, count = Region.whole(table), len(self.ranks)
        if self.kind == "row":
            # Dealt out in turn, since ids are often numbered by frequency.
            return whole._replace(rows=whole.rows[place::count])
        if self.kind == "column":
            edges = table.dim * place // count, table.dim * (place + 1) // count
            return whole._replace(columns=range(*edges))
        return whole


@dataclass(frozen=True)
class Demand:
    """A table, and what one batch of all ranks together asks of it."""

    table: Table
    bags: float
    ids: float
    element_states: int  # the optimizer's float32s for each element
    row_states: int
    wire_bytes: int  # of an embedding's value, between ranks

    @property
    def outputs(self) -> float:
        return self.ids if self.table.pooling == "none" else self.bags

    def shapes(self, kind: Kind, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each shard's rows and columns, as `Placement.shard` cuts them."""
        rows, dim, places = self.table.rows, self.table.dim, np.arange(count + 1)
        heights = (
            (rows - places[:-1] + count - 1) // count if kind == "row" else np.full(count, rows)
        )
        return heights, np.diff(dim * places // count) if kind == "column" else np.full(count, dim)

    def memory(self, kind: Kind, count: int) -> NDArray[np.int64]:
        """Return each shard's bytes, with its optimizer state, and a replica's dense gradient."""
        rows, columns = self.shapes(kind, count)
        dense = kind == "replicated"
        element = self.table.dtype.itemsize + 4 * (self.element_states + dense)
        return (
            rows * (columns * element + 4 * (self.row_states + dense)) + self._index_bytes // count
        )

    @property
    def _index_bytes(self) -> int:
        if not isinstance(table := self.table, DynamicTable):
            return 0
        from recloom.embedding.store.index import SLOT_BYTES, counter_count

        each = SLOT_BYTES + 4 * (table.evict == "lfu")
        return table.capacity * each + 4 * counter_count(table.capacity, table.admit_after)

    def lookups(self, kind: Kind, count: int) -> float:
        """Count the ids that each shard looks up."""
        return self.ids if kind == "column" else self.ids / count

    def served(self, kind: Kind, count: int) -> float:
        """Count the bytes of ids, embeddings and gradients that all shards exchange per batch."""
        ids = _ID_BYTES * (self.ids * (count if kind == "column" else 1) + self.bags * count)
        copies = count if kind == "row" and self.table.pooling != "none" else 1
        return ids + 2 * self.wire_bytes * self.outputs * self.table.dim * copies

    def traffic(self, placement: Placement, ranks: int) -> NDArray[np.float64]:
        """Return the bytes that each rank sends and receives in a step."""
        if placement.kind == "replicated":  # a ring all-reduce sends and receives it twice
            size = 4 * self.table.rows * (self.table.dim + 1)
            return np.full(ranks, 4 * size * (ranks - 1) / ranks)
        count = len(placement.ranks)
        pair = self.served(placement.kind, count) / count / ranks  # of one shard and one requester
        traffic = np.full(ranks, pair * count)
        traffic[list(placement.ranks)] += pair * (ranks - 2)
        return traffic


@dataclass(frozen=True, eq=False)
class Plan:
    """Each table's place. `describe` gives what `recloom plan --json` prints."""

    ranks: int
    _demands: Sequence[Demand]
    _placements: Sequence[Placement]

    def describe(self) -> dict[str, Any]:
        memory, shards = np.zeros((2, self.ranks), np.int64)
        lookups, traffic = np.zeros((2, self.ranks))
        tables = []
        for demand, placement in zip(self._demands, self._placements, strict=True):
            kind, holders = placement.kind, list(placement.ranks)
            shards[holders] += 1
            memory[holders] += demand.memory(kind, len(holders))
            lookups[holders] += demand.lookups(kind, len(holders))
            traffic += demand.traffic(placement, self.ranks)
            table = demand.table
            shape = {"rows": table.rows, "dim": table.dim}
            shape |= {"dynamic": True} if isinstance(table, DynamicTable) else {}
            tables.append({"name": table.name, **shape, "placement": kind, "ranks": holders})
        names = "shards", "memory_bytes", "lookups", "traffic_bytes"
        rows = zip(*(x.tolist() for x in (shards, memory, lookups, traffic)), strict=True)
        return {"tables": tables, "ranks": [dict(zip(names, row, strict=True)) for row in rows]}

    def __repr__(self) -> str:
        pairs = zip(self._demands, self._placements, strict=True)
        places = (f"{d.table.name!r}: {p.kind} on {list(p.ranks)}" for d, p in pairs)
        return f"Plan({', '.join(places)})"
