"""Running a routine over a batch's samples, a block of them at a time."""

import ctypes
from typing import Any

from recloom._native.intrinsics import call, fetch_add, record
from recloom.embedding.kernels.cpu import threads
from recloom.embedding.kernels.cpu.drivers import driver
from recloom.embedding.kernels.layout import record_type

BLOCK = 32
# A job's record begins with these. Its routine takes (job, first sample, end).
BLOCK_FIELDS = ("next_task", "samples", "routine")
_START = record_type(*BLOCK_FIELDS)


@driver
def _each_block(address: Any) -> None:
    job = record(address, _START, 0)
    while True:
        begin = fetch_add(job, "next_task", 1) * BLOCK
        if begin >= job.samples:
            break
        call(job.routine, (job, begin, min(begin + BLOCK, job.samples)))


def run_blocks(job: ctypes.Structure, work: int) -> None:
    threads.run(_each_block(), job, threads.count(work))
