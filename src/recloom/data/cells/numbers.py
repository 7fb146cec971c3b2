"""Cells as numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloom._native.compiler import loop
from recloom.data.buffers import Bytes, Integers, buffers_of
from recloom.data.cells.text import (
    MINUS_SIGN,
    as_numpy,
    content_of,
    decoded,
    is_missing,
    matches,
    read_text,
)
from recloom.data.chunk import Chunk
from recloom.data.names import setting
from recloom.errors import UserError

NUMBER_PATTERN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_MINUS, _POINT, _ZERO = b"-.0"
DIGIT_PATTERN = r"\p{N}"
EITHER_WAY_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # a thousand times more, or not
_GROUPERS = {".": r"[,'’\p{Zs}]", ",": r"[.'’\p{Zs}]"}  # noqa: RUF001
# By decimal mark: any number, and one whose thousands are grouped.
GROUPED = {m: rf"^[+-]?[1-9]\d{{0,2}}({g}\d{{3}})+(\{m}\d+)?$" for m, g in _GROUPERS.items()}
WRITTEN = {m: rf"^[+-]?(\d+\{m}?\d*|\{m}\d+)([eE][+-]?\d+)?$|{GROUPED[m]}" for m in ".,"}


def read_numbers(
    chunk: Chunk, name: str, decimal: str = "auto", words: str = "error", section: str = "columns"
) -> NDArray[np.float64]:
    """Missing numbers are NaN. `section` is where the config has this column's options."""
    values, types = decoded(chunk.batch[name]), pa.types
    if types.is_duration(values.type):
        values = values.cast(pa.duration("us"), safe=False).cast(pa.int64())
        return as_numpy(pc.divide(values.cast(pa.float64(), safe=False), 1e6))
    if types.is_integer(values.type) or types.is_floating(values.type):
        return as_numpy(values.cast(pa.float64(), safe=False))
    # `read_text` would take 1.000 for 1.
    written = values.type in (pa.string(), pa.large_string(), pa.string_view())
    text = values.cast(pa.large_string()) if written else read_text(chunk, name)
    mark = chunk.style.decimals.get(name, chunk.style.decimal) if decimal == "auto" else decimal
    if (mark == "." or b"." not in content_of(text)) and (plain := plain_numbers(text)) is not None:
        return plain

    text = pc.replace_substring(pc.utf8_trim_whitespace(text).fill_null(""), MINUS_SIGN, "-")
    if decimal == "auto":
        mark = _decimal_mark(chunk, name, text, section)
    if (grouped := matches(text, GROUPED[mark])).any():
        text = pc.if_else(grouped, pc.replace_substring_regex(text, _GROUPERS[mark], ""), text)
    if mark == ",":  # a semicolon makes any point that is left fail to parse
        text = pc.replace_substring(pc.replace_substring(text, ".", ";"), ",", ".")
    good, has_digit = matches(text, NUMBER_PATTERN), matches(text, DIGIT_PATTERN)
    # "12 kg" is a number that would be lost.
    if (bad := ~good & (has_digit if words == "missing" else ~is_missing(text))).any():
        other, either = "," if mark == "." else ".", matches(text, r"^[^\pL]*$")
        options = (
            [setting(name, other, "decimal", section)] * bool(either[bad.argmax()])
            if has_digit[bad.argmax()]
            else [setting(name, "missing", "words")] * (section == "columns")
        )
        options += [f"train with {setting(name, 'id')}"] * (section == "columns")
        problem = f"is not a plain number with the decimal mark {mark!r}. Mend or empty the cell"
        raise chunk.bad(name, bad, ", or ".join([problem, *options]).replace("or --", "or add --"))
    return as_numpy(pc.if_else(good, text, None).cast(pa.float64()))


@loop
def _parse_short(data: Bytes, offsets: Integers, numbers: NDArray[np.float64]) -> bool:
    """Up to 15 digits and their power of ten are exact floats, so the quotient is the nearest."""
    for index in range(len(numbers)):
        begin, end = offsets[index], offsets[index + 1]
        if begin == end:
            numbers[index] = np.nan
            continue
        negative = data[begin] == _MINUS
        whole, digits, scale = 0, 0, 0
        for position in range(begin + negative, end):
            digit = data[np.uint64(position)] - _ZERO
            if 0 <= digit <= 9:
                whole, digits, scale = 10 * whole + digit, digits + 1, 10 * scale
            elif digit == _POINT - _ZERO and not scale:
                scale = 1
            else:
                return False
        if not 0 < digits <= 15:
            return False
        numbers[index] = (-1.0 if negative else 1.0) * whole / max(scale, 1)
    return True


def plain_numbers(text: pa.Array) -> NDArray[np.float64] | None:
    """Quickly, if each cell is empty or a number as programs write them."""
    if not text.null_count and _parse_short(*buffers_of(text), numbers := np.empty(len(text))):
        return numbers
    _, offsets, data = text.buffers()
    if not text.offset and not text.null_count and len(text):
        filled = np.diff(np.frombuffer(offsets, np.int64, len(text) + 1)) > 0
        present = pa.py_buffer(np.packbits(filled, bitorder="little"))
        text = pa.Array.from_buffers(text.type, len(text), [present, offsets, data])
    try:
        # Arrow tries every cell before it reports a failure, and each failure is slow.
        text[:64].cast(pa.float64())
        return as_numpy(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def shown_mark(text: pa.Array) -> str:
    """The decimal mark of most cells that can be read in only one way; empty if there are none."""
    point, comma = (matches(text, WRITTEN[mark]) for mark in ".,")
    points, commas = np.count_nonzero(point & ~comma), np.count_nonzero(comma & ~point)
    return "," if commas > points else "." if points else ""


def _decimal_mark(chunk: Chunk, name: str, text: pa.Array, section: str) -> str:
    style = chunk.style
    if mark := style.decimals.get(name) or shown_mark(text):
        return style.decimals.setdefault(name, mark)
    doubtful = matches(text, EITHER_WAY_PATTERN)
    commas = doubtful & matches(text, ",")
    if style.decimal == "," or not doubtful.any():
        return style.decimal or "."
    # Beside 987, and in a file with semicolons, 1.234 may well be more than a thousand.
    if not commas.any() and (style.decimal or not matches(text, r"^[+-]?\d+$").any()):
        return "."
    options = [setting(name, mark, "decimal", section) for mark in ".,"]
    problem = f"can be read in two ways. Name the decimal mark, with {' or '.join(options)}"
    raise UserError(chunk.describe(name, commas if commas.any() else doubtful, problem))


def read_weights(chunk: Chunk, name: str) -> NDArray[np.float32]:
    weights = read_numbers(chunk, name)
    if (bad := ~((weights >= 0) & (weights < 1e30))).any():
        raise chunk.bad(name, bad, "is not a weight. Give each row a finite number, 0 or more")
    return weights.astype(np.float32)
