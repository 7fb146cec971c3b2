"""Reading and writing stored rows as float32.

bfloat16 is converted by its bits, since the interpreter's own conversion does not round.
"""

import triton
import triton.language as tl

from recloom.embedding.kernels import interface, rounding
from recloom.embedding.kernels.gpu.records import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8
from recloom.embedding.kernels.gpu.tracing import traced

_HEADER = tl.constexpr(interface.QUANTIZED_HEADER_BYTES)
_SMALLEST_NORMAL = tl.constexpr(rounding.FLOAT16_SMALLEST_NORMAL)
_noise = traced(lambda key, column: [rounding.noise(rounding.mix(key), column)], "key", "column")


@triton.jit
def aligned(value: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """The same value, in a form from which the compiler can see that wide accesses are safe."""
    return value // MULTIPLE * MULTIPLE


@triton.jit
def pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """`address` is a multiple of ALIGN elements."""
    BYTES: tl.constexpr = ALIGN * TYPE.primitive_bitwidth // 8
    start = address.to(tl.pointer_type(TYPE))
    return tl.multiple_of(start, [BYTES, BYTES] if len(address.shape) else BYTES)


@triton.jit
def _half_at(place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    # By bytes, as a quantized row may begin at an odd address.
    low, high = tl.load(place, mask, 0).to(tl.uint16), tl.load(place + 1, mask, 0).to(tl.uint16)
    return (low | (high << 8)).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load(
    address: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """A tile with a row for each `wanted` lane. All else is 0."""
    mask = wanted & (columns < dim)
    if FORMAT == FLOAT32:
        values = tl.load(pointer(address, tl.float32, ALIGN) + row * dim + columns, mask, 0.0)
    elif FORMAT == FLOAT16:
        halves = tl.load(pointer(address, tl.float16, ALIGN) + row * dim + columns, mask, 0.0)
        values = halves.to(tl.float32)
    elif FORMAT == BFLOAT16:
        bits = tl.load(pointer(address, tl.uint16, ALIGN) + row * dim + columns, mask, 0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        tl.static_assert((FORMAT == INT8) | (FORMAT == INT4))
        if FORMAT == INT8:
            start = pointer(address, tl.uint8, 1) + row * (_HEADER + dim)
            codes = tl.load(start + _HEADER + columns, mask, 0).to(tl.int32)
        else:
            start = pointer(address, tl.uint8, 1) + row * (_HEADER + (dim + 1) // 2)
            pairs = tl.load(start + _HEADER + columns // 2, mask, 0).to(tl.int32)
            codes = (pairs >> (columns % 2 * 4)) & 15
        decoded = codes.to(tl.float32) * _half_at(start, wanted) + _half_at(start + 2, wanted)
        values = tl.where(mask, decoded, 0.0)
    return values


@triton.jit
def store(
    address: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    values: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Rounds to nearest."""
    element, mask = row * dim + columns, wanted & (columns < dim)
    if FORMAT == FLOAT32:
        tl.store(pointer(address, tl.float32, ALIGN) + element, values, mask)
    elif FORMAT == FLOAT16:
        tl.store(pointer(address, tl.float16, ALIGN) + element, values.to(tl.float16), mask)
    else:
        bits = values.to(tl.uint32, bitcast=True)
        nearest = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        tl.store(pointer(address, tl.uint16, ALIGN) + element, nearest.to(tl.uint16), mask)


@triton.jit
def round_stochastically(
    values: tl.tensor, key: tl.tensor, columns: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Values that FORMAT holds exactly, with the same noise as on the CPU."""
    DROPPED: tl.constexpr = 16 if FORMAT == BFLOAT16 else 13
    noise = _noise(key.to(tl.uint32), columns.to(tl.uint32)) & ((1 << DROPPED) - 1)
    size = tl.abs(values)
    lift = tl.where(size < _SMALLEST_NORMAL, _SMALLEST_NORMAL if FORMAT == FLOAT16 else 0.0, 0.0)
    bits = ((size + lift).to(tl.uint32, bitcast=True) + noise) >> DROPPED << DROPPED
    size = bits.to(tl.float32, bitcast=True) - lift
    sign = values.to(tl.uint32, bitcast=True) >> 31 << 31
    rounded = (size.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(values == values, rounded, values)
