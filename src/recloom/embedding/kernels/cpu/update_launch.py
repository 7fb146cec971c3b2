"""Launching an optimizer step: its argument blocks, and each thread's working memory."""

import ctypes
import operator
import threading
from collections.abc import Mapping, Sequence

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
    TABLE,
    TALLY,
    UPDATE_TASK,
    GradientBlock,
    Update,
)
from recloom.embedding.kernels.interface import Gradient, Targets
from recloom.embedding.kernels.rules import MAX_STATES, Recipe, Rule, Setting


def update(
    gradients: Sequence[Gradient],
    targets: Targets,
    rule: Rule,
    settings: Mapping[str, Setting],
    seed: int | None,
) -> None:
    features = targets.tables.features
    weighted = any(gradient.lookups.weights is not None for gradient in gradients)
    recipe, numbers = Recipe.of(rule, settings)
    key = (recipe, weighted, seed is not None)
    if key not in targets.cache:
        targets.cache[key] = _table_records(targets, *key)
    _, tables, widest = targets.cache[key]

    ids = sum([gradient.lookups.rows.numel() for gradient in gradients])
    team = threads.count(ids * (features.mean_dim + KEY_COST))
    # These locals own the memory whose addresses the drivers get.
    passes = (GradientBlock * len(gradients))(*map(_gradient_block, gradients))
    values = (ctypes.c_float * len(numbers))(*numbers)
    tasks = (ctypes.c_char * ((len(targets.numbers) + 2 * team) * UPDATE_TASK.itemsize))()
    per_table = (ctypes.c_char * (len(features.tables) * TALLY.itemsize))()
    stretches = (ctypes.c_int64 * team)()
    job = Update(
        threads=team,
        stretches=ctypes.addressof(stretches),
        tasks=ctypes.addressof(tasks),
        per_table=ctypes.addressof(per_table),
        tables=tables,
        table_count=len(targets.numbers),
        settings=ctypes.addressof(values),
        seed=seed or 0,
        gradients=ctypes.addressof(passes),
        gradient_count=len(gradients),
        feature_count=len(features),
        weighted=weighted,
    )
    threads.run(update_driver.plan(), job, 1)
    if (job.max_lookups | job.max_floats) >> ROW_SHIFT:
        raise ValueError(
            "One step takes fewer than 2**32 ids, and as many gradient values, for each table. "
            "Use smaller batches or step more often."
        )
    job.scratches = _scratch.reserve((team, job.max_lookups, job.max_floats, widest))
    threads.run(update_driver.update(), job, team)


def _gradient_block(gradient: Gradient) -> ctypes.Structure:
    lookups = gradient.lookups
    return GradientBlock(
        features=lookups.layout.address,
        rows=lookups.rows.data_ptr(),
        offsets=lookups.offsets.data_ptr(),
        weights=0 if lookups.weights is None else lookups.weights.data_ptr(),
        source=gradient.values.data_ptr(),
        skipped=lookups.skipped,
    )


def _table_records(
    targets: Targets, recipe: Recipe, weighted: bool, stochastic: bool
) -> tuple[object, int, int]:
    """Return the TABLE records, their address, and the widest dim."""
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
    records = np.array(rows, TABLE)
    return records, records.ctypes.data, int(records["dim"].max())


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
