"""Cells as times: seconds since 1970, in UTC where a cell gives its zone."""

import calendar
import contextlib
import re
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloom.data.cells.numbers import Rests, option_setting, plain_numbers
from recloom.data.cells.text import (
    MISSING_WORDS,
    as_numpy,
    content_of,
    decoded,
    matches,
    read_text,
)
from recloom.data.chunk import Chunk
from recloom.data.mixed import is_mixed, typed_apart
from recloom.errors import UserError

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_DAY = r"(?P<day>\d\d?)(st|nd|rd|th|\.)?"
_ZONES = {"": 0, "z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2}
_ZONES |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(:(?P<second>\d\d([.,]\d+)?))?\s?((?P<half>[ap])\.?m\.?)?"
)
_ZONE = rf"\s?(?P<zone>{'|'.join(_ZONES)})\s?((?P<sign>[+-])(?P<ahead>\d\d?):?(?P<more>\d\d)?)?"
_TIME = rf"((t|[ ,:_]+| at ){_CLOCK}{_ZONE})?"
_LAYOUTS = [
    re.compile(rf"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{layout}", re.ASCII)
    for layout in (
        rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_TIME}",
        rf"(?P<first>\d\d?)(?P<mark>[-/.])(?P<next>\d\d?)(?P=mark)(?P<year>\d\d(\d\d)?){_TIME}",
        r"(?P<month>\d\d?) (?P<day>\d\d?), (?P<year>\d{4})",
        rf"{_DAY}[-/ ]?{_MONTH}[-/, ]*(?P<year>\d\d(\d\d)?){_TIME}",
        rf"{_MONTH} +{_DAY},? (?P<year>\d{{4}}){_TIME}",
        rf"{_MONTH} +{_DAY} {_CLOCK}{_ZONE} (?P<year>\d{{4}})",
        r"(?P<year>(19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
        rf"([t_ -]?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d(\.\d+)?){_ZONE})?",
        r"(?P<year>(19|20)\d\d)-(?P<month>\d\d)",
        rf"{_CLOCK}{_ZONE}",
    )
]
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_DAY_SECONDS = 86_400
# A spreadsheet numbers the days, and these are its numbers for the first day of each year.
_SERIALS = {1970: 25_569, 1990: 32_874, 2100: 73_051}
_FINE_FRACTION = r"(:\d\d|^\d{9,10}|\d{14}|[Tt_ -]\d{6})[.,]\d{7}"  # of a second


class OrderError(ValueError):
    """Nothing says whether the day or the month comes first."""


def is_time(type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(type) or pa.types.is_date(type))


def read_times(
    chunk: Chunk, name: str, format: str, section: str = "columns"
) -> NDArray[np.float64]:
    """Missing times are NaN. `section` is where the config has this column's options."""
    return read_instants(chunk, name, format, section)[0]


def read_instants(
    chunk: Chunk, name: str, format: str, section: str = "columns"
) -> tuple[NDArray[np.float64], Rests]:
    """Give each time to the microsecond, which is all that a float holds, and its nanoseconds."""
    seconds, nanoseconds = _read(chunk, name, format, chunk.spelling > 2, section)
    # Rounding gives each spelling and unit of a time the same float.
    return np.round(seconds, 6 if chunk.spelling > 2 else 3), nanoseconds


def _read(
    chunk: Chunk, name: str, format: str, is_exact: bool, section: str
) -> tuple[NDArray[np.float64], Rests]:
    values, none = chunk.batch[name], np.zeros(len(chunk), np.int16)
    if is_mixed(values):
        typed, text = typed_apart(values, "seconds")
        is_typed = as_numpy(typed.is_valid())
        seconds, nanoseconds = _read(chunk.with_column(name, text), name, format, is_exact, section)
        seconds = np.where(is_typed, as_numpy(typed), seconds)
        # Only its text has the nanoseconds of pandas' Timestamp.
        fine = is_typed & matches(values.field("text"), _FINE_FRACTION) & is_exact
        if fine.any():
            own = chunk.with_column(name, values.field("text")).only(fine)
            seconds[fine], nanoseconds[fine] = _read(own, name, "auto", is_exact, section)
        return seconds, nanoseconds
    values = decoded(values)
    if is_exact and pa.types.is_timestamp(values.type) and values.type.unit == "ns":
        microseconds, nanoseconds = np.divmod(as_numpy(values.cast(pa.int64()).fill_null(0)), 1000)
        seconds = np.where(as_numpy(values.is_valid()), microseconds / 1e6, np.nan)
        return seconds, nanoseconds.astype(np.int16)
    if is_time(values.type):
        return _seconds(values), none
    text = read_text(chunk, name)
    text, nanoseconds = _cut_at_microseconds(text, format) if is_exact else (text, none)
    return _parsed(chunk, name, text, format, section), nanoseconds


def _cut_at_microseconds(text: pa.Array, format: str) -> tuple[pa.Array, Rests]:
    """Take the nanoseconds off each cell that has them, and give those apart."""
    nanoseconds = np.zeros(len(text), np.int16)
    if as_numpy(pc.binary_length(text)).max(initial=0) < 15:
        return text, nanoseconds
    if "%" not in format:
        counts = as_numpy(pc.ascii_is_decimal(text)) & np.isin(pc.binary_length(text), (18, 19))
        if counts.any():
            digits = pc.utf8_slice_codeunits(text.filter(counts), -3)
            nanoseconds[counts] = as_numpy(digits.cast(pa.int16()))
            text = pc.if_else(counts, pc.utf8_slice_codeunits(text, 0, -3), text)
    content = content_of(text)
    if b"." in content or b"," in content:
        fine = matches(text, _FINE_FRACTION)
        if fine.any():
            digits = pc.extract_regex(text.filter(fine), r"[.,]\d{6}(?P<rest>\d{1,3})").field(0)
            nanoseconds[fine] = as_numpy(pc.utf8_rpad(digits, 3, "0").cast(pa.int16()))
            text = pc.if_else(
                fine, pc.replace_substring_regex(text, r"([.,]\d{6})\d+", r"\1"), text
            )
    return text, nanoseconds


def _parsed(
    chunk: Chunk, name: str, text: pa.Array, format: str, section: str
) -> NDArray[np.float64]:
    if "%" not in format and (quick := _quickly(text)) is not None:
        return quick
    encoded = pc.dictionary_encode(text)
    codes, seconds = as_numpy(encoded.indices), np.full(len(encoded.dictionary), np.nan)
    for code, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            if cell.lower() not in MISSING_WORDS:
                seconds[code] = parse_time(cell, format)
        except OrderError:
            problem = f"is among dates that {which_order(name, section)}"
            raise UserError(chunk.describe(name, codes == code, problem)) from None
        except ValueError:
            # Arrow knows a few more spellings. A cell that it takes alone must be taken anywhere.
            alone = None if "%" in format else _quickly(encoded.dictionary[code : code + 1])
            seconds[code] = np.inf if alone is None else alone[0]
    if (bad := np.isinf(times := seconds.take(codes))).any():
        how = "" if format == "auto" else f" in the format {format}"
        option = option_setting(name, "format", "%d.%m.%Y", section)
        problem = f"is not a time{how}. Mend or empty the cell, or give its pattern, as in {option}"
        raise chunk.bad(name, bad, problem)
    return times


def which_order(name: str, section: str = "columns") -> str:
    day, month = (option_setting(name, "format", order, section) for order in ("dmy", "mdy"))
    return f"may begin with the day or the month. Add {day} or {month}"


def _seconds(values: pa.Array) -> NDArray[np.float64]:
    values = values.cast(pa.timestamp("ms")) if pa.types.is_date(values.type) else values
    counts = as_numpy(values.cast(pa.int64()).cast(pa.float64(), safe=False))
    return np.asarray(counts / _PER_SECOND[values.type.unit])


def _quickly(text: pa.Array) -> NDArray[np.float64] | None:
    """A whole column in ISO 8601, or of counts since 1970."""
    if (numbers := plain_numbers(text)) is not None:
        seconds = from_epoch(numbers)
        return seconds if np.array_equal(np.isnan(seconds), np.isnan(numbers)) else None
    cells = pc.if_else(pc.equal(text, ""), None, text)
    for type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            cells[:64].cast(type)  # each failure is slow
            return _seconds(cells.cast(type))
    return None


def from_epoch(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """The unit is the one that gives a time from 1973 to 2286. NaN if none does, and 0 stays 0.

    A spreadsheet's serial dates from 1990 to 2099 are far smaller, so they can be told apart.
    """
    seconds = np.where(counts == 0, 0.0, np.nan)
    is_serial = (counts >= _SERIALS[1990]) & (counts < _SERIALS[2100])
    if is_serial.any():
        seconds[is_serial] = _from_serials(counts[is_serial])
    for unit in _PER_SECOND.values():
        seconds = np.where((counts >= 1e8 * unit) & (counts < 1e10 * unit), counts / unit, seconds)
    return seconds


def _from_serials(days: NDArray[np.float64]) -> NDArray[np.float64]:
    """A spreadsheet keeps milliseconds, but may write so few decimals that 02:00 is 01:59:59.7."""
    seconds: NDArray[np.float64] = np.round((days - _SERIALS[1970]) * _DAY_SECONDS, 3)
    whole = np.round(seconds)
    for decimals in (5, 6, 7):
        is_short = np.round(days, decimals) == days
        is_near = np.abs(seconds - whole) <= _DAY_SECONDS / 2 / 10**decimals + 1e-3
        seconds = np.where(is_short & is_near, whole, seconds)
    return seconds


def fields_of(cell: str) -> dict[str, str] | None:
    """The parts of a cell that is laid out like a time."""
    cell = cell.lower().replace("\u202f", " ")
    found = next(filter(None, (layout.fullmatch(cell) for layout in _LAYOUTS)), None)
    return None if found is None else {key: x for key, x in found.groupdict().items() if x}


def parse_time(cell: str, format: str) -> float:
    if "%" in format:
        try:
            moment = datetime.strptime(cell, format)
        except re.error as error:
            raise ValueError from error
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if (parts := fields_of(cell)) is None:
        [seconds] = from_epoch(np.array([float(cell.replace(",", "."))]))
        if np.isnan(seconds):
            raise ValueError
        return float(seconds)
    if "first" in parts:
        if format == "auto" and parts["mark"] != ".":
            raise OrderError
        keys = ("month", "day") if format == "mdy" else ("day", "month")
        parts |= dict(zip(keys, (parts["first"], parts["next"]), strict=True))
    year, hour = int(parts.get("year", 1970)), int(parts.get("hour", 0))
    year += 0 if year > 99 else 2000 if year < 69 else 1900
    month = _MONTHS.index(parts["name"]) + 1 if "name" in parts else int(parts.get("month", 1))
    if "half" in parts and hour <= 12:
        hour = hour % 12 + 12 * (parts["half"] == "p")
    moment = datetime(year, month, int(parts.get("day", 1)), hour, int(parts.get("minute", 0)))
    ahead = 3600 * int(parts.get("ahead", 0)) + 60 * int(parts.get("more", 0))
    ahead = (-ahead if parts.get("sign") == "-" else ahead) + 3600 * _ZONES[parts.get("zone", "")]
    if (second := float(parts.get("second", "0").replace(",", "."))) >= 61:
        raise ValueError
    microseconds = (calendar.timegm(moment.timetuple()) - ahead) * 10**6 + round(second * 1e6)
    return microseconds / 1e6
