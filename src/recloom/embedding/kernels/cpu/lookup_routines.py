"""The routines of forward and backward. Each handles a range of one feature's output rows."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from recloom._native import compiler
from recloom._native.builder import F32, I64, Function, Value, Variable
from recloom.embedding.kernels.cpu.records import WALK, WALK_FIELDS
from recloom.embedding.kernels.cpu.rows import Piece, Rows, prefetch_distance, sum_pieces, tiles
from recloom.embedding.kernels.interface import SKIPPED, Format
from recloom.embedding.kernels.layout import FEATURE
from recloom.embedding.store.table import Pooling


class _Walk(Function):
    """What these routines share: their arguments, and the loops over bags and ids."""

    def __init__(self, dim: int, pooling: Pooling) -> None:
        super().__init__(5)
        walk, feature, self.table, self._first, self._last = self.arguments
        self._dim, self._pooling = dim, pooling
        self.rows, offsets, self.weights, self.skipped, self.source, self.target = (
            walk.field(WALK, name) for name in WALK_FIELDS
        )
        self._start, self._stride = (feature.field(FEATURE, name) for name in ("start", "stride"))
        self._offsets = offsets + feature.field(FEATURE, "first_bag") * 4
        self._first_id = self._offsets.index(0)
        self._last_id = self._start_of(self._last) - 1

    def _start_of(self, output: Value) -> Value:
        return self._first_id + output if self._pooling == "none" else self._offsets.index(output)

    @contextmanager
    def outputs(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each output row's number, and where its ids begin and end."""
        with self.loop(self._first, self._last) as output:
            yield output, self._start_of(output), self._start_of(output + 1)

    @contextmanager
    def good_ids(self, begin: Value, end: Value) -> Iterator[tuple[Value, Value]]:
        """Each position and row, leaving out skipped ids."""
        with self.loop(begin, end) as position:
            row = self.rows.index(position)
            with self.when(row.compare("!=", SKIPPED % 2**32)):
                yield position, row

    def prefetch_first(self, rows: Rows) -> None:
        """Fetch the rows that come too early for `prefetch`: in a small batch, many of them."""
        begin = self._start_of(self._first)
        end = begin + prefetch_distance(rows.row_bytes)
        with self.loop(begin, end.clamp(max=self._start_of(self._last))) as position:
            rows.prefetch_whole(self.rows.index(position))

    def prefetch(self, rows: Rows, position: Value, tile: list[Piece]) -> None:
        distance = prefetch_distance(rows.row_bytes)
        rows.prefetch(self.rows.index((position + distance).clamp(max=self._last_id)), tile)

    def mean_factor(self, begin: Value, end: Value) -> Value | float:
        if self._pooling != "mean":
            return 1.0
        length = Variable(end - begin)
        with self.when(self.skipped > 0):
            length.set(self.constant(I64, 0))
            with self.good_ids(begin, end):
                length.add(1)
        return 1 / length.get().convert("sitofp", F32).clamp(min=1)

    def in_output(self, base: Value, output: Value) -> Value:
        return base + (self._start + output * self._stride) * 4

    def prefetch_output(self, base: Value, output: Value) -> None:
        # A feature's rows lie too far apart for the hardware to see them coming.
        self.in_output(base, output + prefetch_distance(self._dim * 4, lines=64)).prefetch(
            min(self._dim, 128) * 4
        )


@functools.cache
def forward(dim: int, pooling: Pooling, format: Format, weighted: bool) -> int:
    """Pool the table's rows into `target`."""
    walk = _Walk(dim, pooling)
    rows = Rows(walk.table, format, dim)
    walk.prefetch_first(rows)
    with walk.outputs() as (output, begin, end):
        walk.prefetch_output(walk.target, output)
        factor = walk.mean_factor(begin, end)
        for tile in tiles(walk, dim):
            sums = [Variable(walk.constant(F32, 0, piece.width)) for piece in tile]
            biases = Variable(walk.constant(F32, 0))
            with walk.good_ids(begin, end) as (position, row):
                walk.prefetch(rows, position, tile)
                address = rows.address(row)
                weight = (walk.weights + position * 4).load(F32) if weighted else 1.0
                if not isinstance(format, torch.dtype):
                    scale, bias = rows.scale_and_bias(address)
                    biases.add(bias * weight)
                    weight = scale * weight
                for total, piece in zip(sums, tile, strict=True):
                    total.add(rows.load(address, piece) * weight)
            for total, piece in zip(sums, tile, strict=True):
                if not isinstance(format, torch.dtype):
                    total.add(biases.get())
                piece.store(walk.in_output(walk.target, output), total.get() * factor)
    return compiler.routine_address(walk.finish())


@functools.cache
def copy_gradient(dim: int, pooling: Pooling) -> int:
    """Copy the gradient of each bag's sum from `source` to a block, passed as the table."""
    walk = _Walk(dim, pooling)
    with walk.outputs() as (output, begin, end):
        walk.prefetch_output(walk.source, output)
        factor = walk.mean_factor(begin, end)
        for tile in tiles(walk, dim):
            for piece in tile:
                gradient = piece.load(walk.in_output(walk.source, output))
                piece.store(walk.table + output * (4 * dim), gradient * factor)
    return compiler.routine_address(walk.finish())


@functools.cache
def weights_gradient(dim: int, pooling: Pooling, format: Format, weighted: bool) -> int:
    """Write to `target` each id's row times the gradient of its bag's sum, from `source`."""
    walk = _Walk(dim, pooling)
    rows = Rows(walk.table, format, dim)
    walk.prefetch_first(rows)
    with walk.outputs() as (output, begin, end):
        walk.prefetch_output(walk.source, output)
        gradient, factor = walk.in_output(walk.source, output), walk.mean_factor(begin, end)
        with walk.good_ids(begin, end) as (position, row):
            address, total = rows.address(row), Variable(walk.constant(F32, 0))
            for tile in tiles(walk, dim):
                walk.prefetch(rows, position, tile)
                total.add(sum_pieces([rows.load(address, p) * p.load(gradient) for p in tile]))
            (walk.target + position * 4).store(total.get() * factor)
    return compiler.routine_address(walk.finish())
