"""Columns whose cells differ in type, as Python objects and JSON values can.

Turned into text, the float 1.234 would be parsed again, and read as 1234 where the decimal mark is
a comma. So such a column is a struct. Every cell has its `text`, and a typed cell also keeps its
value, which readers prefer.
"""

import pyarrow as pa
import pyarrow.compute as pc

MIXED = pa.struct(
    {
        "text": pa.large_string(),
        "number": pa.float64(),
        "seconds": pa.float64(),  # This is a time, counted from 1970.
        "items": pa.large_list(pa.large_string()),
        "lost_digits": pa.bool_(),  # The cell is or holds a float too large to be a whole id.
    }
)


def is_mixed(values: pa.Array) -> bool:
    """It goes by the names, since Parquet does not give the very same type back."""
    return bool(pa.types.is_struct(values.type) and values.type.names == MIXED.names)


def unmixed(values: pa.Array) -> pa.Array:
    """Give the text of a mixed column, and any other column as it is."""
    return values.field("text") if is_mixed(values) else values


def typed_apart(values: pa.Array, field: str) -> tuple[pa.Array, pa.Array]:
    """Give one kind of a mixed column's typed values, and the text of all its other cells."""
    typed = values.field(field)
    return typed, pc.if_else(typed.is_valid(), None, values.field("text"))
