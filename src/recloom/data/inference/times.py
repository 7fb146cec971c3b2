"""Recognising a column of times."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.numbers import plain_numbers
from recloom.data.cells.times import fields_of, from_epoch, parse_time, which_order
from recloom.data.inference.guess import Guess, guess, holds, share
from recloom.data.names import words_of
from recloom.errors import UserError

NAME = re.compile(r"time|\b(ts|dt|date|day|epoch|at|created|updated)\b")
_DAY_FIRST, _MONTH_FIRST = r"^(1[3-9]|[23]\d)[-/.]\d", r"^\d\d?[-/.](1[3-9]|[23]\d)[-/.]"
_YEAR_2033 = 2e9
# These could pass for counts since 1970.
_DATE_AND_HOUR = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])"
_DIGITS_ONLY = {f"{_DATE_AND_HOUR}$": "%Y%m%d%H", rf"{_DATE_AND_HOUR}[0-5]\d$": "%Y%m%d%H%M"}


def of_text(name: str, text: pa.Array) -> Guess | None:
    if not len(text):
        return None
    named = bool(NAME.search(words_of(name)))
    if (numbers := plain_numbers(text)) is not None:
        if not named:
            return None
        for pattern, format in _DIGITS_ONLY.items():
            if share(text, pattern) == 1:
                return guess("time", "dates and times, in digits", format=format)
        if ((seconds := from_epoch(numbers)) < _YEAR_2033).all() and np.median(seconds):
            return guess("time", "times since 1970")
    values = pc.unique(text)
    cells = values.take(np.linspace(0, len(values) - 1, min(len(values), 500), dtype=int))
    laid_out = [(cell, parts) for cell in cells.to_pylist() if (parts := fields_of(cell))]
    if len(laid_out) < 0.9 * len(cells) or (not named and share(cells, r"^\d+\.\d+\.\d\d$") > 0.5):
        return None  # the latter are version numbers
    orders = [
        order
        for order, pattern in (("dmy", _DAY_FIRST), ("mdy", _MONTH_FIRST))
        if share(values, pattern)
    ]
    if sum(_parses(cell, orders or ["dmy"]) for cell, _ in laid_out) < 0.9 * len(cells):
        return None
    marks = {parts["mark"] for _, parts in laid_out if "mark" in parts}
    if not marks or (marks == {"."} and "mdy" not in orders):
        return guess("time", "dates or times")
    if len(orders) != 1:
        raise UserError(f"{holds(name, values, '')}, which {which_order(name)}.")
    first = "day" if orders == ["dmy"] else "month"
    return guess("time", f"dates that begin with the {first}", format=orders[0])


def _parses(cell: str, orders: list[str]) -> bool:
    for order in orders:
        try:
            parse_time(cell, order)
        except ValueError:
            continue
        return True
    return False
