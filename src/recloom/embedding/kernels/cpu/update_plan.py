"""Dividing an optimizer step into tasks, and giving each thread its working memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recloom.embedding.kernels.cpu import threads, update_driver, update_routine
from recloom.embedding.kernels.cpu.records import (
    GRADIENT,
    LOOKAHEAD,
    MOST_DIGIT_BITS,
    MOST_STATES,
    ROW_SHIFT,
    SCRATCH,
    TABLE,
    UPDATE,
    UPDATE_TASK,
    pack,
)
from recloom.embedding.kernels.interface import Gradient, TableUpdate
from recloom.embedding.kernels.rules import Rule
from recloom.embedding.layout import Features, Records


def update(
    features: Features, gradients: Sequence[Gradient], rule: Rule, updates: Sequence[TableUpdate]
) -> None:
    indirect = (
        len(gradients) > 1
        or gradients[0].lookups.weights is not None
        or gradients[0].blocks.numel() >> ROW_SHIFT > 0
    )
    counts = _lookups_per_table(features, gradients)[[job.table for job in updates]]
    most = int(counts.max())
    if most >> ROW_SHIFT:
        raise ValueError(f"One step cannot apply {most:,} lookups to a table; step more often.")
    dims = [features.tables[job.table].dim for job in updates]
    # Sorting a key costs about as much as adding 32 columns.
    costs = (counts * (np.array(dims) + 32)).tolist()
    team = threads.count(sum(costs))

    # These locals own the memory whose addresses the driver gets.
    tables, _numbers = _table_records(rule, updates, dims, indirect)
    tasks = _tasks(costs, team)
    scratches, _memory = _scratches(team, most, max(dims), indirect)
    scratches["blocks"] = gradients[0].blocks.data_ptr()
    passes = np.array([_gradient_record(gradient) for gradient in gradients], GRADIENT)
    job = pack(
        UPDATE,
        tasks=threads.address(tasks),
        task_count=len(tasks),
        tables=threads.address(tables),
        gradients=threads.address(passes),
        gradient_count=len(passes),
        feature_count=len(features),
        indirect=indirect,
        scratches=threads.address(scratches),
    )
    threads.run(update_driver.update(), job, team)


def _lookups_per_table(features: Features, gradients: Sequence[Gradient]) -> NDArray[np.int64]:
    counts = np.zeros(len(features.tables), np.int64)
    for gradient in gradients:
        records, offsets = gradient.lookups.layout.records, gradient.lookups.offsets.numpy()
        first = records["first_bag"]
        np.add.at(counts, records["table"], offsets[first + records["bags"]] - offsets[first])
    return counts


def _gradient_record(gradient: Gradient) -> tuple[int, ...]:
    lookups = gradient.lookups
    return (
        threads.address(lookups.layout.records),
        lookups.rows.data_ptr(),
        lookups.offsets.data_ptr(),
        0 if lookups.weights is None else lookups.weights.data_ptr(),
        gradient.blocks.data_ptr(),
    )


def _table_records(
    rule: Rule, updates: Sequence[TableUpdate], dims: list[int], indirect: bool
) -> tuple[Records, list[Records]]:
    """The TABLE records, and the arrays of settings that they point to."""
    records, arrays = [], []
    # Tables mostly share one settings object and one shape, so each pair is prepared once.
    prepared: dict[object, tuple[int, int]] = {}
    for job, dim in zip(updates, dims, strict=True):
        key = (id(job.settings), dim, job.weight.dtype)
        if key not in prepared:
            numbers = {k: v for k, v in job.settings.items() if isinstance(v, float)}
            variant = update_routine.Variant(
                rule,
                dim,
                job.weight.dtype,
                states=tuple((name, value.dim() == 1) for name, value in job.state.items()),
                numbers=tuple(numbers),
                switches=tuple(item for item in job.settings.items() if item[0] not in numbers),
                stochastic=job.seed is not None,
                indirect=indirect,
            )
            arrays.append(np.array(list(numbers.values()), np.float32))
            prepared[key] = update_routine.update(variant), threads.address(arrays[-1])
        routine, settings = prepared[key]
        states = [value.data_ptr() for value in job.state.values()]
        states += [0] * (MOST_STATES - len(states))
        records.append((job.table, routine, job.weight.data_ptr(), settings, job.seed or 0, *states))
    return np.array(records, TABLE), arrays


def _tasks(costs: list[int], team: int) -> Records:
    """Largest first. A table is split only when, whole, it would keep other threads waiting.

    Every part reads all of its table's ids to find its own, so splitting is not free.
    """
    tasks: list[tuple[int, int, int]] = []
    share, loads = sum(costs) / team, [0.0] * team
    for table in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        cost, parts = costs[table], 1
        loads.sort()
        while parts < team and loads[parts - 1] + cost / parts > 1.05 * share:
            parts += 1
        for part in range(parts):
            loads[part] += cost / parts
            tasks.append((table, part, parts))
    return np.array(tasks, UPDATE_TASK)


def _scratches(team: int, lookups: int, dim: int, indirect: bool) -> tuple[Records, Records]:
    """SCRATCH records and their memory. Any part may get all lookups; unused pages cost nothing."""
    entries = lookups + LOOKAHEAD
    sizes = {
        "keys": 8 * entries,
        "spare": 8 * entries,
        "runs": 4 * entries,
        "counts": 4 << MOST_DIGIT_BITS,
        "sources": 8 * entries * indirect,
        "scales": 4 * entries * indirect,
        "row": 4 * dim,
    }
    starts, size = {}, 0
    for name, needed in sizes.items():
        starts[name] = size
        size += -(-needed // 64) * 64
    memory = np.empty(team * size + 64, np.uint8)
    base = -(-threads.address(memory) // 64) * 64
    names = SCRATCH.names or ()
    records = [tuple(base + t * size + starts.get(name, 0) for name in names) for t in range(team)]
    return np.array(records, SCRATCH), memory
