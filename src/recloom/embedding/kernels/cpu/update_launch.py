"""Launching an optimizer step: its argument blocks, and each thread's working memory."""

import array
import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.cpu import lookup_routines, threads, update_driver, update_routine
from recloom.embedding.kernels.cpu.records import (
    KEY_COST,
    LOOKAHEAD,
    MAX_DIGIT_BITS,
    ROW_SHIFT,
    SCRATCH,
    STRETCH,
    TABLE,
    TALLY,
    UPDATE_TASK,
    Update,
)
from recloom.embedding.kernels.interface import Gradient, Targets
from recloom.embedding.kernels.layout import Records
from recloom.embedding.kernels.rules import MAX_STATES, Recipe, Rule, Setting


def update(
    gradients: Sequence[Gradient],
    targets: Targets,
    rule: Rule,
    settings: Mapping[str, Setting],
    seed: int | None,
) -> None:
    features, ids, weighted = targets.tables.features, 0, False
    passes = array.array("q")  # These locals own the memory whose addresses the drivers get.
    for (layout, rows, offsets, weights, skipped, _), values in gradients:
        ids, weighted = ids + rows.numel(), weighted or weights is not None
        scales = 0 if weights is None else weights.data_ptr()
        walk = rows.data_ptr(), offsets.data_ptr(), scales, skipped, values.data_ptr(), 0
        passes.extend((*walk, layout.address))
    team = threads.count(ids * (features.mean_dim + KEY_COST))
    recipe, numbers = Recipe.of(rule, settings)
    key = (recipe, weighted, seed is not None, team)
    if (launch := targets.cache.get(key)) is None:
        launch = targets.cache[key] = _Launch(targets, *key)
    job, floats = launch.job, array.array("f", numbers)
    job.settings, job.seed = floats.buffer_info()[0], seed or 0
    job.gradients, job.gradient_count = passes.buffer_info()[0], len(gradients)
    threads.run(update_driver.plan(), job, 1)
    if (job.max_lookups | job.max_floats) >> ROW_SHIFT:
        raise ValueError(
            "One step takes fewer than 2**32 ids, and as many gradient values, for each table. "
            "Use smaller batches or step more often."
        )
    job.scratches = _scratch.reserve((team, job.max_lookups, job.max_floats, launch.widest))
    threads.run(update_driver.update(), job, team)


class _Launch:
    """The argument block of some tables' updates. Their operator's lock lets one step use it."""

    def __init__(
        self, targets: Targets, recipe: Recipe, weighted: bool, stochastic: bool, team: int
    ) -> None:
        features, tables = (
            targets.tables.features,
            _table_records(targets, recipe, weighted, stochastic),
        )
        self._arrays = {
            "tables": tables,
            "stretches": np.zeros(team, STRETCH),
            "tasks": np.zeros(len(tables) + 2 * team, UPDATE_TASK),
            "per_table": np.zeros(len(features.tables), TALLY),
        }
        self.widest = int(tables["dim"].max())
        self.job: Any = Update(
            threads=team,
            table_count=len(tables),
            feature_count=len(features),
            weighted=weighted,
            **{name: own.ctypes.data for name, own in self._arrays.items()},
        )


def _table_records(targets: Targets, recipe: Recipe, weighted: bool, stochastic: bool) -> Records:
    rows = []
    for number, state in zip(targets.numbers, targets.states, strict=True):
        table, weight = targets.tables.features.tables[number], targets.tables.weights[number]
        routine = update_routine.update(
            recipe,
            weighted,
            table.dim,
            weight.dtype,
            tuple((name, tensor.dim() == 1) for name, tensor in state.items()),
            stochastic and weight.dtype != torch.float32,
        )
        states = [tensor.data_ptr() for tensor in state.values()] + [0] * (MAX_STATES - len(state))
        salt = rounding.salt(table.name)
        copy = lookup_routines.copy_gradient(table.dim, table.pooling)
        rows.append(
            (number, table.rows, table.dim, routine, copy, weight.data_ptr(), salt, *states)
        )
    return np.array(rows, TABLE)


class _Scratch(threading.local):
    """The workers' memory, kept between steps because fresh pages cost more than sorting does."""

    _capacity: tuple[int, ...] = (0, 0, 0, 0)

    def reserve(self, needed: tuple[int, int, int, int]) -> int:
        """Return the address of SCRATCH records for (threads, lookups, floats in a block, dim)."""
        if any(map(operator.gt, needed, self._capacity)):
            team, lookups, floats, dim = needed
            # Room to grow is free: a page costs nothing until a worker uses it.
            roomy = (team, lookups * 5 // 4, floats * 5 // 4, dim)
            capacity = tuple(map(max, roomy, self._capacity))
            self._allocate(*capacity)
            self._capacity = capacity
        return self._address

    def _allocate(self, team: int, lookups: int, floats: int, dim: int) -> None:
        entries = lookups + LOOKAHEAD
        sizes = {
            "keys": 8 * entries,
            "spare": 8 * entries,
            "runs": 4 * entries,
            "counts": 8 << MAX_DIGIT_BITS,
            "block": 4 * floats,
            "elements": 4 * entries,
            "scales": 4 * entries,
            "row": 4 * dim,
        }
        sizes = {name: -(-size // 64) * 64 for name, size in sizes.items()}
        each = sum(sizes.values())
        memory = torch.empty(team * each, dtype=torch.uint8, device="cpu")
        records = np.zeros(team, SCRATCH)
        starts = memory.data_ptr() + each * np.arange(team)
        for name, size in sizes.items():
            records[name] = starts
            starts += size
        self._memory, self._address = (memory, records), int(records.ctypes.data)


_scratch = _Scratch()
