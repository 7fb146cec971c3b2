"""What an embedding table is."""

import math
import os
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

import torch

from recloom.errors import is_whole_number

Pooling = Literal["sum", "mean", "none"]
Eviction = Literal["lru", "lfu"]

POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
TABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The kernels sort 32-bit row numbers, and keep the largest to mark a skipped id.
MAX_ROWS = 2**32 - 1
MAX_CAPACITY = 2**31 - 2


@dataclass(frozen=True)
class Table:
    """One embedding table.

    Args:
        name: Names the table in errors, per-table settings and `state_dict` keys.
        rows: Valid ids are 0 to `rows - 1`.
        dim: The width of a row.
        pooling: How a bag's rows combine. `"none"` gives one output row per id.
        dtype: How rows are stored. Arithmetic is always float32.
        init_scale: Rows start uniform in ±`init_scale`; the default is `rows ** -0.5`.
        path: Keep the table in this memory-mapped file, which is opened if it exists.
        cache_rows: Keep the table in the host's memory, or in its file, and only so many of its
            latest rows, with their optimizer state, on the operator's device.
    """

    name: str
    rows: int
    dim: int
    pooling: Pooling = "sum"
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    init_scale: float | None = None
    path: str | os.PathLike[str] | None = None
    cache_rows: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "." in self.name:
            raise ValueError(
                f"A table's name must be non-empty text without a dot, since it becomes part of "
                f"a state_dict key; got {self.name!r}."
            )
        for key in ("rows", "dim"):
            if not is_whole_number(value := getattr(self, key), 1):
                raise self._invalid(key, "a whole number of at least 1")
            object.__setattr__(self, key, int(value))
        if self.cache_rows is not None and not is_whole_number(self.cache_rows, 1):
            raise self._invalid("cache_rows", "a whole number of at least 1")
        if self.rows > MAX_ROWS:
            raise self._invalid("rows", f"at most {MAX_ROWS:,} (hash the ids or split the table)")
        if self.pooling not in POOLINGS:
            raise self._invalid("pooling", f"one of {POOLINGS}")
        if self.dtype not in TABLE_DTYPES:
            raise self._invalid("dtype", f"one of {TABLE_DTYPES}")
        if self.init_scale is not None and not 0 <= self.init_scale < math.inf:
            raise self._invalid("init_scale", "finite and at least 0")

    def _invalid(self, key: str, wanted: str) -> ValueError:
        return ValueError(
            f"Table {self.name!r}: {key} must be {wanted}, got {getattr(self, key)!r}."
        )


@dataclass(frozen=True, init=False)
class DynamicTable(Table):
    """A table that takes any int64 id. No two ids share a row, but for those that have none yet.

    Args:
        capacity: The most ids that it holds. It takes memory only for those that it has.
        admit_after: An id gets a row at so many sightings. Until then it reads a shared row.
        evict: When it is full, the row that goes is the least recently or frequently used.
        ttl: A row also goes once so many training calls in a row have not read it.
        init_scale: A new row is uniform in ±`init_scale`, drawn from the seed and its id.

    The other arguments are those of `Table`.
    """

    rows: int = field(init=False, repr=False)  # Row 0 is the shared one.
    path: None = field(init=False, repr=False, default=None)
    cache_rows: None = field(init=False, repr=False, default=None)
    capacity: int = 1
    admit_after: int = 1
    evict: Eviction = "lru"
    ttl: int | None = None

    def __init__(
        self,
        name: str,
        capacity: int,
        dim: int,
        pooling: Pooling = "sum",
        *,
        admit_after: int = 1,
        evict: Eviction = "lru",
        ttl: int | None = None,
        dtype: torch.dtype = torch.float32,
        init_scale: float | None = None,
    ) -> None:
        vars(self).update(name=name, dim=dim, pooling=pooling, dtype=dtype, init_scale=init_scale)
        vars(self).update(capacity=capacity, admit_after=admit_after, evict=evict, ttl=ttl)
        for key, most in (("capacity", MAX_CAPACITY), ("admit_after", 255), ("ttl", 2**30)):
            if (value := getattr(self, key)) is not None or key != "ttl":
                if not is_whole_number(value, 1) or value > most:
                    raise self._invalid(key, f"a whole number from 1 to {most:,}")
                vars(self)[key] = int(value)
        if evict not in get_args(Eviction):
            raise self._invalid("evict", f"one of {get_args(Eviction)}")
        vars(self)["rows"] = self.capacity + 1
        self.__post_init__()


def with_rows(table: Table, rows: int) -> Table:
    """Give a plain table in memory that is otherwise the same."""
    return Table(
        table.name, rows, table.dim, table.pooling, dtype=table.dtype, init_scale=table.init_scale
    )
