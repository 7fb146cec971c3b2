"""The driver of an optimizer step: group a table's lookups by row, then call its routine.

A task owns the rows of one table that hash to its part, so threads never meet. The sort is
stable, so a row's gradients are added in the same order however the table was divided.
"""

from typing import Any

import numpy as np

from recloom.embedding.kernels.cpu.compiler import driver
from recloom.embedding.kernels.cpu.intrinsics import call, fetch_add, helper, pointer, record
from recloom.embedding.kernels.cpu.records import (
    GRADIENT,
    LOOKAHEAD,
    MOST_DIGIT_BITS,
    ROW_SHIFT,
    SCRATCH,
    TABLE,
    UPDATE,
    UPDATE_TASK,
)
from recloom.embedding.layout import FEATURE


@helper
def _append_keys(
    scratch: Any, count: int, task: Any, gradient: Any, feature: Any, indirect: int
) -> int:
    """Add a key for each of the feature's lookups that the task owns. Returns the new count."""
    rows, weights = pointer(gradient.rows, np.uint32), pointer(gradient.weights, np.float32)
    offsets = pointer(gradient.offsets + 4 * feature.first_bag, np.int32)
    keys = pointer(scratch.keys, np.int64)
    sources, scales = pointer(scratch.sources, np.int64), pointer(scratch.scales, np.float32)
    # Locals, because the compiler cannot tell that writing a key leaves the records alone.
    part, parts, limit, dim = task.part, task.parts, feature.rows, feature.dim
    blocks, weighted, sequence = gradient.blocks, gradient.weights != 0, feature.sequence
    element, begin = feature.block, np.int64(offsets[0])
    for output in range(feature.outputs):
        end = begin + 1 if sequence else np.int64(offsets[output + 1])
        for position in range(begin, end):
            row = np.int64(rows[position])
            if indirect:
                keys[count] = (row << ROW_SHIFT) | count
                sources[count] = blocks + 4 * element
                scales[count] = weights[position] if weighted else np.float32(1)
            else:
                keys[count] = (row << ROW_SHIFT) | element
            # Sixteen neighbours share a cache line of rowwise state, so they share an owner.
            owner = ((((row >> 4) * 0x61C88647) & 0xFFFFFFFF) * parts) >> 32
            # Writing always and advancing sometimes avoids a branch that cannot be predicted.
            count += (owner == part) & (row < limit)
        element += dim
        begin = end
    return count


@helper
def _sort_by_row(scratch: Any, count: int, rows: int) -> None:
    """A least-significant-digit radix sort. Leaves the result in `scratch.keys`."""
    bits = 1
    while (rows - 1) >> bits:
        bits += 1
    # Few keys cannot pay for clearing and summing a large histogram.
    most = MOST_DIGIT_BITS if count > 256 else 6
    passes = (bits + most - 1) // most
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    slots = pointer(scratch.counts, np.uint32)
    for shift in range(ROW_SHIFT, ROW_SHIFT + bits, digit):
        source, target = pointer(scratch.keys, np.int64), pointer(scratch.spare, np.int64)
        top = mask & ((1 << (ROW_SHIFT + bits - shift)) - 1)
        for bucket in range(top + 1):
            slots[bucket] = 0
        for index in range(count):
            slots[(source[index] >> shift) & top] += 1
        total = 0
        for bucket in range(top + 1):
            size = slots[bucket]
            slots[bucket] = total
            total += size
        for index in range(count):
            key = source[index]
            bucket = (key >> shift) & top
            slot = slots[bucket]
            slots[bucket] = slot + 1
            target[slot] = key
        scratch.keys, scratch.spare = scratch.spare, scratch.keys


@helper
def _find_runs(scratch: Any, count: int) -> int:
    """Note where each distinct row's keys begin, and return how many rows there are."""
    keys, runs = pointer(scratch.keys, np.int64), pointer(scratch.runs, np.uint32)
    distinct, previous = 0, 1 << ROW_SHIFT
    for index in range(count):
        row = keys[index] >> ROW_SHIFT
        runs[distinct] = index
        distinct += row != previous
        previous = row
    for index in range(distinct, distinct + LOOKAHEAD):
        runs[index] = count
    return distinct


@driver
def update(address: Any) -> None:
    job = record(address, UPDATE, 0)
    scratch = record(job.scratches, SCRATCH, fetch_add(job, "next_scratch", 1))
    while True:
        index = fetch_add(job, "next_task", 1)
        if index >= job.task_count:
            break
        task = record(job.tasks, UPDATE_TASK, index)
        table = record(job.tables, TABLE, task.table)
        count, rows = np.int64(0), np.int64(1)
        # Feature by feature, so that two half batches add up in the order of one whole batch.
        for feature_index in range(job.feature_count):
            for gradient_index in range(job.gradient_count):
                gradient = record(job.gradients, GRADIENT, gradient_index)
                feature = record(gradient.features, FEATURE, feature_index)
                if feature.table != table.table:
                    break
                count = _append_keys(scratch, count, task, gradient, feature, job.indirect)
                rows = feature.rows
        if count:
            _sort_by_row(scratch, count, rows)
            call(table.routine, (table, scratch, _find_runs(scratch, count)))
