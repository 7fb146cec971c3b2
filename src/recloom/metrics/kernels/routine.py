"""Emitting the loop that checks, sums and keeps the rows of several tasks in one reading."""

from collections.abc import Sequence
from typing import Any

import torch

from recloom._native import compiler
from recloom._native.builder import F32, F64, I1, I8, I32, I64, Function, Value, Variable
from recloom.metrics.batch import WEIGHTS
from recloom.metrics.formulas.sums import missing
from recloom.metrics.kernels.expressions import Vectors, trace
from recloom.metrics.plan import Pass

# A job is so many 64-bit integers: its row count, then the addresses of p, y and w, of where each
# is kept, and of its sums.
JOB_FIELDS = 8
ELEMENTS = {
    torch.float32: F32,
    torch.float64: F64,
    torch.int64: I64,
    torch.int32: I32,
    torch.bool: I8,
}
Dtypes = tuple[torch.dtype, torch.dtype, torch.dtype | None, torch.dtype | None]


def source(step: Pass, dtypes: Dtypes) -> str:
    """Build `routine(jobs, count)`, which returns whether any row is out of range.

    `dtypes` are those of p, y, w (None for ones) and the kept rows (None to keep none).
    """
    return _Routine(step, dtypes).build()


class _Routine(Function):
    def __init__(self, step: Pass, dtypes: Dtypes) -> None:
        super().__init__(2, returns=True)
        self._step, self._dtypes = step, dtypes
        self._graphs: list[Any] = [trace(term) for _, term in step.terms]

    def build(self) -> str:
        jobs, count = self.arguments
        faulty = Variable(self.constant(I1, 0))
        width = 8 if compiler.has_wide_registers() else 4
        with self.loop(0, count) as job:
            rows, *addresses = (
                jobs.load(I64, at=job * JOB_FIELDS + field) for field in range(JOB_FIELDS)
            )
            # Whole vectors come first, and then the rows that are left, one at a time.
            whole = rows & -width
            for lanes, start, stop in ((width, self.constant(I64, 0), whole), (1, whole, rows)):
                found = self._sweep(Vectors(self, lanes), start, stop, addresses)
                faulty.set(faulty.get() | found)
        return self.finish(faulty.get().convert("zext", I64))

    def _sweep(
        self, vectors: Vectors, start: Value, stop: Value, addresses: Sequence[Value]
    ) -> Value:
        """Add some of a job's rows to its sums, and return whether any of them is faulty."""
        step, (*dtypes, kept) = self._step, self._dtypes
        totals = [Variable(vectors.constant(0)) for _ in step.terms]
        faults = Variable(self.constant(I1, 0, vectors.width))
        with self.loop(start, stop, vectors.width) as row:
            inputs = _, y, w = [
                _read(vectors, address, dtype, row)
                for address, dtype in zip(addresses, dtypes, strict=False)
            ]
            counted = y.compare("==", y) & ~w.compare("==", 0)
            for total, (_, term), graph in zip(totals, step.terms, self._graphs, strict=True):
                before = total.get()
                after = before + vectors.evaluate(graph, inputs)
                total.set(after if term is missing else counted.select(after, before))
            if step.first:
                ranges = (step.predictions, step.labels, WEIGHTS)
                valid = counted
                for value, (low, high) in zip(inputs, ranges, strict=True):
                    valid = valid & value.compare(">=", low) & value.compare("<=", high)
                faults.set(faults.get() | (valid ^ counted))
            if kept is not None:
                for value, address in zip(inputs, addresses[3:], strict=False):
                    address.store(value.convert("fptrunc", ELEMENTS[kept]), at=row)
        for total, (column, _) in zip(totals, step.terms, strict=True):
            sums, place, lanes = addresses[-1], self.constant(I64, column), total.get()
            value = sums.load(F64, at=place)
            for lane in range(vectors.width):
                value = value + lanes.lane(lane)
            sums.store(value, at=place)
        return faults.get().any()


def _read(vectors: Vectors, address: Value, dtype: torch.dtype | None, row: Value) -> Value:
    """Load a column's values from this row on as float64. A column without a dtype is all ones."""
    if dtype is None:
        return vectors.constant(1)
    values = address.load(ELEMENTS[dtype], vectors.width, at=row)
    if dtype == torch.bool:
        return vectors.number(values.compare("!=", 0))
    return values.convert("fpext" if dtype.is_floating_point else "sitofp", F64)
