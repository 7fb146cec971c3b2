"""Cells as ids, and as lists of ids."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloom.data import limits
from recloom.data.cells.text import (
    SPELLING,
    as_numpy,
    as_text,
    content_of,
    matches,
    read_text,
    rounded_floats,
    rounded_text,
)
from recloom.data.chunk import Chunk
from recloom.data.mixed import is_mixed, typed_apart
from recloom.data.names import setting
from recloom.errors import UserError

# A list as JSON, Python, NumPy or PostgreSQL writes it.
BRACKETS_PATTERN = r"^(\[[^\[\]]*\]|\{[^{}]*\}|\(([^()]*,[^()]*)?\))$"
_BRACKETED_ITEM = r"""(?:"([^"]*)"|'([^']*)'|(?:null|None|NULL)\b|([^\s,]+))[\s,]*"""
_MARK = "\x1f"  # the unit separator, which no id holds


def read_ids(chunk: Chunk, name: str, spelling: int = SPELLING) -> pa.Array:
    text = read_text(chunk, name, spelling)
    for lost in (rounded_floats(chunk.batch[name]), rounded_text(text)):
        if lost is not None:
            raise _rounded(chunk, name, lost)
    return text


def read_lists(
    chunk: Chunk, name: str, separator: str, spelling: int = SPELLING
) -> tuple[pa.Array, NDArray[np.int64]]:
    """Give the ids of all the lists, and how many each has."""
    values = chunk.batch[name]
    try:
        ids, lengths = split(values, separator, spelling)
    except pa.ArrowException:
        raise chunk.wrong_type(name, "a list of ids") from None
    if (long := lengths > limits.LIST_IDS).any():
        problem = f"has more than the limit of {limits.LIST_IDS:,} ids. Keep its latest ones"
        raise chunk.bad(name, long, problem)
    # How many digits a float can hold shows only in its stored type, and not in its text.
    listed = is_list(values.type)
    if (lost := rounded_floats(values.flatten() if listed else values)) is not None:
        rows = np.bincount(_owners(_lengths(values))[lost]) > 0 if listed else lost
        raise _rounded(chunk, name, rows)
    if (lost := rounded_text(ids)) is not None:
        raise _rounded(chunk, name, np.bincount(_owners(lengths)[lost]) > 0)
    return ids, lengths


def _rounded(chunk: Chunk, name: str, rows: NDArray[np.bool_]) -> UserError:
    problem = (
        "is an id that was stored as a float, and has lost its last digits. Export the column "
        f"again as text or integers, or train with {setting(name, 'ignored')}"
    )
    return UserError(chunk.describe(name, rows, problem))


def is_list(type: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def split(
    values: pa.Array, separator: str, spelling: int = SPELLING
) -> tuple[pa.Array, NDArray[np.int64]]:
    if is_mixed(values):
        (ids, lengths), (more, others) = (
            split(part, separator, spelling) for part in typed_apart(values, "items")
        )
        order = np.concatenate([_owners(lengths), _owners(others)]).argsort(kind="stable")
        return pa.concat_arrays([ids, more]).take(order), lengths + others
    if not is_list(values.type):
        text = as_text(values, spelling)
        content = content_of(text)
        if any(bracket in content for bracket in (b"[", b"{", b"(")):
            text, separator = _unbracketed(text, content, separator), _MARK
        values = pc.split_pattern(text, separator)
    ids, lengths = as_text(values.flatten(), spelling), _lengths(values)
    present = as_numpy(pc.binary_length(ids)) > 0
    if present.all():
        return ids, lengths
    return ids.filter(present), np.bincount(_owners(lengths)[present], minlength=len(values))


def _lengths(lists: pa.Array) -> NDArray[np.int64]:
    return as_numpy(pc.list_value_length(lists).fill_null(0)).astype(np.int64)


def _owners(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Give the row of each id."""
    return np.repeat(np.arange(len(lengths)), lengths)


def _unbracketed(text: pa.Array, content: bytes, separator: str) -> pa.Array:
    """The same lists, all divided by `_MARK`."""
    if b"np." in content:  # as NumPy shows the items of a Python list
        text = pc.replace_substring_regex(text, r"np\.\w+\(([^()]*?)(\.0)?\)", r"\1")
    inner = pc.utf8_slice_codeunits(text, 1, -1)
    items = pc.replace_substring_regex(inner, _BRACKETED_ITEM, rf"\1\2\3{_MARK}")
    plain = pc.replace_substring(text, separator, _MARK)
    result = pc.if_else(matches(text, BRACKETS_PATTERN), items, plain)
    if b"\\" not in content:
        return result
    cells = result.to_pylist()
    for row in np.flatnonzero(matches(text, r'^\[\s*".*\\')):  # JSON, with escapes such as \u00e9
        try:
            items = json.loads(text[row].as_py())
            cells[row] = _MARK.join(str(x) for x in items if x is not None).encode()
        except (ValueError, RecursionError):
            continue
    return pa.array(cells, pa.large_string())
