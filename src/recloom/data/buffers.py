"""What compiled loops need in order to read Arrow's text in place."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloom._native.lazy import deferred

equal_bytes, load_word, store_word = (
    deferred(f"recloom._native.words:{name}") for name in ("equal_bytes", "load_word", "store_word")
)

Integers = NDArray[np.int64]
Bytes = NDArray[np.uint8]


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


def cells_of(data: Bytes, offsets: Integers) -> list[bytes]:
    text, bounds = data[offsets[0] : offsets[-1]].tobytes(), (offsets - offsets[0]).tolist()
    return [text[begin:end] for begin, end in itertools.pairwise(bounds)]


def text_array(cells: Sequence[str]) -> pa.Array:
    """`pa.array` would import pandas where that is installed, which slows a server's start."""
    encoded = [cell.encode() for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
    return pa.LargeStringArray.from_buffers(len(cells), *buffers)
