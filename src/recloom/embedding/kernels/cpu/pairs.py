"""The dot product of each pair of a sample's vectors, and its gradient.

A batched matrix product spends most of its time setting up for matrices this small, and computes
each pair twice.
"""

import ctypes
import functools
from typing import Any

import numpy as np
import torch

from recloom._native import compiler
from recloom._native.builder import F32, I64, Function, Value, Variable
from recloom.embedding.kernels.cpu.blocks import BLOCK_FIELDS, run_blocks
from recloom.embedding.kernels.cpu.rows import sum_pieces, tiles
from recloom.embedding.kernels.layout import record_type

# `joined` is the output or its gradient. A sample's vectors are its `first`, then its `others`.
_JOB = record_type(
    *(*BLOCK_FIELDS, "vectors"),
    *("first", "others", "joined", "first_gradient", "others_gradient"),
)
_Job: Any = np.ctypeslib.as_ctypes_type(_JOB)


class _Routine(Function):
    def __init__(self, dim: int) -> None:
        super().__init__(3)
        self._job = self.arguments[0]
        self._dim, self._count = dim, self._job.field(_JOB, "vectors")

    def build(self, backward: bool) -> str:
        width = ((self._count * (self._count - 1)) >> 1) + self._dim
        with self.loop(self.arguments[1], self.arguments[2]) as self._sample:
            self._joined = self._job.field(_JOB, "joined") + self._sample * width * 4
            self._inputs = self._rows("first", "others")
            (self._backward if backward else self._forward)()
        return self.finish()

    def _rows(self, first: str, others: str) -> tuple[Value, Value]:
        """The addresses of vector 0, and of where it would be if it came before the others."""
        size = self._dim * 4
        start = self._job.field(_JOB, others) + (self._sample * (self._count - 1) - 1) * size
        return self._job.field(_JOB, first) + self._sample * size, start

    def _vector(self, rows: tuple[Value, Value], number: Value) -> Value:
        return (number > 0).select(rows[1] + number * (self._dim * 4), rows[0])

    def _product(self, low: Value, high: Value) -> Value:
        pair = low * self._count - ((low * (low + 3)) >> 1) + high - 1
        return self._joined + (pair + self._dim) * 4

    def _forward(self) -> None:
        for tile in tiles(self, self._dim):
            for piece in tile:
                piece.store(self._joined, piece.load(self._inputs[0]))
        with self.loop(0, self._count) as low, self.loop(low + 1, self._count) as high:
            left, right = (self._vector(self._inputs, number) for number in (low, high))
            total = Variable(self.constant(F32, -0.0))
            for tile in tiles(self, self._dim):
                total.add(sum_pieces([piece.load(left) * piece.load(right) for piece in tile]))
            self._product(low, high).store(total.get())

    def _backward(self) -> None:
        gradients = self._rows("first_gradient", "others_gradient")
        with self.loop(0, self._count) as own:
            for tile in tiles(self, self._dim):
                direct = (piece.load(self._joined) for piece in tile)
                zeros = (self.constant(F32, 0, piece.width) for piece in tile)
                sums = [*map(Variable, map((own > 0).select, zeros, direct))]
                for begin, end in ((self.constant(I64, 0), own), (own + 1, self._count)):
                    with self.loop(begin, end) as other:
                        pair = (other, own) if end is own else (own, other)
                        factor = self._product(*pair).load(F32)
                        for total, piece in zip(sums, tile, strict=True):
                            total.add(piece.load(self._vector(self._inputs, other)) * factor)
                for total, piece in zip(sums, tile, strict=True):
                    piece.store(self._vector(gradients, own), total.get())


@functools.cache
def _routine(dim: int, backward: bool) -> int:
    return compiler.routine_address(_Routine(dim).build(backward))


def run(
    first: torch.Tensor, others: torch.Tensor, joined: torch.Tensor, *gradients: torch.Tensor
) -> None:
    """Fill `joined` or, given them, the two `gradients` from it. All are contiguous float32."""
    samples, dim = first.shape
    vectors = 1 + others.shape[1] // dim
    addresses = (tensor.data_ptr() for tensor in (first, others, joined, *gradients))
    job: ctypes.Structure = _Job(0, samples, _routine(dim, bool(gradients)), vectors, *addresses)
    run_blocks(job, others.numel() * vectors)
