"""How a driver's threads share out its tasks.

Each thread starts on its own stretch of the list, and helps the others when that is done.
Neighbouring features share the output's cache lines, and a table's rows are still in the cache of
the core that looked them up, so stretches are faster than taking turns.
"""

from typing import Any

from recloom._native.intrinsics import ask, fetch_add, helper, record
from recloom.embedding.kernels.cpu.records import STRETCH


@helper
def thread_number(job: Any) -> int:
    """OpenMP's numbers stay with their threads from one launch to the next."""
    return int(ask(job.numbering) if job.numbering else fetch_add(job, "arrived", 1))


@helper
def claim(job: Any, thread: int, tasks: int) -> int:
    """The number of a task that nobody has taken, or -1."""
    for turn in range(job.threads):
        stretch = (thread + turn) % job.threads
        task = tasks * stretch // job.threads
        task += fetch_add(record(job.stretches, STRETCH, stretch), "taken", 1)
        if task < tasks * (stretch + 1) // job.threads:
            return int(task)
    return -1
