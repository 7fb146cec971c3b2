"""A column of dates or times."""

import re
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.numbers import Rests, plain_numbers
from recloom.data.cells.text import as_numpy, matches
from recloom.data.cells.times import (
    fields_of,
    from_epoch,
    is_time,
    parse_time,
    read_instants,
    which_order,
)
from recloom.data.chunk import Chunk
from recloom.data.names import is_named_like_a_time, names_a_date
from recloom.data.settings import Section, TimeFormat
from recloom.errors import UserError
from recloom.features.kinds import Guess
from recloom.features.quantiles import Floats
from recloom.features.roles.amount import Amount
from recloom.features.roles.base import Embedding, Encoded, Tidy
from recloom.features.sample import ColumnSample, holds, share

_DAY_FIRST = r"^(1[3-9]|[23]\d)[-/.]\d"
_MONTH_FIRST = r"^\d\d?[-/.](1[3-9]|[23]\d)[-/.]"
_YEAR_2033 = 2e9
_SERIAL = r"^\d{5}([.,]\d+)?$"
# These could pass for counts since 1970.
_DATE_AND_HOUR = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])"
_DIGITS_ONLY = {f"{_DATE_AND_HOUR}$": "%Y%m%d%H", rf"{_DATE_AND_HOUR}[0-5]\d$": "%Y%m%d%H%M"}
# Each cycle has the seconds of one value, its value at the start of 1970, and its count of values.
_CYCLES = {"hour": (3600, 0, 24), "weekday": (86400, 3, 7)}

_TIDY = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\dZ?)?", re.ASCII)


class TimeOptions(Section):
    format: TimeFormat = "auto"
    """time: dmy or mdy for 01/02/2024, or a strptime pattern such as %y%m%d%H."""


class Time(Amount[TimeOptions]):
    name = "time"
    Options = TimeOptions
    spelling = ("format",)
    precedence = 40  # A count of seconds would also pass for a number.
    inferred_for = "Dates and times. Counts since 1970 and serial dates, if named like a time"
    becomes = "As a number, with embeddings of its hour and weekday"
    examples = ("2024-03-25 18:29", "2024-03-26", "25 Mar 2024", "2024-04-01T07:00:00Z")

    @classmethod
    def guess(cls, sample: ColumnSample) -> Guess | None:
        name = sample.name
        text = sample.text
        if not len(text):
            return None
        named = is_named_like_a_time(name)
        if names_a_date(name) and _has_serial_dates(text):
            # Another file may write its dates out, and those then decide the format.
            text = text.filter(~matches(text, f"{_SERIAL}|^0$"))
            if not len(text):
                return Guess(cls.name, "a spreadsheet's serial dates")
        numbers = plain_numbers(text)
        if numbers is not None:
            if not named:
                return None
            for pattern, format in _DIGITS_ONLY.items():
                if share(text, pattern) == 1:
                    return Guess(cls.name, "dates and times, in digits", {"format": format})
            seconds = from_epoch(numbers)
            # Under a loose name such as "watch time", five digits are an amount and not a date.
            has_serials = ((numbers > 0) & (numbers < 1e5)).any()
            if (seconds < _YEAR_2033).all() and np.median(seconds) and not has_serials:
                return Guess(cls.name, "times since 1970")
        values = pc.unique(text)
        cells = values.take(np.linspace(0, len(values) - 1, min(len(values), 500), dtype=int))
        parsed = [(cell, fields_of(cell)) for cell in cells.to_pylist()]
        laid_out = [(cell, parts) for cell, parts in parsed if parts]
        if len(laid_out) < 0.9 * len(cells):
            return None
        if not named and share(cells, r"^\d+\.\d+\.\d\d$") > 0.5:
            return None  # These are version numbers.
        orders = [
            order
            for order, pattern in (("dmy", _DAY_FIRST), ("mdy", _MONTH_FIRST))
            if share(values, pattern)
        ]
        if sum(_parses(cell, orders or ["dmy"]) for cell, _ in laid_out) < 0.9 * len(cells):
            return None
        marks = {parts["mark"] for _, parts in laid_out if "mark" in parts}
        if not marks or (marks == {"."} and "mdy" not in orders):
            return Guess(cls.name, "dates or times")
        if len(orders) != 1:
            raise UserError(f"{holds(name, values, '')}, which {which_order(name)}.")
        first = "day" if orders == ["dmy"] else "month"
        return Guess(cls.name, f"dates that begin with the {first}", {"format": orders[0]})

    @classmethod
    def guess_stored(cls, sample: ColumnSample) -> Guess | None:
        if sample.listed_ids is not None or not is_time(sample.stored_type):
            return None
        # Another of the files may write them as text, which then decides the format.
        return cls.guess(sample) or Guess(cls.name, "stored as times")

    def read(self, chunk: Chunk) -> Floats:
        return self.read_exactly(chunk)[0]

    def read_exactly(self, chunk: Chunk) -> tuple[Floats, Rests]:
        return read_instants(chunk, self.column, self.options.format)

    def encode_tidy(self, cell: Any) -> Tidy | None:
        if type(cell) is str:
            cell = _tidy_seconds(cell)
        if self.options.format != "auto" or type(cell) is not int or not 1e9 < cell < 1.9e9:
            return None
        cycles = (
            (cell // seconds + first) % count + 1 for seconds, first, count in _CYCLES.values()
        )
        return Tidy([*self.words_of(cell), *cycles])

    @property
    def is_embedded(self) -> bool:
        return True

    def embeddings(self) -> list[Embedding]:
        cycles = [Embedding(kind, values + 1) for kind, (_, _, values) in _CYCLES.items()]
        return [*super().embeddings(), *cycles]

    def encode_amounts(self, amounts: Floats) -> Encoded:
        encoded = super().encode_amounts(amounts)
        cycles = [
            np.fmax((amounts // seconds + first) % values + 1, 0).astype(np.int64)
            for seconds, first, values in _CYCLES.values()
        ]
        return encoded._replace(ids=[*encoded.ids, *cycles])


def _has_serial_dates(text: pa.Array) -> bool:
    serials = pc.replace_substring(text.filter(matches(text, _SERIAL)), ",", ".")
    seconds = from_epoch(as_numpy(serials.cast(pa.float64())))
    return len(seconds) > 0 and bool((seconds < _YEAR_2033).all())


def _tidy_seconds(cell: str) -> int | None:
    """Read seconds since 1970, or a time in UTC as programs write it."""
    if len(cell) == 10 and cell.isascii() and cell.isdigit():
        return int(cell)
    if not _TIDY.fullmatch(cell):
        return None
    try:
        return int(datetime.fromisoformat(cell).replace(tzinfo=UTC).timestamp())
    except ValueError:
        return None


def _parses(cell: str, orders: list[str]) -> bool:
    for order in orders:
        try:
            parse_time(cell, order)
        except ValueError:
            continue
        return True
    return False
