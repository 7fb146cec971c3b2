"""What a replay can vary."""

import itertools
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from recloom import embedding
from recloom.embedding import SparseOptimizer, Table, internals
from recloom.errors import UserError, is_whole_number, suggest
from recloom.workload import generation, memory
from recloom.workload.workload import Workload

OPTIMIZERS: dict[str, type[SparseOptimizer]] = {
    name: kind
    for name in embedding.__all__
    if isinstance(kind := getattr(embedding, name), type) and SparseOptimizer in kind.__mro__[1:]
}
_TABLE_DTYPES = (*memory.VALUE_BYTES, *memory.QUANTIZED_BITS)


@dataclass(frozen=True)
class Model:
    """The part of a setting that needs tables of its own."""

    table_dtype: str | None  # None leaves each table as it was recorded
    optimizer: str | None  # None for quantized tables, which are only looked up

    @property
    def bits(self) -> int | None:
        return memory.QUANTIZED_BITS.get(self.table_dtype or "")

    def tables(self, workload: Workload) -> tuple[Table, ...]:
        """Quantized tables are made from float32 ones."""
        if self.table_dtype is None:
            return workload.tables
        dtype = torch.float32 if self.bits else getattr(torch, self.table_dtype)
        return tuple(replace(table, dtype=dtype) for table in workload.tables)

    def state_bytes(self, rows: int, dim: int) -> int:
        states = internals.state_kinds(OPTIMIZERS[self.optimizer]) if self.optimizer else ()
        return sum(4 * rows * (1 if state.rowwise else dim) for state in states)

    def memory_bytes(self, workload: Workload) -> tuple[int, int]:
        """Return the bytes of the tables, and of their optimizer's state."""
        state = sum(itertools.starmap(self.state_bytes, workload.embedding_specs))
        return memory.table_bytes(workload, self.table_dtype), state


@dataclass(frozen=True)
class Setting:
    model: Model
    index_dtype: str
    offset_dtype: str
    threads: int


def combine(
    workload: Workload,
    index_dtypes: Sequence[str],
    table_dtypes: Sequence[str],
    optimizers: Sequence[str],
    threads: Sequence[int],
) -> list[Setting]:
    """Every combination. What is not given stays as it was recorded."""
    integers = [(name, name) for name in chosen("index dtype", index_dtypes, ("int32", "int64"))]
    index, offset = (str(each).removeprefix("torch.") for each in generation.dtypes(workload))
    recorded = {table.dtype for table in workload.recloom.tables}
    precisions: Sequence[str | None] = chosen("table dtype", table_dtypes, _TABLE_DTYPES)
    precisions = precisions or [recorded.pop() if len(recorded) == 1 else None]
    names = chosen("optimizer", optimizers, OPTIMIZERS) or ["RowwiseAdagrad"]
    limit = max(os.cpu_count() or math.inf, torch.get_num_threads())
    for count in threads:
        if not is_whole_number(count, 1, or_bool=True) or count > limit:
            raise UserError(f"This machine can run 1 to {limit} threads, not {count!r}.")
    if ("int32", "int32") in integers and max(workload.Es) > 2**31:
        raise UserError(f"int32 ids cannot reach a table of {max(workload.Es):,} rows. Use int64.")
    combinations = itertools.product(
        precisions, names, integers or [(index, offset)], threads or [torch.get_num_threads()]
    )
    settings = (
        Setting(Model(dtype, None if dtype in memory.QUANTIZED_BITS else name), *pair, int(count))
        for dtype, name, pair, count in combinations
    )
    return list(dict.fromkeys(settings))


def chosen(kind: str, names: Sequence[str], known: Collection[str]) -> list[str]:
    """Return the known names, whatever their case."""
    by_lower = {name.lower(): name for name in known}
    names = [names] if isinstance(names, str) else names
    for name in names:
        if not isinstance(name, str) or name.lower() not in by_lower:
            raise UserError(f"There is no {kind} {name!r}. {suggest(str(name), known)}")
    return list(dict.fromkeys(by_lower[name.lower()] for name in names))
