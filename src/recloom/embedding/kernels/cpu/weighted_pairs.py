"""The sums of `models/field_pairs.py` and their gradients, while each sample is in the cache.

A feature's partner is the weighted sum of the other features' vectors. The pairs' sum is that of
each vector times its partner, and the partner is also half of the vector's gradient.
"""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from recloom._native import compiler
from recloom._native.builder import F32, Function, Value, Variable
from recloom._torch import memory
from recloom.embedding.kernels.cpu.blocks import BLOCK, BLOCK_FIELDS, run_blocks
from recloom.embedding.kernels.cpu.rows import LANES
from recloom.embedding.kernels.layout import record_type

# `linear` is `[samples, dim]` and `pairs` is `[samples, tasks]`: the outputs, or their gradients.
# Each block has its own sum of the weights' gradient, so that threads cannot change the result.
_JOB = record_type(
    *(*BLOCK_FIELDS, "features", "tasks"),
    *("vectors", "weights", "mask", "partners", "linear", "pairs"),
    *("vectors_gradient", "weights_gradients"),
)
_Job: Any = np.ctypeslib.as_ctypes_type(_JOB)
_TILE = 8  # So many features' sums are kept in registers at once.


class _Routine(Function):
    def __init__(self, dim: int, tile: int) -> None:
        super().__init__(3)
        job, self._begin, self._end = self.arguments
        self._job = {name: job.field(_JOB, name) for name in _JOB.names or ()}
        self._dim, self._tile = dim, tile
        self._features, self._tasks = self._job["features"], self._job["tasks"]
        lanes = LANES if compiler.has_wide_registers() else LANES // 2
        widths = [lanes] * (dim // lanes) + [bit for bit in (8, 4, 2, 1) if dim % lanes & bit]
        self._pieces = [(4 * sum(widths[:place]), width) for place, width in enumerate(widths)]

    def _row(self, array: str, outer: Value, feature: Value | int = 0) -> Value:
        return self._job[array] + (outer * self._features + feature) * (4 * self._dim)

    def _tiles(self) -> Iterator[Value]:
        """The last tile overlaps the one before it, and stores the same values again."""
        with self.loop(0, self._features, self._tile) as first:
            yield first.clamp(max=self._features - self._tile)

    def _zeros(self, count: int, width: int) -> list[Variable]:
        return [Variable(self.constant(F32, 0, width)) for _ in range(count)]

    def _weight(self, array: Value, matrix: Value, row: Value, column: Value) -> Value:
        return array + ((matrix * self._features + row) * self._features + column) * 4

    def forward(self) -> str:
        with self.loop(self._begin, self._end) as sample:
            for at, width in self._pieces:
                [linear] = self._zeros(1, width)
                with self.loop(0, self._features) as feature:
                    linear.add((self._row("vectors", sample, feature) + at).load(F32, width))
                (self._job["linear"] + sample * (4 * self._dim) + at).store(linear.get())
            with self.loop(0, self._tasks) as task:
                own, total = sample * self._tasks + task, Variable(self.constant(F32, 0))
                for at, width in self._pieces:
                    self._find_partners(sample, task, at, width)
                    [products] = self._zeros(1, width)
                    with self.loop(0, self._features) as feature:
                        partner = (self._row("partners", own, feature) + at).load(F32, width)
                        vector = (self._row("vectors", sample, feature) + at).load(F32, width)
                        products.add(partner * vector)
                    total.add(products.get().sum())
                self._job["pairs"].store(total.get(), at=own)
        return self.finish()

    def _find_partners(self, sample: Value, task: Value, at: int, width: int) -> None:
        mask = (self._job["mask"] + at).load(F32, width)
        for first in self._tiles():
            sums = self._zeros(self._tile, width)
            with self.loop(0, self._features) as other:
                vector = (self._row("vectors", sample, other) + at).load(F32, width)
                weights = self._weight(self._job["weights"], task, other, first)
                for step, total in enumerate(sums):
                    total.add(vector * (weights + 4 * step).load(F32))
            for step, total in enumerate(sums):
                row = self._row("partners", sample * self._tasks + task, first + step)
                (row + at).store(total.get() * mask)

    def backward(self) -> str:
        with self.loop(self._begin, self._end) as sample, self.loop(0, self._features) as feature:
            for at, width in self._pieces:
                linear = self._job["linear"] + sample * (4 * self._dim) + at
                total = Variable(linear.load(F32, width))
                with self.loop(sample * self._tasks, (sample + 1) * self._tasks) as own:
                    partner = (self._row("partners", own, feature) + at).load(F32, width)
                    total.add(partner * (self._job["pairs"].load(F32, at=own) * 2))
                (self._row("vectors_gradient", sample, feature) + at).store(total.get())
        with self.loop(0, self._tasks) as task:
            for first in self._tiles():
                with self.loop(0, first + self._tile) as other:
                    self._sum_products(task, first, other)
        return self.finish()

    def _sum_products(self, task: Value, first: Value, other: Value) -> None:
        """The gradient is symmetric, so each product is found once and stored twice."""
        totals = [self.constant(F32, 0)] * self._tile
        for at, width in self._pieces:
            sums, mask = self._zeros(self._tile, width), (self._job["mask"] + at).load(F32, width)
            with self.loop(self._begin, self._end) as sample:
                gradient = self._job["pairs"].load(F32, at=sample * self._tasks + task)
                scaled = (self._row("vectors", sample, other) + at).load(F32, width) * gradient
                for step, total in enumerate(sums):
                    row = self._row("vectors", sample, first + step)
                    total.add((row + at).load(F32, width) * scaled)
            totals = [x + (own.get() * mask).sum() for x, own in zip(totals, sums, strict=True)]
        matrix = (self._begin >> (BLOCK.bit_length() - 1)) * self._tasks + task
        for step, value in enumerate(totals):
            for pair in ((first + step, other), (other, first + step)):
                self._weight(self._job["weights_gradients"], matrix, *pair).store(value)


@functools.cache
def _routine(dim: int, tile: int, backward: bool) -> int:
    routine = _Routine(dim, tile)
    return compiler.routine_address(routine.backward() if backward else routine.forward())


@functools.cache
def _mask(dim: int, tasks: int) -> torch.Tensor:
    return torch.from_numpy((np.arange(dim) >= tasks).astype(np.float32))


def _run(vectors: torch.Tensor, weights: torch.Tensor, *others: torch.Tensor) -> None:
    (samples, features, dim), tasks = vectors.shape, len(weights)
    routine = _routine(dim, _TILE if features >= _TILE else 1, backward=len(others) > 3)
    addresses = (x.data_ptr() for x in (vectors, weights, _mask(dim, tasks), *others))
    job: ctypes.Structure = _Job(0, samples, routine, features, tasks, *addresses)
    run_blocks(job, vectors.numel() * features // _TILE)


def forward(vectors: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Give the partners, and the two sums. All tensors are contiguous float32."""
    (samples, features, dim), tasks = vectors.shape, len(weights)
    partners = memory.empty((samples, tasks, features, dim))
    linear, pairs = vectors.new_empty(samples, dim), vectors.new_empty(samples, tasks)
    _run(vectors, weights, partners, linear, pairs)
    return partners, linear[:, :tasks].clone(), pairs


def backward(
    vectors: torch.Tensor,
    weights: torch.Tensor,
    partners: torch.Tensor,
    of_linear: torch.Tensor,
    of_pairs: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give the gradients of the vectors and of the weights, from those of the two sums."""
    samples, _, dim = vectors.shape
    spread = torch.nn.functional.pad(of_linear, (0, dim - len(weights))).contiguous()
    of_vectors = torch.empty_like(vectors)
    of_weights = weights.new_empty(-(-samples // BLOCK), *weights.shape)
    _run(vectors, weights, partners, spread, of_pairs.contiguous(), of_vectors, of_weights)
    return of_vectors, of_weights.sum(0)
