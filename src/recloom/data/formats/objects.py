"""Rows that are Python objects: a DataFrame, an Arrow table, or dictionaries."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from recloom.data.names import respelt
from recloom.errors import UserError

_LISTS = (list, tuple, np.ndarray)


def table_of(rows: Any, wanted: Collection[str] | None = None) -> pa.Table:
    """With `wanted`, only those columns, in that spelling."""
    columns: Mapping[Any, Any]
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        names, columns = list(keys), {}
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):  # pandas, without importing it
        if any(name is not None and name not in rows.columns for name in rows.index.names):
            rows = rows.reset_index()
        names, columns = list(rows.columns), rows
    elif hasattr(rows, "__arrow_c_stream__") and not hasattr(rows, "iloc"):
        columns = pa.table(rows)
        names = columns.column_names  # type: ignore[attr-defined]
    else:
        raise TypeError(
            f"Expected a DataFrame, an Arrow table or a list of dicts, got {type(rows).__name__}. "
            "For one row, pass [row]."
        )
    spelt = respelt([str(name).strip() for name in names], wanted or ())
    if len(set(spelt)) < len(spelt):
        twin = next(name for name in spelt if spelt.count(name) > 1)
        raise UserError(f"The rows have several columns named {twin!r}. Rename them.")
    listed = isinstance(rows, Sequence)
    return pa.table(
        {
            new: column_of([row.get(old) for row in rows]) if listed else _converted(columns[old])
            for old, new in zip(names, spelt, strict=True)
            if wanted is None or new in wanted
        }
    )


def _converted(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        return column
    if str(column.dtype).startswith("period"):
        column = column.dt.to_timestamp()
    if column.dtype != object:
        try:
            return pa.array(column)
        except (pa.ArrowException, OverflowError):  # such as categories of mixed types
            pass
    return column_of(column.tolist())


def column_of(values: list[Any]) -> pa.Array:
    """Arrow's own conversion would round long integers that stand among floats, or refuse a mix."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {str}:
        return pa.array(values, pa.large_string())
    if kinds == {float}:
        return pa.array(values, pa.float64())
    if all(issubclass(kind, _LISTS) for kind in kinds):
        items = [item for value in values if value is not None for item in value]
        if not any(issubclass(kind, (*_LISTS, dict)) for kind in set(map(type, items))):
            offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
            return pa.LargeListArray.from_arrays(offsets, column_of(items))
    return pa.array(map(_text, values), pa.large_string(), size=len(values))


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, (*_LISTS, dict)):
        whole = value.tolist() if isinstance(value, np.ndarray) else value
        return json.dumps(whole, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = str(value)
    return None if text in ("nan", "NaN", "NaT", "<NA>") else text
