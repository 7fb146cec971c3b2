"""Choosing each table's place, for even memory and work, under a cap for each rank."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, get_args

import numpy as np
import torch

from recloom._io.units import bytes_text
from recloom.embedding import DynamicTable, RowwiseAdagrad, SparseOptimizer, Table, internals
from recloom.errors import UserError, is_whole_number, suggest
from recloom.sharding.placement import Demand, Kind, Placement, Plan

if TYPE_CHECKING:
    from recloom.workload import Workload

Pin = Kind | int
Traffic = Mapping[str, tuple[float, float]]  # by table: a batch's bags and ids

USUAL_BATCH = 4096
MAX_RANKS = 1 << 16
WIRE_DTYPES = (torch.float32, torch.bfloat16)
_ID_COST = 32  # sorting an id costs about as much as adding this many columns
_LARGEST_SHARE = 0.6  # of a rank's fair load, that one shard may be


def plan(
    workload: "Workload",
    ranks: int,
    *,
    optimizer: type[SparseOptimizer] = RowwiseAdagrad,
    memory_bytes: float | None = None,
    pins: Mapping[str, Pin] | None = None,
    wire_dtype: torch.dtype = torch.float32,
) -> Plan:
    """Work out what `shard` would do with a workload's tables on so many ranks.

    It allocates nothing.
    """
    return place(
        workload.tables, traffic_of(workload), ranks, optimizer, memory_bytes, pins, wire_dtype
    )


def traffic_of(workload: "Workload") -> Traffic:
    totals = {table.name: (0.0, 0.0) for table in workload.recloom.tables}
    features = workload.feature_table_map, workload.batch_params.Bs, workload.pooling_params.Ls
    for number, size, length in zip(*features, strict=True):
        bags, ids = totals[name := workload.recloom.tables[number].name]
        totals[name] = bags + size, ids + size * length
    return totals


def place(
    tables: Sequence[Table],
    traffic: Traffic,
    ranks: int,
    optimizer: type[SparseOptimizer],
    memory: float | None,
    pins: Mapping[str, Pin] | None,
    wire_dtype: torch.dtype,
) -> Plan:
    _check(ranks, optimizer, memory, wire_dtype)
    pins = pins or {}
    _check_pins(pins, [table.name for table in tables], ranks, optimizer)
    states, elementwise = internals.state_kinds(optimizer), internals.is_elementwise(optimizer)
    row_states = sum(state.rowwise for state in states)
    costs = len(states) - row_states, row_states, wire_dtype.itemsize
    demands = [Demand(table, *traffic[table.name], *costs) for table in tables]
    cap = math.inf if memory is None else memory
    tries = []
    # From what is fastest to what packs tightest.
    for balance, split_all in ((True, False), (False, False), (False, True)):
        packing = _Packing(demands, ranks, cap, elementwise, balance, split_all)
        placements = packing.run(pins)
        if packing.memory.max() <= cap:
            return Plan(ranks, demands, placements)
        tries.append((packing.memory, placements))
    raise _does_not_fit(demands, *min(tries, key=lambda each: each[0].max()), cap, pins)


class _Packing:
    """The heaviest table first, each shard on the lightest rank that has room for it."""

    def __init__(
        self,
        demands: Sequence[Demand],
        ranks: int,
        cap: float,
        may_cut_rows: bool,
        balance: bool,
        split_all: bool,
    ) -> None:
        self._demands, self._ranks, self._cap = demands, ranks, cap
        self._may_cut_rows, self._balance, self._split_all = may_cut_rows, balance, split_all
        self.memory, self._work = np.zeros(ranks, np.int64), np.zeros(ranks)
        self._fair_memory = sum(map(_size, demands)) / ranks
        self._fair_work = (sum(map(_work, demands)) / ranks or 1) if balance else math.inf

    def run(self, pins: Mapping[str, Pin]) -> list[Placement]:
        def urgency(number: int) -> tuple[bool, bool, float]:
            pin = pins.get((demand := self._demands[number]).table.name)
            return pin in (None, "table"), pin is None, -self._load(demand)

        placements = {}
        for number in sorted(range(len(self._demands)), key=urgency):
            demand = self._demands[number]
            kind, ranks = placements[number] = self._choose(demand, pins.get(demand.table.name))
            self.memory[list(ranks)] += demand.memory(kind, len(ranks))
            self._work[list(ranks)] += _work(demand) / len(ranks)
        return [placements[number] for number in range(len(placements))]

    def _load(self, demand: Demand) -> float:
        return max(_size(demand) / self._fair_memory, _work(demand) / self._fair_work)

    def _choose(self, demand: Demand, pin: Pin | None) -> Placement:
        if pin is not None and is_whole_number(pin):
            return Placement("table", (int(pin),))
        # Each kind of load counts by how much of it this table brings, which evens out both.
        load = self.memory * (_size(demand) / self._fair_memory**2)
        load += self._work * (_work(demand) / self._fair_work**2)
        lightest = np.argsort(load, kind="stable")
        for kind, count in self._options(demand, pin):
            roomy = lightest[self.memory[lightest] + demand.memory(kind, count).max() <= self._cap]
            if len(roomy) >= count:
                return _on(kind, roomy[:count].tolist())
        return _on(kind, np.argsort(self.memory, kind="stable")[:count].tolist())

    def _options(self, demand: Demand, pin: Pin | None) -> Iterator[tuple[Kind, int]]:
        """Yield the best first. The last takes the least memory from any one rank."""
        table, ranks = demand.table, self._ranks
        max_shards: dict[Kind, int] = {
            "table": 1,
            "row": min(ranks, table.rows),
            "column": min(ranks, table.dim),
            "replicated": ranks,
        }
        is_dynamic = isinstance(table, DynamicTable)
        if is_dynamic and pin in ("column", "replicated"):
            raise UserError(f"Table {table.name!r} is dynamic. Pin it to a rank, table or row.")
        if is_dynamic and pin is None:  # Any rank may turn out to need the room.
            pin = "row"
        if isinstance(pin, str):
            yield pin, max_shards[pin]
            return
        if self._balance and ranks > 1 and self._is_worth_replicating(demand):
            yield "replicated", ranks
        count = ranks if self._split_all else math.ceil(self._load(demand) / _LARGEST_SHARE)
        while True:
            count = min(count, max_shards["row"])
            if count == 1:
                yield "table", 1
            else:
                cheaper = demand.served("column", count) < demand.served("row", count)
                if self._balance and self._may_cut_rows and cheaper and 4 * count <= table.dim:
                    yield "column", count
                yield "row", count
            if count == max_shards["row"]:
                return
            count += math.ceil(count / 4)

    def _is_worth_replicating(self, demand: Demand) -> bool:
        """Whether that saves traffic, and its copies are a small part of the memory."""
        options = _on("replicated", list(range(self._ranks))), _on("table", [0])
        copied, served = (demand.traffic(option, self._ranks).sum() for option in options)
        small = _size(demand) < max(self._fair_memory / len(self._demands) / 10, 1 << 20)
        return bool(copied < served and small)


def _on(kind: Kind, ranks: list[int]) -> Placement:
    return Placement(kind, tuple(sorted(ranks) if kind == "replicated" else ranks))


def _size(demand: Demand) -> int:
    return int(demand.memory("table", 1)[0])


def _work(demand: Demand) -> float:
    return demand.ids * (demand.table.dim + _ID_COST) + demand.outputs * demand.table.dim


def _check(
    ranks: int, optimizer: type[SparseOptimizer], memory: float | None, wire_dtype: torch.dtype
) -> None:
    if not is_whole_number(ranks, 1, or_bool=True) or ranks > MAX_RANKS:
        raise UserError(f"ranks must be a whole number from 1 to {MAX_RANKS:,}, got {ranks!r}.")
    if not (isinstance(optimizer, type) and issubclass(optimizer, SparseOptimizer)):
        raise TypeError(f"optimizer must be a class such as RowwiseAdagrad, got {optimizer!r}.")
    if memory is not None and not memory > 0:
        raise UserError(f"The memory for each rank must be above 0, got {memory!r}.")
    if wire_dtype not in WIRE_DTYPES:
        raise ValueError(f"wire_dtype must be one of {WIRE_DTYPES}, got {wire_dtype!r}.")


def _check_pins(
    pins: Mapping[str, Pin], names: list[str], ranks: int, optimizer: type[SparseOptimizer]
) -> None:
    for name, pin in pins.items():
        if name not in names:
            raise UserError(f"There is no table {name!r} to pin. {suggest(str(name), names)}")
        if isinstance(pin, bool) or pin not in (*get_args(Kind), *range(ranks)):
            raise UserError(
                f"Table {name!r} cannot be pinned to {pin!r}. Give a rank from 0 to {ranks - 1}, "
                f"or one of {', '.join(get_args(Kind))}."
            )
        if pin == "column" and not internals.is_elementwise(optimizer):
            raise UserError(internals.whole_rows_message(optimizer, name))


def _does_not_fit(
    demands: Sequence[Demand],
    memory: np.ndarray,
    placements: Sequence[Placement],
    cap: float,
    pins: Mapping[str, Pin],
) -> UserError:
    rank, total = int(memory.argmax()), sum(map(_size, demands))
    held = [
        (int(demand.memory(kind, len(ranks))[ranks.index(rank)]), demand.table.name)
        for demand, (kind, ranks) in zip(demands, placements, strict=True)
        if rank in ranks
    ]
    size, name = max(held)
    fewest = math.ceil(total / cap)
    fix = f"Use at least {fewest:,} ranks" if fewest > len(memory) else "Allow more memory"
    fix = "Change the pins" if pins and fewest <= len(memory) else fix
    return UserError(
        f"The tables do not fit: at best, rank {rank} needs {bytes_text(memory[rank])}, which is "
        f"{bytes_text(memory[rank] - cap)} over the cap of {bytes_text(cap)}. Its largest part is "
        f"{bytes_text(size)} of table {name!r}. With their optimizer's state, all tables take "
        f"{bytes_text(total)}. {fix}, or make the tables smaller."
    )
