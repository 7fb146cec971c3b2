"""Nested records as columns such as `device.category`, and Arrow's rarer types as common ones."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.mixed import MIXED

Keys = tuple[str, ...]  # These lead from a row to a value.

_MOST_FIELDS = 200  # A record with more is a map, whose keys are data.


def columns_among(leaves: Iterable[Keys], expected: Collection[str]) -> dict[str, Keys]:
    """Name the columns. A record stays whole if it is expected by its own name, and no field is."""
    leaves = list(dict.fromkeys(leaves))
    sizes, tops = Counter(keys[0] for keys in leaves), {x[0] for x in leaves if len(x) == 1}
    whole = {top for top, size in sizes.items() if size > _MOST_FIELDS}
    whole |= {x[0] for x in leaves if len(x) > 1 and ".".join(x) in tops}
    whole |= {
        top
        for top in sizes.keys() & set(expected)
        if not any(name.startswith(f"{top}.") for name in expected)
    }
    return {".".join(own): own for own in (x[:1] if x[0] in whole else x for x in leaves)}


def leaves_of_row(row: Mapping[Any, Any], above: Keys = ()) -> Iterator[tuple[Keys, bool]]:
    """Give each value's keys, and whether it is there."""
    for key, value in row.items():
        if isinstance(value, Mapping) and value:
            yield from leaves_of_row(value, (*above, str(key)))
        else:
            yield (*above, str(key)), value is not None and not isinstance(value, Mapping)


def leaves_of_schema(
    fields: Iterable[pa.Field], above: Keys = ()
) -> Iterator[tuple[Keys, pa.Field]]:
    for field in fields:
        is_record = pa.types.is_struct(field.type) and field.type.names not in ([], MIXED.names)
        if is_record:
            yield from leaves_of_schema(field.type, (*above, field.name))
        else:
            yield (*above, field.name), field


def values_at(rows: list[Any], keys: Keys) -> list[Any]:
    for key in keys:
        rows = [row.get(key) if isinstance(row, dict | Mapping) else None for row in rows]
    return rows


def column_at(batch: pa.RecordBatch, keys: Keys) -> pa.Array:
    values = batch[keys[0]]
    return common(pc.struct_field(values, list(keys[1:])) if keys[1:] else values)


def common(values: pa.Array) -> pa.Array:
    """Give the same values in a type that all of Arrow's functions take."""
    type, types = values.type, pa.types
    if type in (pa.string_view(), pa.binary_view()):
        return values.cast(pa.large_string() if type == pa.string_view() else pa.large_binary())
    if types.is_run_end_encoded(type):
        return common(pc.run_end_decode(values))
    if types.is_dictionary(type):
        entries = common(values.dictionary)
        return values if entries.type == type.value_type else entries.take(values.indices)
    is_view = types.is_list_view(type) or types.is_large_list_view(type)
    if (
        is_view
        or types.is_list(type)
        or types.is_large_list(type)
        or types.is_fixed_size_list(type)
    ):
        if (items := common(values.flatten())).type == type.value_type and not is_view:
            return values
        ends = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0)))
        return pa.LargeListArray.from_arrays(ends.astype(np.int64), items, mask=values.is_null())
    is_opaque = types.is_union(type) or getattr(type, "extension_name", "") == "pandas.interval"
    if is_opaque or ((types.is_map(type) or types.is_struct(type)) and "_view" in str(type)):
        cells = [None if cell is None else str(cell) for cell in values.to_pylist()]
        return pa.array(cells, pa.large_string())
    return values
