"""The drivers that check a call's input and walk its bags."""

from typing import Any

import numpy as np

from recloom._native.intrinsics import call, fetch_add, helper, pointer, record
from recloom.embedding.kernels.cpu.drivers import driver
from recloom.embedding.kernels.cpu.records import CALL, CHECK
from recloom.embedding.kernels.cpu.scheduling import claim, thread_number
from recloom.embedding.kernels.interface import SKIPPED
from recloom.embedding.kernels.layout import FEATURE


@helper
def _copy_below(source: int, itemsize: int, copy: int, begin: int, end: int, limit: int) -> int:
    """Copy entries as 32 bits. Those outside [0, limit) become SKIPPED, and are counted."""
    target = pointer(copy, np.int32)
    bad = 0
    # One loop for each width, so that both vectorise.
    if itemsize == 4:
        narrow = pointer(source, np.int32)
        for position in range(begin, end):
            value = narrow[position]
            good = np.uint64(np.int64(value)) < np.uint64(limit)
            target[position] = value if good else SKIPPED
            bad += not good
    else:
        wide = pointer(source, np.int64)
        for position in range(begin, end):
            value = wide[position]
            good = np.uint64(value) < np.uint64(limit)
            target[position] = value if good else SKIPPED
            bad += not good
    return bad


@helper
def _piece(begin: int, end: int, task: int, pieces: int) -> tuple[int, int]:
    piece, size = task % pieces, end - begin
    return begin + size * piece // pieces, begin + size * (piece + 1) // pieces


@helper
def _check_offsets(job: Any, task: int) -> None:
    """Judges the copy, which no other thread of the caller's can change under it."""
    copy, count = pointer(job.own_offsets, np.int32), job.bags + 1
    begin, end = _piece(np.int64(0), count, task, job.threads)
    bad = _copy_below(job.offsets, job.offset_bytes, job.own_offsets, begin, end, job.ids + 1)
    falls = False
    for position in range(begin, end - 1):
        falls |= copy[position + 1] < copy[position]
    fetch_add(job, "bad_offsets", bad + falls)
    if fetch_add(job, "finished", 1) == job.threads - 1:  # The last one checks the seams.
        falls = copy[0] != 0 or copy[count - 1] != job.ids
        for piece in range(1, job.threads):
            seam = max(1, _piece(np.int64(0), count, piece, job.threads)[0])
            falls |= seam < count and copy[seam] < copy[seam - 1]
        fetch_add(job, "bad_offsets", np.int64(falls))
        fetch_add(job, "finished", 1)


@helper
def _check_ids(job: Any, task: int) -> None:
    offsets = pointer(job.own_offsets, np.int32)
    feature = record(job.features, FEATURE, task // job.pieces)
    begin, end = offsets[feature.first_bag], offsets[feature.first_bag + feature.bags]
    begin, end = _piece(np.int64(begin), np.int64(end), task, job.pieces)
    bad = _copy_below(job.indices, job.index_bytes, job.rows, begin, end, feature.rows)
    if bad:
        fetch_add(job, "bad_ids", bad)


@driver
def check(address: Any) -> None:
    job = record(address, CHECK, 0)
    task = fetch_add(job, "next_task", 1)
    while task < job.threads:
        _check_offsets(job, task)
        task = fetch_add(job, "next_task", 1)
    # Every piece of the offsets is in the hands of a running thread, so this wait is short.
    while fetch_add(job, "finished", 0) <= job.threads:
        pass
    while task < job.threads + job.feature_count * job.pieces and not job.bad_offsets:
        _check_ids(job, task - job.threads)
        task = fetch_add(job, "next_task", 1)


@driver
def walk_outputs(address: Any) -> None:
    """Hand each feature's output rows, a piece at a time, to its table's routine."""
    job = record(address, CALL, 0)
    routines, tables = pointer(job.routines, np.int64), pointer(job.tables, np.int64)
    thread = thread_number(job)
    while True:
        task = claim(job, thread, job.feature_count * job.pieces)
        if task < 0:
            break
        feature = record(job.features, FEATURE, task // job.pieces)
        first, last = _piece(np.int64(0), feature.outputs, task, job.pieces)
        call(routines[feature.table], (job, feature, tables[feature.table], first, last))
