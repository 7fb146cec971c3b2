"""Emitting the loop that checks, sums and keeps the rows of several tasks in one reading."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir

from recloom._native import compiler
from recloom.metrics.batch import WEIGHTS
from recloom.metrics.formulas.sums import missing
from recloom.metrics.kernels.expressions import BIT, DOUBLE, LONG, Vectors, trace
from recloom.metrics.plan import Pass

# A job is so many 64-bit integers: its row count, then the addresses of p, y and w, of where each
# is kept, and of its sums.
JOB_FIELDS = 8
ELEMENTS = {
    torch.float32: ir.FloatType(),
    torch.float64: DOUBLE,
    torch.int64: LONG,
    torch.int32: ir.IntType(32),
    torch.bool: ir.IntType(8),
}
Dtypes = tuple[torch.dtype, torch.dtype, torch.dtype | None, torch.dtype | None]


def source(step: Pass, dtypes: Dtypes) -> str:
    """`routine(jobs, count)`, which returns whether any row is out of range.

    `dtypes` are those of p, y, w (None for ones) and the kept rows (None to keep none).
    """
    return str(_Routine(step, dtypes).module)


class _Routine:
    def __init__(self, step: Pass, dtypes: Dtypes) -> None:
        self._step, self._dtypes = step, dtypes
        self._graphs: list[Any] = [trace(term) for _, term in step.terms]
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(LONG, [LONG, LONG]), "routine")
        b = self._builder = ir.IRBuilder(function.append_basic_block())
        jobs, count = function.args
        faults = self._variable(LONG(0))
        width = 8 if compiler.has_wide_registers() else 4
        with self._range(LONG(0), count, 1) as job:
            first = b.mul(job, LONG(JOB_FIELDS))
            rows, *addresses = (
                b.load(self._place(jobs, LONG, b.add(first, LONG(field)), LONG))
                for field in range(JOB_FIELDS)
            )
            whole = b.and_(rows, LONG(-width))
            for lanes, start, stop in ((width, LONG(0), whole), (1, whole, rows)):
                found = self._sweep(Vectors(b, lanes), start, stop, addresses)
                b.store(b.or_(b.load(faults), found), faults)
        b.ret(b.load(faults))

    def _sweep(self, vectors: Vectors, start: Any, stop: Any, addresses: Sequence[Any]) -> Any:
        b, step = self._builder, self._step
        *dtypes, kept = self._dtypes
        totals = [self._variable(vectors.constant(0)) for _ in step.terms]
        faults = self._variable(ir.Constant(ir.VectorType(BIT, vectors.width), None))
        with self._range(start, stop, vectors.width) as row:
            inputs = _, y, w = [
                self._load(vectors, address, dtype, row)
                for address, dtype in zip(addresses, dtypes, strict=False)
            ]
            counted = b.and_(vectors.compare("==", y, y), b.not_(vectors.compare("==", w, 0)))
            for total, (_, term), graph in zip(totals, step.terms, self._graphs, strict=True):
                before = b.load(total)
                after = b.fadd(before, vectors.evaluate(graph, inputs))
                b.store(after if term is missing else b.select(counted, after, before), total)
            if step.first:
                ranges = (step.predictions, step.labels, WEIGHTS)
                valid = counted
                for value, (low, high) in zip(inputs, ranges, strict=True):
                    valid = b.and_(valid, vectors.compare(">=", value, low))
                    valid = b.and_(valid, vectors.compare("<=", value, high))
                b.store(b.or_(b.load(faults), b.xor(valid, counted)), faults)
            if kept is not None:
                for value, address in zip(inputs, addresses[3:], strict=False):
                    self._store(value, address, ELEMENTS[kept], row)
        for total, (column, _) in zip(totals, step.terms, strict=True):
            place = self._place(addresses[-1], DOUBLE, LONG(column), DOUBLE)
            value, lanes = b.load(place), b.load(total)
            for lane in range(vectors.width):
                value = b.fadd(value, b.extract_element(lanes, LONG(lane)))
            b.store(value, place)
        return b.zext(b.bitcast(b.load(faults), ir.IntType(vectors.width)), LONG)

    def _load(self, vectors: Vectors, address: Any, dtype: torch.dtype | None, row: Any) -> Any:
        if dtype is None:
            return vectors.constant(1)
        b, element = self._builder, ELEMENTS[dtype]
        place = self._place(address, element, row, ir.VectorType(element, vectors.width))
        value = b.load(place, align=1)
        if dtype == torch.bool:
            return vectors.number(b.icmp_unsigned("!=", value, ir.Constant(value.type, None)))
        return (b.fpext if dtype.is_floating_point else b.sitofp)(value, vectors.floats)

    def _store(self, value: Any, address: Any, element: Any, row: Any) -> None:
        vector = ir.VectorType(element, value.type.count)
        place = self._place(address, element, row, vector)
        self._builder.store(self._builder.fptrunc(value, vector), place, align=1)

    def _place(self, address: Any, element: Any, index: Any, pointee: Any) -> Any:
        b = self._builder
        place = b.gep(b.inttoptr(address, element.as_pointer()), [index])
        return b.bitcast(place, pointee.as_pointer())

    def _variable(self, initial: Any) -> Any:
        b = self._builder
        block = b.block
        b.position_at_start(b.function.entry_basic_block)  # only these become registers
        variable = b.alloca(initial.type)
        b.position_at_end(block)
        b.store(initial, variable)
        return variable

    @contextlib.contextmanager
    def _range(self, start: Any, stop: Any, stride: int) -> Iterator[Any]:
        b, counter = self._builder, self._variable(start)
        test, body, done = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        index = b.load(counter)
        b.cbranch(b.icmp_signed("<", index, stop), body, done)
        b.position_at_end(body)
        yield index
        b.store(b.add(index, LONG(stride)), counter)
        b.branch(test)
        b.position_at_end(done)
