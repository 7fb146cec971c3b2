"""Dividing the plainest of text into columns, several times as fast as a parser of all CSV."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloom._native.compiler import loop
from recloom.data.buffers import Bytes, Integers, load_word, store_word

_LINE_FEED, _TILE_ROWS = 10, 64


@loop
def _find_ends(data: Bytes, delimiter: int, ends: NDArray[np.int32]) -> int:
    count = np.uint64(1)
    for position in range(len(data)):
        ends[count] = position
        count += np.uint64((data[position] == delimiter) | (data[position] == _LINE_FEED))
    return int(count) - 1


@loop
def _gather(
    data: Bytes,
    ends: NDArray[np.int32],
    positions: Integers,
    starts: Integers,
    offsets: Integers,
    text: Bytes,
) -> None:
    """`starts` are where each column's text goes. Copies overrun by up to 8 bytes."""
    rows = offsets.shape[1] - 1
    width = (len(ends) - 1) // rows
    # A few rows at a time go column by column, so that reads and writes both stay in the cache.
    for first in range(0, rows, _TILE_ROWS):
        for column in range(len(positions)):
            own, start, filled = offsets[column], starts[column], offsets[column, first]
            for row in range(first, min(first + _TILE_ROWS, rows)):
                cell, target = np.uint64(row * width + positions[column]), start + filled
                begin, end = ends[cell] + 1, ends[cell + np.uint64(1)]
                filled += end - begin
                own[np.uint64(row + 1)] = filled
                if end + 8 > len(data):
                    for step in range(end - begin):
                        text[target + step] = data[begin + step]
                    continue
                store_word(text, target, load_word(data, begin))
                step = 8
                while begin + step < end:
                    store_word(text, target + step, load_word(data, begin + step))
                    step += 8


def split_plain(
    block: bytes, delimiter: str, width: int, positions: Sequence[int]
) -> list[pa.Array] | None:
    """These columns, if every line has `width` cells. Quotes and returns get no attention."""
    data = np.frombuffer(block, np.uint8)
    rows, ends = np.count_nonzero(data == _LINE_FEED), np.empty(len(block) + 2, np.int32)
    ends[0] = -1
    if not rows or _find_ends(data, ord(delimiter), ends) != rows * width:
        return None
    ends, chosen = ends[: rows * width + 1], np.array(positions, np.int64)
    if (data[ends[width::width]] != _LINE_FEED).any():
        return None
    sizes = (np.diff(ends).reshape(rows, width).sum(0, np.int32) - rows)[chosen] + 8
    offsets, text = np.empty((len(chosen), rows + 1), np.int64), np.empty(sizes.sum(), np.uint8)
    # Some of Arrow's functions misread an array whose first offset is not 0.
    offsets[:, 0], starts = 0, sizes.cumsum() - sizes
    _gather(data, ends, chosen, starts, offsets, text)
    return [
        pa.LargeStringArray.from_buffers(rows, pa.py_buffer(own), pa.py_buffer(part))
        for own, part in zip(offsets, np.split(text, starts[1:]), strict=True)
    ]
