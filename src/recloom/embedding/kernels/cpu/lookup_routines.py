"""The routines of forward and backward. Each handles a range of one feature's output rows."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from recloom.embedding.kernels.cpu import compiler
from recloom.embedding.kernels.cpu.ir import F32, I64, Function, Value, Variable
from recloom.embedding.kernels.cpu.records import CALL
from recloom.embedding.kernels.cpu.rows import Piece, Rows, prefetch_distance, sum_pieces, tiles
from recloom.embedding.kernels.interface import SKIPPED, Format
from recloom.embedding.layout import FEATURE
from recloom.embedding.table import Pooling

_LINES_AHEAD = 96
_OUTPUTS_AHEAD = 8


class _Walk(Function):
    """What these routines share: their arguments, and the loops over bags and ids."""

    def __init__(self, dim: int, pooling: Pooling) -> None:
        super().__init__(5)
        call, feature, self.table, self._first, self._last = self.arguments
        self._dim, self._pooling = dim, pooling
        self.rows, self.weights, self.skipped, self.source, self.target = (
            call.field(CALL, name) for name in ("rows", "weights", "skipped", "source", "target")
        )
        self._start, self._stride, self._block = (
            feature.field(FEATURE, name) for name in ("start", "stride", "block")
        )
        self._offsets = call.field(CALL, "offsets") + feature.field(FEATURE, "first_bag") * 4
        self._first_id = self._offsets.index(0)

    @contextmanager
    def outputs(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each output row's number, and where its ids begin and end."""
        with self.loop(self._first, self._last) as output:
            if self._pooling == "none":
                yield output, self._first_id + output, self._first_id + output + 1
            else:
                yield output, self._offsets.index(output), self._offsets.index(output + 1)

    @contextmanager
    def good_ids(self, begin: Value, end: Value) -> Iterator[tuple[Value, Value]]:
        """Each position and row, leaving out skipped ids."""
        with self.loop(begin, end) as position:
            row = self.rows.index(position)
            with self.when(row.compare("!=", SKIPPED % 2**32)):
                yield position, row

    def prefetch(self, rows: Rows, position: Value, tile: list[Piece]) -> None:
        distance = prefetch_distance(rows.row_bytes, _LINES_AHEAD)
        rows.prefetch(self.rows.index(position + distance), tile)

    def mean_factor(self, begin: Value, end: Value) -> Value:
        length = Variable(end - begin)
        with self.when(self.skipped > 0):
            length.set(self.constant(I64, 0))
            with self.good_ids(begin, end):
                length.add(1)
        return 1 / length.get().convert("sitofp", F32).clamp(min=1)

    def in_output(self, base: Value, output: Value) -> Value:
        return base + (self._start + output * self._stride) * 4

    def in_blocks(self, base: Value, output: Value) -> Value:
        return base + (self._block + output * self._dim) * 4

    def prefetch_output(self, base: Value, output: Value) -> None:
        # A feature's rows lie too far apart for the hardware to see them coming.
        self.in_output(base, output + _OUTPUTS_AHEAD).prefetch(min(self._dim, 128) * 4)


@functools.cache
def forward(dim: int, pooling: Pooling, format: Format, weighted: bool) -> int:
    """Pool the table's rows into `target`."""
    walk = _Walk(dim, pooling)
    rows = Rows(walk.table, format, dim)
    with walk.outputs() as (output, begin, end):
        walk.prefetch_output(walk.target, output)
        factor = walk.mean_factor(begin, end) if pooling == "mean" else 1.0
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
def keep_gradient(dim: int, pooling: Pooling) -> int:
    """Copy the output gradient in `source` to contiguous blocks in `target`."""
    walk = _Walk(dim, pooling)
    with walk.outputs() as (output, begin, end):
        walk.prefetch_output(walk.source, output)
        factor = walk.mean_factor(begin, end) if pooling == "mean" else 1.0
        for tile in tiles(walk, dim):
            for piece in tile:
                gradient = piece.load(walk.in_output(walk.source, output))
                piece.store(walk.in_blocks(walk.target, output), gradient * factor)
    return compiler.routine_address(walk.finish())


@functools.cache
def weights_gradient(dim: int, pooling: Pooling, format: Format) -> int:
    """Write to `target` each id's row times its output row's gradient, from `source`'s blocks."""
    walk = _Walk(dim, pooling)
    rows = Rows(walk.table, format, dim)
    with walk.outputs() as (output, begin, end), walk.good_ids(begin, end) as (position, row):
        gradient, address = walk.in_blocks(walk.source, output), rows.address(row)
        total = Variable(walk.constant(F32, 0))
        for tile in tiles(walk, dim):
            walk.prefetch(rows, position, tile)
            total.add(sum_pieces([rows.load(address, p) * p.load(gradient) for p in tile]))
        (walk.target + position * 4).store(total.get())
    return compiler.routine_address(walk.finish())
