"""Where each feature's bags lie in the input, and its rows in the output."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.embedding.store.table import Table
from recloom.errors import is_whole_number

Records = NDArray[Any]


def record_type(*fields: str) -> np.dtype[Any]:
    """Make a struct of 64-bit integers that Python and the kernels both read by field name."""
    return np.dtype([(name, np.int64) for name in fields], align=True)


FEATURE = record_type(
    "table",
    "rows",
    "dim",
    "sequence",  # 1 if each id gets an output row of its own
    "mean",
    "first_bag",
    "bags",
    "first_id",  # for a sequence, the position of the id whose row comes at `start`
    "outputs",  # output rows: the bags or, for a sequence, the ids
    "start",  # the element of the output where the first of them begins
    "stride",  # elements from one of them to the next
)


@dataclass(frozen=True, eq=False)
class Features:
    """An operator's tables and the features that read them. Hashed by identity, as a cache key."""

    tables: tuple[Table, ...]
    table_map: tuple[int, ...]
    names: tuple[str, ...] | None = None
    text: str = field(init=False, repr=False)  # This is what `from_text` takes.
    numbers: frozenset[int] = field(init=False, repr=False)  # These are all the tables'.
    dims: tuple[int, ...] = field(init=False, repr=False)  # These two go by feature.
    unpooled: tuple[bool, ...] = field(init=False, repr=False)
    pooled: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.tables or not all(isinstance(table, Table) for table in self.tables):
            raise ValueError("Pass a non-empty list of Table objects.")
        seen: set[str] = set()
        for table in self.tables:
            if table.name in seen:
                raise ValueError(f"Two tables are named {table.name!r}; give each its own name.")
            seen.add(table.name)
        for feature, index in enumerate(self.table_map):
            if not is_whole_number(index, 0, or_bool=True) or index >= len(self.tables):
                raise ValueError(
                    f"feature_table_map[{feature}] is {index!r}, but the tables are numbered "
                    f"0 to {len(self.tables) - 1}."
                )

        # They are plain attributes, because `torch.compile` cannot trace a cached property.
        tables = [self.tables[number] for number in self.table_map]
        described = [[table.name, table.dim, table.pooling] for table in self.tables]
        vars(self).update(
            text=json.dumps([described, [*map(int, self.table_map)], self.names]),
            numbers=frozenset(range(len(self.tables))),
            dims=tuple(table.dim for table in tables),
            unpooled=tuple(table.pooling == "none" for table in tables),
            pooled=all(table.pooling != "none" for table in self.tables),
        )

    @classmethod
    def from_text(cls, text: str, rows: Sequence[int]) -> "Features":
        """The tables have so many rows."""
        described, table_map, names = json.loads(text)
        pairs = zip(described, rows, strict=True)
        tables = (Table(name, count, dim, pooling) for (name, dim, pooling), count in pairs)
        return cls(tuple(tables), tuple(table_map), names and tuple(names))

    def __len__(self) -> int:
        return len(self.table_map)

    def table(self, feature: int) -> Table:
        return self.tables[self.table_map[feature]]

    def describe(self, feature: int) -> str:
        name = feature if self.names is None else self.names[feature]
        return f"feature {name!r} (table {self.table(feature).name!r})"

    @cached_property
    def has_mean(self) -> bool:
        return any(table.pooling == "mean" for table in self.tables)

    @cached_property
    def row_per_id(self) -> bool:
        """Whether the output is `[ids, dim]`."""
        return {(table.pooling, table.dim) for table in self.tables} == {("none", self.mean_dim)}

    @cached_property
    def common_factor(self) -> int:
        """Of the dims, and so of where any row of any output begins."""
        return math.gcd(*(table.dim for table in self.tables))

    @cached_property
    def mean_dim(self) -> int:
        return int(self.template["dim"].mean())

    @cached_property
    def template(self) -> Records:
        """FEATURE records with the fields that no call changes."""
        records = np.zeros(len(self), FEATURE)
        tables = [self.table(feature) for feature in range(len(self))]
        records["table"] = self.table_map
        records["rows"] = [table.rows for table in tables]
        records["dim"] = [table.dim for table in tables]
        records["sequence"] = [table.pooling == "none" for table in tables]
        records["mean"] = [table.pooling == "mean" for table in tables]
        return records


@dataclass(frozen=True, eq=False)
class Layout:
    """The FEATURE records and the output shape of one call."""

    features: Features
    records: Records
    shape: tuple[int, ...]
    cache: dict[object, Any] = field(default_factory=dict)  # for what kernels derive from these

    @classmethod
    def side_by_side(cls, features: Features, batch_sizes: Sequence[int] | int) -> "Layout":
        """Features as the columns of one matrix. For pooled features of one batch size, this is
        the layout; for others it gives the bags, and `stacked` the rest."""
        records = features.template.copy()
        records["outputs"] = records["bags"] = batch_sizes
        records["first_bag"] = _starts(records["bags"])
        width = int(records["dim"].sum())
        records["start"] = _starts(records["dim"])
        records["stride"] = width
        return cls(features, records, (int(records["bags"][0]), width))

    @cached_property
    def address(self) -> int:
        return int(self.records.ctypes.data)

    def stacked(self, offsets: torch.Tensor) -> "Layout":
        """Return the same bags, with one feature's rows after another's.

        `offsets` must be checked.
        """
        features, records = self.features, self.records.copy()
        if not features.pooled:
            bounds = offsets[np.append(records["first_bag"], len(offsets) - 1)].cpu().numpy()
            records["first_id"] = bounds[:-1]
            records["outputs"] = np.where(records["sequence"], np.diff(bounds), records["bags"])
        sizes = records["outputs"] * records["dim"]
        records["start"] = _starts(sizes)
        records["stride"] = records["dim"]
        if features.row_per_id:
            return Layout(features, records, (int(records["outputs"].sum()), features.mean_dim))
        return Layout(features, records, (int(sizes.sum()),))

    def by_id(self, ids: int) -> "Layout":
        """Do as `stacked` for `[ids, dim]`, without reading offsets. The result cannot `split`."""
        records = self.records.copy()
        records["start"], records["stride"] = 0, records["dim"]
        return Layout(self.features, records, (ids, self.features.mean_dim))

    def split(self, output: torch.Tensor) -> list[torch.Tensor]:
        """Return each feature's `[rows, dim]` view of the output."""
        return split(self.features, output, self.records["outputs"].tolist())


def split(features: Features, output: torch.Tensor, rows: Sequence[int]) -> list[torch.Tensor]:
    """Return each feature's view of the output, given how many rows each has."""
    dims = list(features.dims)
    if output.dim() == 2:
        return list(output.split(dims, 1) if features.pooled else output.split(list(rows)))
    blocks = output.split([count * dim for count, dim in zip(rows, dims, strict=True)])
    return [block.view(n, dim) for block, n, dim in zip(blocks, rows, dims, strict=True)]


def _starts(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumsum(sizes) - sizes
