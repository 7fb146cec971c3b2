"""Reading a chunk's cells as ids, lists, numbers or labels, a whole column at a time."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloom.data.settings import Column
from recloom.errors import UserError

NUMBER_PATTERN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
DIGIT_PATTERN = r"\p{N}"
# A list as JSON, Python, NumPy or PostgreSQL writes it.
BRACKETS_PATTERN = r"^(\[[^\[\]]*\]|\{[^{}]*\}|\(([^()]*,[^()]*)?\))$"
_BRACKETED_ITEM = r"""(?:"([^"]*)"|'([^']*)'|([^\s,]+))[\s,]*"""
_MARK = "\x1f"  # the unit separator, which no id holds
# In numbers and labels only. As an id, "NA" is as good a value as any other.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "\\n")
_LABEL_WORDS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}


def is_list(type: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type))


def as_text(values: pa.Array) -> pa.Array:
    """Trimmed text: the same for 7, 7.0 and "7.0", and for True and "TRUE". Missing is empty."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_floating(values.type):
        # Arrow would write a large whole number with an exponent.
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2.0**63)
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
        others = pc.if_else(np.isnan(numbers), "", values.cast(pa.string()))
        values = pc.if_else(whole, integers, others)
    text = values.cast(pa.large_string())
    text = text.fill_null("") if text.null_count else text
    # One look at all the bytes usually shows that no cell needs the work below.
    content = bytes(text.buffers()[2] or b"")
    if not content.isalnum():
        text = pc.utf8_trim_whitespace(text)
    if b".0" in content:
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
    if b"T" in content or b"F" in content:
        booleans = pc.is_in(text, pa.array(["True", "TRUE", "False", "FALSE"], pa.large_string()))
        text = pc.if_else(booleans, pc.ascii_lower(text), text)
    return text


def words(text: pa.Array) -> pa.Array:
    """The values that are neither numbers nor missing."""
    return text.filter(
        pc.invert(pc.or_(pc.match_substring_regex(text, NUMBER_PATTERN), is_missing(text)))
    )


def is_missing(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(text), pa.array(MISSING_WORDS, pa.large_string()))


def split(values: pa.Array, separator: str) -> tuple[pa.Array, NDArray[np.int64]]:
    """The ids of all the lists, and how many each has."""
    if not is_list(values.type):
        text = as_text(values)
        bracketed = pc.match_substring_regex(text, BRACKETS_PATTERN)
        if pc.any(bracketed).as_py():
            inner = pc.utf8_slice_codeunits(text, 1, -1)
            items = pc.replace_substring_regex(inner, _BRACKETED_ITEM, rf"\1\2\3{_MARK}")
            text = pc.if_else(bracketed, items, pc.replace_substring(text, separator, _MARK))
            separator = _MARK
        values = pc.split_pattern(text, separator)
    ids = as_text(values.flatten())
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    present = pc.not_equal(ids, "").to_numpy(zero_copy_only=False)
    owners = np.repeat(np.arange(len(values)), lengths)
    return ids.filter(present), np.bincount(owners[present], minlength=len(values))


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a file, which know their place in it for the sake of errors."""

    path: Path
    first_row: int
    batch: pa.RecordBatch

    def __len__(self) -> int:
        return int(self.batch.num_rows)

    def ids(self, name: str) -> pa.Array:
        try:
            return as_text(self.batch[name])
        except pa.ArrowException:
            raise self._wrong_type(name, "a single value") from None

    def lists(self, name: str, separator: str) -> tuple[pa.Array, NDArray[np.int64]]:
        try:
            return split(self.batch[name], separator)
        except pa.ArrowException:
            raise self._wrong_type(name, "a list of ids") from None

    def numbers(self, name: str, column: Column) -> NDArray[np.float64]:
        """Missing numbers are NaN."""
        values, types = self.batch[name], pa.types
        if not (types.is_integer(values.type) or types.is_floating(values.type)):
            text = self.ids(name)
            if column.decimal == ",":
                # Here a point would group thousands; a semicolon makes that fail to parse.
                text = pc.replace_substring(pc.replace_substring(text, ".", ";"), ",", ".")
            missing = is_missing(text)
            if column.words == "missing":  # but "12 kg" is a number that would be lost
                missing = pc.invert(
                    pc.match_substring_regex(text, f"{DIGIT_PATTERN}|{NUMBER_PATTERN}")
                )
            values = pc.if_else(missing, None, text)
        try:
            numbers = values.cast(pa.float64(), safe=False)
        except pa.ArrowInvalid:
            good = pc.match_substring_regex(values, NUMBER_PATTERN).fill_null(True)
            position = pc.index(good, False).as_py()
            is_word = not any(map(str.isnumeric, values[position].as_py()))
            option = setting(name, "missing", "words")
            if not is_word:
                other = setting(name, "." if column.decimal == "," else ",", "decimal")
                option = f"{other}, or train with {setting(name, 'id')}"
            raise self._bad_cell(
                name,
                position,
                f"is not a plain number with the decimal mark {column.decimal!r}. Mend or empty "
                f"the cell, or add {option}",
            ) from None
        return np.asarray(numbers.to_numpy(zero_copy_only=False), np.float64)

    def labels(self, names: Sequence[str]) -> NDArray[np.float32]:
        """`[rows, labels]`: 0 or 1, and NaN where the label is missing."""
        return np.array([self._label(name) for name in names], np.float32).reshape(-1, len(self)).T

    def _label(self, name: str) -> NDArray[np.float32]:
        text = self.ids(name)
        found = pc.index_in(pc.ascii_lower(text), pa.array(list(_LABEL_WORDS), pa.large_string()))
        bad = pc.and_not(found.is_null(), is_missing(text))
        if pc.any(bad).as_py():
            raise self._bad_cell(
                name,
                pc.index(bad, True).as_py(),
                "is not a label. Write labels as 0 and 1, false and true, or no and yes",
            )
        meanings = np.array([*_LABEL_WORDS.values(), np.nan], np.float32)
        return meanings[np.asarray(found.fill_null(len(_LABEL_WORDS)), np.intp)]

    def _bad_cell(self, name: str, position: int, problem: str) -> UserError:
        value = str(self.batch[name][position].as_py())[:80]
        row = self.first_row + position + 1
        return UserError(f"{self.path}, data row {row}, column {name!r}: {value!r} {problem}.")

    def _wrong_type(self, name: str, wanted: str) -> UserError:
        return UserError(
            f"{self.path}: column {name!r} holds {self.batch[name].type}, which cannot be read as "
            f"{wanted}. Convert the column, or train with {setting(name, 'ignored')}."
        )


def setting(name: str, value: str, key: str = "") -> str:
    """The option that changes how a column is read, ready to paste into a shell."""
    quoted = (
        name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
    )
    return "--set " + shlex.quote(f"columns.{quoted}{key and '.'}{key}={value}")
