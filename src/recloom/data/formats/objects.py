"""Rows that are Python objects: a DataFrame, an Arrow table, or dictionaries."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.text import SPELLING, as_text, bytes_as_text
from recloom.data.mixed import MIXED
from recloom.data.names import respelt
from recloom.errors import UserError

_LISTS = (list, tuple, np.ndarray)
_FLOATS = (float, np.floating)
_TYPED = (*_LISTS, *_FLOATS, Decimal, timedelta, date, np.datetime64)


def table_of(
    rows: Any, wanted: Collection[str] | None = None, spelling: int = SPELLING
) -> pa.Table:
    """With `wanted`, keep only those columns, under those names. `spelling` is that of ids."""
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
            new: column_of([row.get(old) for row in rows], spelling)
            if listed
            else _converted(columns[old], spelling)
            for old, new in zip(names, spelt, strict=True)
            if wanted is None or new in wanted
        }
    )


def _converted(column: Any, spelling: int) -> Any:
    if isinstance(column, pa.ChunkedArray):
        return column
    if str(column.dtype).startswith("period"):
        column = column.dt.to_timestamp()
    if column.dtype != object:
        try:
            return pa.array(column)
        except (pa.ArrowException, OverflowError):  # such as categories of mixed types
            pass
    return column_of(column.tolist(), spelling)


def column_of(values: list[Any], spelling: int = SPELLING) -> pa.Array:
    """Arrow's own conversion would round long integers that stand among floats, or refuse a mix.

    Whichever type the column gets, each cell is read as it would be alone.
    """
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {str}:
        return pa.array(values, pa.large_string())
    if kinds <= {float, np.float64} or kinds == {np.float32}:
        return pa.array(values, pa.float32() if np.float32 in kinds else pa.float64())
    if all(issubclass(kind, _LISTS) for kind in kinds):
        items = [item for value in values if value is not None for item in value]
        if _are_single(items):
            return _lists(values, column_of(items, spelling))
    text = pa.array([_text(value, spelling) for value in values], pa.large_string())
    if not any(issubclass(kind, _TYPED) for kind in kinds):
        return text
    return _mixed(values, kinds, text, spelling)


def _are_single(items: Any) -> bool:
    return not any(issubclass(kind, (*_LISTS, dict)) for kind in set(map(type, items)))


def _lists(values: list[Any], items: pa.Array) -> pa.Array:
    offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    missing = pa.array([value is None for value in values], pa.bool_())
    return pa.LargeListArray.from_arrays(offsets, items, mask=missing)


def _mixed(values: list[Any], kinds: set[type], text: pa.Array, spelling: int) -> pa.Array:
    fields = {field.name: pa.nulls(len(values), field.type) for field in MIXED} | {"text": text}

    def has(*wanted: type) -> bool:
        return any(issubclass(kind, wanted) for kind in kinds)

    if has(*_FLOATS, Decimal, timedelta):
        fields["number"] = pa.array(map(_number, values), pa.float64(), size=len(values))
        floats = [isinstance(value, float) for value in values]
        fields["text"] = pc.if_else(floats, as_text(fields["number"]), text)
    if has(date, np.datetime64):
        fields["seconds"] = pa.array(map(_seconds, values), pa.float64(), size=len(values))
    if has(*_LISTS):
        lists = [x if isinstance(x, _LISTS) and _are_single(x) else None for x in values]
        items = column_of([item for own in lists if own is not None for item in own], spelling)
        fields["items"] = _lists(lists, as_text(items, spelling))
    fields["lost_digits"] = pa.array(map(_has_lost_digits, values), pa.bool_(), size=len(values))
    return pa.StructArray.from_arrays(list(fields.values()), fields=list(MIXED))


def _number(value: Any) -> float | None:
    if isinstance(value, (*_FLOATS, Decimal)):
        return float(value)
    return value.total_seconds() if isinstance(value, timedelta) else None


def _seconds(value: Any) -> float | None:
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if not isinstance(value, date) or value != value:  # Only NaT differs from itself.
        return None
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _has_lost_digits(value: Any) -> bool:
    if isinstance(value, _FLOATS):
        digits = 53 if isinstance(value, float) else np.finfo(value.dtype).nmant + 1
        return math.fabs(value) > 2.0**digits
    return isinstance(value, _LISTS) and _are_single(value) and any(map(_has_lost_digits, value))


def _text(value: Any, spelling: int) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, (*_LISTS, dict)):
        whole = value.tolist() if isinstance(value, np.ndarray) else value
        return json.dumps(whole, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") if spelling == 1 else bytes_as_text(value)
    text = str(value)
    return None if text in ("nan", "NaN", "NaT", "<NA>") else text
