"""Emitting the loads and stores of a row, in each storage format."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from recloom._native import compiler
from recloom._native.builder import F16, F32, I8, I16, I32, I64, Function, Value, vector
from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.cpu.records import LOOKAHEAD
from recloom.embedding.kernels.interface import QUANTIZED_HEADER_BYTES, Format, quantized_row_bytes

LANES = 16


class Piece(NamedTuple):
    """A power-of-two run of a row's columns: one vector. No piece needs a mask or overreads."""

    number: int  # within its tile
    column: Value
    width: int

    def load(self, floats: Value) -> Value:
        return (floats + self.column * 4).load(F32, self.width)

    def store(self, floats: Value, value: Value) -> None:
        (floats + self.column * 4).store(value)


def tile_width() -> int:
    """How many columns to hold in registers at once."""
    return 256 if compiler.has_wide_registers() else 64


def tiles(function: Function, dim: int) -> Iterator[list[Piece]]:
    """Cover a row with tiles of pieces. Code emitted for a full tile may run in a loop."""

    def pieces(start: Value, size: int) -> list[Piece]:
        widths = [LANES] * (size // LANES) + [bit for bit in (8, 4, 2, 1) if size & bit]
        return [Piece(i, start + sum(widths[:i]), width) for i, width in enumerate(widths)]

    size = tile_width()
    looped = dim // size * size if dim > size else 0
    if looped:
        with function.loop(0, looped, size) as start:
            yield pieces(start, size)
    if dim > looped:
        yield pieces(function.constant(I64, looped), dim - looped)


def sum_pieces(values: list[Value]) -> Value:
    """The sum of all lanes of a tile's vectors, which come widest first."""
    total = values[0]
    for value in values[1:]:
        total = total.fold(value.width or 1) + value
    return total.sum()


def prefetch_distance(row_bytes: int, lines: int = 256) -> int:
    """How many rows ahead to fetch so that about `lines` cache lines are on their way."""
    return max(4, min(LOOKAHEAD // 2, lines * 64 // max(row_bytes, 64)))


class Rows:
    """Reads and writes the rows of one table."""

    def __init__(self, base: Value, format: Format, dim: int) -> None:
        if format in (torch.float16, 8, 4) and not compiler.converts_float16():
            raise RuntimeError(
                "Float16 and quantized tables need a processor with F16C. "
                "Use bfloat16 tables, or pass kernels='reference'."
            )
        self.base, self.format = base, format
        if isinstance(format, torch.dtype):
            self.bits, self.header, self.row_bytes = 8 * format.itemsize, 0, dim * format.itemsize
        else:
            self.bits, self.header = format, QUANTIZED_HEADER_BYTES
            self.row_bytes = quantized_row_bytes(dim, format)

    def address(self, row: Value) -> Value:
        return self.base + row * self.row_bytes

    def _column(self, address: Value, column: Value) -> Value:
        return address + self.header + ((column * self.bits) >> 3)

    def prefetch(self, row: Value, tile: list[Piece]) -> None:
        size = (sum(piece.width for piece in tile) * self.bits + 7) // 8
        (self.address(row) + ((tile[0].column * self.bits) >> 3)).prefetch(self.header + size)

    def prefetch_whole(self, row: Value) -> None:
        self.address(row).prefetch(min(self.row_bytes, 1024))  # the hardware follows from there

    def scale_and_bias(self, address: Value) -> tuple[Value, Value]:
        header = address.load(F16, 2).convert("fpext", F32)
        return header.lanes(0, 1).reinterpret(F32), header.lanes(1, 2).reinterpret(F32)

    def load(self, address: Value, piece: Piece) -> Value:
        """The piece as float32; of a quantized row, the codes."""
        at, width = self._column(address, piece.column), piece.width
        if self.format == torch.float32:
            return at.load(F32, width)
        if self.format == torch.float16:
            return at.load(F16, width).convert("fpext", F32)
        if self.format == torch.bfloat16:
            return (at.load(I16, width).convert("zext", I32) << 16).convert("bitcast", F32)
        if self.format == 8:
            codes = at.load(I8, width)
        else:
            pairs = at.load(I8, (width + 1) // 2).convert("zext", I16)
            spread = (pairs | (pairs << 4)) & 0x0F0F  # each nibble in a byte of its own
            codes = spread.reinterpret(vector(I8, max(width, 2))).lanes(0, width)
        return codes.convert("zext", I32).convert("sitofp", F32)

    def store(self, address: Value, piece: Piece, value: Value, row_key: Value | None) -> None:
        """Write float32 values, rounding stochastically if there is a `row_key`."""
        noise = None
        if row_key is not None:
            lanes = value.wrap(vector(I32, piece.width)(list(range(piece.width))))
            noise = rounding.noise(row_key, lanes + piece.column.convert("trunc", I32))
        if self.format == torch.bfloat16:
            value = _to_bfloat16(value, noise)
        elif self.format == torch.float16:
            value = _to_float16(value, noise)
        self._column(address, piece.column).store(value)


def _to_bfloat16(value: Value, noise: Value | None) -> Value:
    bits = value.convert("bitcast", I32)
    carry = ((bits >> 16) & 1) + 0x7FFF if noise is None else noise & 0xFFFF  # ties go to even
    is_number = value.compare("==", value)
    return is_number.select((bits + carry) >> 16, 0x7FC0).convert("trunc", I16)


def _to_float16(value: Value, noise: Value | None) -> Value:
    if noise is not None:
        bits = value.convert("bitcast", I32)
        size = (bits & 0x7FFFFFFF).convert("bitcast", F32)
        smallest = rounding.FLOAT16_SMALLEST_NORMAL
        lift = (size < smallest).select(smallest, 0.0)
        noisy = ((size + lift).convert("bitcast", I32) + (noise & 0x1FFF)) & 0xFFFFE000
        rounded = (noisy.convert("bitcast", F32) - lift).convert("bitcast", I32)
        signed = (rounded | (bits & 0x80000000)).convert("bitcast", F32)
        value = value.compare("==", value).select(signed, value)
    return value.convert("fptrunc", F16)
