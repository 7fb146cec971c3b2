"""The kernel that walks the bags: for the output, or for the gradient of the per-sample weights."""

import triton
import triton.language as tl

from recloom.embedding.kernels.gpu import rows as stored
from recloom.embedding.kernels.gpu.records import (
    BAGS,
    DIM,
    FEATURE_WIDTH,
    FIRST_BAD_OFFSET,
    FIRST_BAG,
    FIRST_ID,
    MEAN,
    READER_ADDRESS,
    READER_FEATURE,
    READER_FORMAT,
    READER_WIDTH,
    SEQUENCE,
    START,
    STRIDE,
)

_IN_FLIGHT = tl.constexpr(4)  # rows of one bag whose loads need not wait for each other


@triton.jit
def _load(
    address: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    columns: tl.tensor,
    good: tl.tensor,
    format: tl.tensor,
    FORMATS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Rows in `format`, which is one of FORMATS."""
    values = tl.full((row.shape[0], columns.shape[1]), 0, tl.float32)
    for bit in tl.static_range(5):
        if 1 << bit == FORMATS:
            values = stored.load(address, row, dim, columns, good, 1 << bit, ALIGN)
        elif FORMATS & (1 << bit):
            wanted = good & (format == 1 << bit)
            values += stored.load(address, row, dim, columns, wanted, 1 << bit, ALIGN)
    return values


@triton.jit
def walk(
    readers: tl.tensor,
    features: tl.tensor,
    status: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    divisors: tl.tensor,
    output: tl.tensor,
    weights_gradient: tl.tensor,
    FORMATS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    OUTPUT_ALIGN: tl.constexpr,
) -> None:
    """A program takes LANES output rows of one feature at a time, each across WIDTH columns.

    Going forward it fills `output`, and `divisors` with what each mean was divided by. Given
    `weights_gradient`, it fills that, and `output` holds the output's gradient.
    """
    reader = readers + tl.program_id(1) * READER_WIDTH
    feature = features + tl.load(reader + READER_FEATURE) * FEATURE_WIDTH
    address = tl.load(reader + READER_ADDRESS)
    format = tl.full((1, 1), tl.load(reader + READER_FORMAT), tl.int64)
    mean = tl.full((1, 1), tl.load(feature + MEAN), tl.int64) != 0
    dim, columns = stored.aligned(tl.load(feature + DIM), ALIGN), tl.arange(0, WIDTH)[None, :]
    first_bag, lines = tl.load(feature + FIRST_BAG), tl.load(feature + BAGS)
    start, stride = tl.load(feature + START), tl.load(feature + STRIDE)
    sequence, first = tl.load(feature + SEQUENCE) != 0, tl.load(offsets + first_bag)
    if sequence:  # each id is then a bag of its own
        lines = (tl.load(offsets + first_bag + lines) - first).to(tl.int64)
        start += (first - tl.load(feature + FIRST_ID)) * stride
    lines = tl.where(tl.load(status + FIRST_BAD_OFFSET) == 0, lines, 0)
    output += stored.aligned(start, OUTPUT_ALIGN)
    stride = stored.aligned(stride, OUTPUT_ALIGN)

    tile = tl.program_id(0).to(tl.int64) * LANES
    while tile < lines:
        line = (tile + tl.arange(0, LANES))[:, None]
        live, bag = line < lines, first_bag + line
        if sequence:
            begin, length = (first + line).to(tl.int32), live.to(tl.int32)
        else:
            begin = tl.load(offsets + bag, live, 0)
            length = tl.load(offsets + bag + 1, live, 0) - begin
        own, inside = output + line * stride + columns, live & (columns < dim)
        if weights_gradient is None:
            total = tl.full((LANES, WIDTH), 0, tl.float32)
        else:
            total = tl.load(own, inside, 0.0)
            if divisors is not None:
                total = tl.div_rn(total, tl.load(divisors + bag, live & mean, 1.0))

        count, longest = length * 0, tl.max(length)
        done = longest * 0
        while done < longest:
            for ahead in tl.static_range(_IN_FLIGHT):
                place = begin + done + ahead
                number = tl.load(rows + place, done + ahead < length, -1)
                row, good = number.to(tl.int64) & 0xFFFFFFFF, number != -1
                values = _load(address, row, dim, columns, good, format, FORMATS, ALIGN)
                if weights_gradient is None:
                    if weights is not None:
                        values *= tl.load(weights + place, good, 0.0)
                    total += values
                    count += good.to(tl.int32)
                else:
                    product = tl.sum(values * total, 1, keep_dims=True)
                    tl.store(weights_gradient + place, product, good)
            done += _IN_FLIGHT

        if weights_gradient is None:
            if divisors is not None:
                divisor = tl.where(mean, tl.maximum(count, 1), 1).to(tl.float32)
                tl.store(divisors + bag, divisor, live & mean)
                total = tl.div_rn(total, divisor)
            tl.store(own, total, inside)
        tile += tl.num_programs(0) * LANES
