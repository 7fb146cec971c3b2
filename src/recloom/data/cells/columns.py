"""Cells as their column's role has them."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloom.data.cells.ids import read_ids, read_lists
from recloom.data.cells.numbers import read_numbers
from recloom.data.cells.times import read_times
from recloom.data.chunk import Chunk
from recloom.data.settings import Column


def amounts_of(chunk: Chunk, name: str, column: Column) -> NDArray[np.float64]:
    """Of a number or a time."""
    if column.role == "time":
        return read_times(chunk, name, column.format)
    return read_numbers(chunk, name, column.decimal, column.words)


def ids_of(chunk: Chunk, name: str, column: Column) -> tuple[pa.Array, NDArray[np.int64] | None]:
    """Of an id or a list. The latter also gives each row's length."""
    if column.role == "list":
        return read_lists(chunk, name, column.separator)
    return read_ids(chunk, name), None
