"""The driver of an optimizer step: group a table's lookups by row, then call its routine.

A task owns the rows of one table that hash to its part, so threads never meet. The sort is
stable, so a row's gradients are added in the same order however the table was divided.
"""

from typing import Any

import numpy as np

from recloom._native.intrinsics import call, helper, pointer, record
from recloom.embedding.kernels.cpu.drivers import driver
from recloom.embedding.kernels.cpu.records import (
    GRADIENT,
    KEY_COST,
    LOOKAHEAD,
    MAX_DIGIT_BITS,
    ROW_SHIFT,
    SCRATCH,
    STRETCH,
    TABLE,
    TALLY,
    UPDATE,
    UPDATE_TASK,
)
from recloom.embedding.kernels.cpu.scheduling import claim, thread_number
from recloom.embedding.kernels.layout import FEATURE


@driver
def plan(address: Any) -> None:
    """List the tasks, on one thread. There are at most `table_count + 2 * threads`."""
    job = record(address, UPDATE, 0)
    job.task_count = job.max_lookups = job.max_floats = job.numbering = job.arrived = 0
    for index in range(job.threads):
        record(job.stretches, STRETCH, index).taken = 0
    for index in range(job.table_count):
        tally = record(job.per_table, TALLY, record(job.tables, TABLE, index).table)
        tally.lookups = tally.floats = tally.scattered = 0
    for index in range(job.gradient_count):
        gradient = record(job.gradients, GRADIENT, index)
        for feature_index in range(job.feature_count):
            feature = record(gradient.features, FEATURE, feature_index)
            offsets = pointer(gradient.offsets + 4 * feature.first_bag, np.int32)
            tally = record(job.per_table, TALLY, feature.table)
            tally.lookups += offsets[feature.bags] - offsets[0]
            tally.floats += feature.outputs * feature.dim
            too_far = (feature.start + feature.outputs * feature.dim) >> ROW_SHIFT
            tally.scattered |= index | feature.mean | too_far | (feature.stride != feature.dim)
    total = 0
    for index in range(job.table_count):
        table = record(job.tables, TABLE, index)
        tally = record(job.per_table, TALLY, table.table)
        job.max_lookups = max(job.max_lookups, tally.lookups)
        job.max_floats = max(job.max_floats, tally.floats if tally.scattered else 0)
        total += tally.lookups * (table.dim + KEY_COST)
    # Large tables go first, so that small ones fill the gaps at the end. Otherwise the order is the
    # reverse of the lookup's, whose last tables are the likeliest to be still in the cache.
    for small in range(2):
        for index in range(job.table_count - 1, -1, -1):
            table = record(job.tables, TABLE, index)
            cost = record(job.per_table, TALLY, table.table).lookups * (table.dim + KEY_COST)
            if cost and (cost * job.table_count <= total) == small:
                # Every part reads all of the table's ids, so split only as far as balance needs:
                # until a task is about half of a thread's share.
                parts = min(job.threads, int(1.9 * job.threads * cost / total) + 1)
                for part in range(parts):
                    task = record(job.tasks, UPDATE_TASK, job.task_count)
                    task.table, task.part, task.parts = index, part, parts
                    job.task_count += 1


@helper
def _append_all_keys(scratch: Any, count: int, gradient: Any, feature: Any, element: int) -> int:
    """`_append_keys` for the usual case, where none is left out and the loops can vectorise."""
    offsets = pointer(gradient.offsets + 4 * feature.first_bag, np.int32)
    first = np.int64(offsets[0])
    ids = offsets[feature.bags] - first
    rows = pointer(gradient.rows + 4 * first, np.uint32)
    keys = pointer(scratch.keys + 8 * count, np.int64)
    dim = feature.dim
    uneven = ids != feature.bags
    for bag in range(0 if uneven else feature.bags):
        uneven |= offsets[bag] - first != bag
    if feature.sequence or not uneven:
        for position in range(ids):
            keys[position] = (np.int64(rows[position]) << ROW_SHIFT) | (element + position * dim)
    else:
        begin = np.int64(0)
        for bag in range(feature.bags):
            end = offsets[bag + 1] - first
            for position in range(begin, end):
                keys[position] = (np.int64(rows[position]) << ROW_SHIFT) | element
            element += dim
            begin = end
    return int(count + ids)


@helper
def _append_keys(
    scratch: Any, count: int, task: Any, gradient: Any, feature: Any, element: int, weighted: int
) -> int:
    """Add a key for each of the feature's lookups that the task owns. Returns the new count."""
    rows, weights = pointer(gradient.rows, np.uint32), pointer(gradient.weights, np.float32)
    offsets = pointer(gradient.offsets + 4 * feature.first_bag, np.int32)
    keys = pointer(scratch.keys, np.int64)
    elements, scales = pointer(scratch.elements, np.uint32), pointer(scratch.scales, np.float32)
    # Locals, because the compiler cannot tell that writing a key leaves the records alone.
    part, parts, limit, dim = task.part, task.parts, feature.rows, feature.dim
    has_weights, sequence = gradient.weights != 0, feature.sequence
    begin = np.int64(offsets[0])
    for output in range(feature.outputs):
        end = begin + 1 if sequence else np.int64(offsets[output + 1])
        for position in range(begin, end):
            row = np.int64(rows[position])
            if weighted:
                keys[count] = (row << ROW_SHIFT) | count
                elements[count] = element
                scales[count] = weights[position] if has_weights else np.float32(1)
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
    """Radix-sort from the least significant digit, and leave the result in `scratch.keys`."""
    bits = 1
    while (rows - 1) >> bits:
        bits += 1
    # Few keys cannot pay for clearing and summing a large histogram.
    limit = MAX_DIGIT_BITS if count > 4096 else 9 if count > 256 else 6
    passes = (bits + limit - 1) // limit
    digit = (bits + passes - 1) // passes
    mask = (1 << digit) - 1
    slots = pointer(scratch.counts, np.uint32)
    coming = pointer(scratch.counts + (4 << digit), np.uint32)
    for bucket in range(mask + 1):
        coming[bucket] = 0
    source = pointer(scratch.keys, np.int64)
    for index in range(count):
        coming[(source[index] >> ROW_SHIFT) & mask] += 1
    for shift in range(ROW_SHIFT, ROW_SHIFT + bits, digit):
        source, target = pointer(scratch.keys, np.int64), pointer(scratch.spare, np.int64)
        total = 0
        for bucket in range(mask + 1):
            slots[bucket] = total
            total += coming[bucket]
            coming[bucket] = 0
        more = shift + digit < ROW_SHIFT + bits
        for index in range(count):
            key = source[index]
            bucket = (key >> shift) & mask
            slot = slots[bucket]
            slots[bucket] = slot + 1
            target[slot] = key
            if more:  # count the next digit while the key is at hand
                coming[(key >> (shift + digit)) & mask] += 1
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


@helper
def _collect(job: Any, task: Any, table: Any, scratch: Any) -> int:
    """Gather a task's keys, and their gradients under `scratch.base`. Returns how many keys."""
    scattered = record(job.per_table, TALLY, table.table).scattered
    scratch.base = scratch.block if scattered else record(job.gradients, GRADIENT, 0).source
    count, copied = np.int64(0), np.int64(0)
    # Feature by feature, so that two half batches add up in the order of one whole batch.
    for feature_index in range(job.feature_count):
        for gradient_index in range(job.gradient_count):
            gradient = record(job.gradients, GRADIENT, gradient_index)
            feature = record(gradient.features, FEATURE, feature_index)
            if feature.table != table.table:
                break
            element = copied if scattered else feature.start
            copied += feature.outputs * feature.dim
            if task.parts > 1 or gradient.skipped or job.weighted:
                count = _append_keys(scratch, count, task, gradient, feature, element, job.weighted)
            else:
                count = _append_all_keys(scratch, count, gradient, feature, element)
            if scattered:
                block = scratch.block + 4 * element
                call(table.copy_routine, (gradient, feature, block, np.int64(0), feature.outputs))
    return int(count)


@driver
def update(address: Any) -> None:
    job = record(address, UPDATE, 0)
    thread = job.threads - 1 - thread_number(job)  # It takes the tables that it has looked up.
    scratch = record(job.scratches, SCRATCH, thread)
    while True:
        index = claim(job, thread, job.task_count)
        if index < 0:
            break
        task = record(job.tasks, UPDATE_TASK, index)
        table = record(job.tables, TABLE, task.table)
        count = _collect(job, task, table, scratch)
        if count:
            _sort_by_row(scratch, count, table.rows)
            call(table.routine, (job, table, scratch, _find_runs(scratch, count)))
