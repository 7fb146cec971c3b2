"""Numbering ids.

Arrow's `index_in` would rebuild its hash table for every chunk, which for millions of ids costs
more than the lookups. This table is built once and reads Arrow's buffers in place.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloom._compiler import loop

Integers = NDArray[np.int64]
Bytes = NDArray[np.uint8]


@loop
def _find(
    slots: Integers,
    text: Bytes,
    starts: Integers,
    size: int,
    data: Bytes,
    offsets: Integers,
    numbers: Integers,
    insert: bool,
) -> int:
    """Write each string's number, counting from 1, or 0 if it is absent. Returns the new size."""
    mask = len(slots) - 1
    for index in range(len(numbers)):
        begin, length = offsets[index], offsets[index + 1] - offsets[index]
        code = np.int64(length)
        for position in range(begin, begin + length):
            code = (code ^ data[position]) * 0x100000001B3
        slot = ((code ^ (code >> 29)) * 0x2545F4914F6CDD1D) >> 24
        while True:
            slot = (slot + 1) & mask
            number = slots[slot]
            if number == 0:
                if insert:
                    text[starts[size] : starts[size] + length] = data[begin : begin + length]
                    starts[size + 1] = starts[size] + length
                    size += 1
                    number = slots[slot] = size
                break
            own = starts[number - 1]
            same = 0 if starts[number] - own == length else length + 1
            while same < length and text[own + same] == data[begin + same]:
                same += 1
            if same == length:
                break
        numbers[index] = number
    return size


def buffers_of(ids: pa.Array) -> tuple[Bytes, Integers]:
    """The bytes and offsets of a `large_string` array without nulls."""
    _, offset_buffer, data_buffer = ids.buffers()
    data = np.frombuffer(data_buffer or b"", np.uint8)
    offsets = np.zeros(1, np.int64)
    if len(ids):
        offsets = np.frombuffer(offset_buffer, np.int64, len(ids) + 1, 8 * ids.offset)
    # Numba would compile again for each mix of writable and read-only buffers.
    offsets.flags.writeable = data.flags.writeable = False
    return data, offsets


def _grown(array: NDArray[Any], size: int) -> NDArray[Any]:
    return (
        array if len(array) >= size else np.pad(array, (0, max(size, 2 * len(array)) - len(array)))
    )


class Vocabulary:
    """Numbers ids from 1, in the order in which they are added. 0 stands for all others."""

    def __init__(self, ids: pa.Array | None = None) -> None:
        self._size = 0
        self._slots = np.zeros(2, np.int64)
        self._text, self._starts = np.zeros(1, np.uint8), np.zeros(1, np.int64)
        self._counts = np.zeros(1, np.int64)
        if ids is not None:
            self._find(ids, insert=True)

    def __len__(self) -> int:
        return self._size

    @property
    def rows(self) -> int:
        return self._size + 1

    @property
    def ids(self) -> pa.Array:
        buffers = pa.py_buffer(self._starts), pa.py_buffer(self._text)
        return pa.LargeStringArray.from_buffers(self._size, *buffers)

    def look_up(self, ids: pa.Array) -> Integers:
        return self._find(ids, insert=False)

    def count(self, ids: pa.Array, counted: NDArray[np.bool_]) -> None:
        numbers = self._find(ids.filter(counted), insert=True)
        self._counts = _grown(self._counts, self._size + 1)
        np.add.at(self._counts, numbers, 1)

    def frequent(self, min_count: int) -> pa.Array:
        """The ids counted at least so often, commonest first, so that hot rows lie together."""
        counts = self._counts[1 : self._size + 1]
        kept = np.flatnonzero(counts >= min_count)
        return self.ids.take(kept[np.argsort(-counts[kept], kind="stable")])

    def _find(self, ids: pa.Array, *, insert: bool) -> Integers:
        numbers = np.empty(len(ids), np.int64)
        if not len(ids):
            return numbers
        data, offsets = buffers_of(ids)
        if insert:
            self._make_room(len(ids), int(offsets[-1] - offsets[0]))
        self._size = _find(
            self._slots, self._text, self._starts, self._size, data, offsets, numbers, insert
        )
        return numbers

    def _make_room(self, ids: int, text_bytes: int) -> None:
        self._text = _grown(self._text, int(self._starts[self._size]) + text_bytes)
        self._starts = _grown(self._starts, self._size + ids + 1)
        if len(self._slots) <= 2 * (self._size + ids):
            known = self.ids
            self._slots = np.zeros(1 << (2 * (self._size + ids)).bit_length(), np.int64)
            self._size = 0
            self._find(known, insert=True)  # each string is written over itself
