"""A pass in plain PyTorch. It reads no value back, so it never makes the host wait for a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recloom.metrics.batch import WEIGHTS, Batch, counted, faulty
from recloom.metrics.definitions import Term
from recloom.metrics.formulas.sums import missing
from recloom.metrics.history import Slot, write_values
from recloom.metrics.plan import Pass


class Job(NamedTuple):
    """One task's part in a pass."""

    task: int
    batch: Batch
    slot: Slot | None  # where the first pass copies the rows


def run(step: Pass, jobs: Sequence[Job], sums: Tensor, faults: Tensor) -> None:
    """Write the pass's columns of `sums`, and a first pass's `faults`, in each job's row.

    The batches have one length, and are taken together as [tasks, rows].
    """
    p, y, w = map(torch.stack, zip(*(job.batch.floats() for job in jobs), strict=True))
    given = [job.batch.segments for job in jobs if job.batch.segments is not None]
    segments = torch.stack(given) if given else None
    kept, totals = counted(y, w), sums.new_zeros(len(jobs), sums.shape[1])

    # A term may fail on NaN or on a value out of range, even in a row that is then left out.
    tame = [
        torch.where(kept, column, 0).nan_to_num().clamp(*span)
        for column, span in ((p, step.predictions), (y, step.labels), (w, WEIGHTS))
    ]

    def values(term: Term) -> Tensor:
        return term(p, y, w) if term is missing else torch.where(kept, term(*tame).double(), 0)

    for column, term in step.terms:
        totals[:, column] = values(term).sum(1)
    if segments is not None:
        places = segments.clamp(0, step.segments - 1)
        for column, term in step.segmented:
            totals.scatter_add_(1, places + column, values(term))
    found = faulty(step, p, y, w, segments).any(2) if step.first else None
    for place, job in enumerate(jobs):
        sums[job.task] += totals[place]
        if found is not None:
            faults[job.task] = found[:, place]
            if job.slot is not None:
                write_values(job.slot, job.batch)
