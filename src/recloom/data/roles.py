"""Guessing one column's role from its name, type and values."""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from recloom.data import cells
from recloom.data.settings import Column, Role
from recloom.errors import UserError

_ENTITY = (
    "(user|item|product|movie|ad|campaign|advertiser|publisher|creative|customer|seller|shop|store"
    "|brand|category|site|app|device|session|query|author|artist|song|track|video|article|order)"
)
# Matched against a name's words, joined by spaces. "item" is an id, but "clicks per item" is not.
_ID_NAME = re.compile(
    rf"\b({_ENTITY}?(ids?|idx)|uu?id|sku|zip|zipcode|postcode)\b|\b(key|code|hash)$"
    rf"|^({_ENTITY} ?)+(no|num|number|index)?$"
)
_TIME_NAME = re.compile(r"time|\b(ts|date|epoch|at)\b")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./-]\d\d?[./-]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}"
)
_DATE_OR_TIME = rf"(?i)^(({_DAY})([T ,]+\d\d?:\d\d.*)?|\d\d?:\d\d:\d\d(\.\d+)?)$"
_THOUSANDS_COMMAS = r"^[+-]?\d{1,3}(,\d{3})*(\.\d+)?$"
_COMMA_NUMBER = (
    rf"^[+-]?(\d+(,\d+)?([eE][+-]?\d+)?|\d{{1,3}}(\.\d{{3}})+(,\d+)?)$|{_THOUSANDS_COMMAS}"
)
# With a currency, a percent sign, a unit after a fraction, or spaces between thousands.
_DECORATED_NUMBER = (
    r"^-?(\p{Sc} ?[\d.,]+|[\d.,]+ ?[\p{Sc}%]|\d+[.,]\d+ ?\pL{1,4}"
    r"|\d{1,3}([\p{Zs}']\d{3})+([.,]\d+)?)$"
)
_SEPARATORS = "|;, "


class Guess(NamedTuple):
    column: Column
    reason: str


def guess(role: Role, reason: str, **options: str) -> Guess:
    return Guess(Column.model_validate({"role": role, **options}), reason)


def from_type(values: pa.Array) -> Guess | None:
    """The role that a stored type settles, if it does."""
    is_list = cells.is_list(values.type)
    try:
        text = cells.as_text(values.flatten() if is_list else values[:1000])
    except pa.ArrowException:
        return guess("ignored", f"{values.type} is not supported")
    return _list_of(text, "stored as a list") if is_list else None


def from_text(name: str, sample: pa.Array, word: str | None, semicolons: bool) -> Guess:
    """`word` is a value that is not a number, if any row has one, in the sample or not."""
    if _distinct(sample) == 1:
        return guess("ignored", "always the same" if sample[0].as_py() else "always empty")
    text = sample.filter(pc.invert(cells.is_missing(sample)))
    if _share(text, _DATE_OR_TIME) == 1:
        return guess("ignored", "dates and times are not supported")
    name_words = " ".join(re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()))
    found = (
        _written_number(name, text, semicolons)
        or _plain_number(name_words, text, word)
        or _text_list(text)
    )
    if found:
        return found
    if len(text) > 1 and _distinct(text) == len(text):
        return guess("ignored", "different in every row")
    if word is not None:
        return guess("id", "text")
    return guess("id", "named like an id" if _ID_NAME.search(name_words) else "spelt like an id")


def likeliest_separator(text: pa.Array) -> str:
    """For a column that is known to hold lists."""
    return next((s for s in _SEPARATORS if pc.any(pc.match_substring(text, s)).as_py()), "|")


def _share(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0)


def _distinct(text: pa.Array) -> int:
    return int(pc.count_distinct(text).as_py())


def _written_number(name: str, text: pa.Array, semicolons: bool) -> Guess | None:
    """Numbers as people write them. Most could be read in two ways, which the user must settle."""

    def holds(pattern: str) -> str:
        example = text.filter(pc.match_substring_regex(text, pattern))[0].as_py()
        return f"Column {name!r} holds values such as {example!r}"

    if _share(text, ",") and _share(text, _COMMA_NUMBER) == 1:
        # Semicolons are what spreadsheets use where the comma is the decimal mark.
        if semicolons and _share(text, _THOUSANDS_COMMAS) < 1:
            return guess("number", "numbers with a decimal comma", decimal=",")
        raise UserError(
            f"{holds(',')}. If that is a decimal comma, add {cells.setting(name, ',', 'decimal')}; "
            f"if a list, {cells.setting(name, 'list')}. Thousands separators must be removed."
        )
    any_number = f"{_DECORATED_NUMBER}|{_COMMA_NUMBER}|{cells.NUMBER_PATTERN}"
    if _share(text, _DECORATED_NUMBER) and _share(text, any_number) == 1:
        raise UserError(
            f"{holds(_DECORATED_NUMBER)}, which look like numbers with units or separators. Write "
            f"them as plain numbers, or add {cells.setting(name, 'id')} (or list, or ignored)."
        )
    return None


def _plain_number(name_words: str, text: pa.Array, word: str | None) -> Guess | None:
    numbers, words = (
        text.filter(pc.match_substring_regex(text, cells.NUMBER_PATTERN)),
        cells.words(text),
    )
    # A few placeholders, such as "unknown" or "-", do not make a column of ids.
    placeholders = _distinct(words) <= 3 and not _share(words, cells.DIGIT_PATTERN)
    if not len(numbers) or not (placeholders or len(words) < 0.01 * len(text)):
        return None
    values = numbers.cast(pa.float64())
    if pc.all(pc.equal(values, pc.floor(values))).as_py():
        spelt_like_ids = r"^0\d|^\d+[eE]\d" + ("" if _TIME_NAME.search(name_words) else r"|\d{16}")
        if _ID_NAME.search(name_words) or _share(numbers, spelt_like_ids):
            return None
        if word is not None and (_distinct(numbers) < 20 or re.search(r"\d", word)):
            return None
        if len(numbers) >= 20 and _distinct(numbers) == len(text):
            steps = pc.pairwise_diff(values)
            if pc.min(steps).as_py() == 1 and pc.approximate_median(steps).as_py() < 1.5:
                return guess("ignored", "counts the rows")
    if word is None:
        return guess("number", "numbers")
    return guess(
        "number", f"numbers; words such as {word[:20]!r} count as missing", words="missing"
    )


def _list_of(ids: pa.Array, reason: str, separator: str = "|") -> Guess:
    if _share(ids, r"^-?\d*\.\d") and _share(ids, cells.NUMBER_PATTERN) == 1:
        return guess("ignored", "lists of fractions are not supported")
    return guess("list", reason, separator=separator)


def _text_list(text: pa.Array) -> Guess | None:
    if _share(text, r"""^\[?\s*\{\s*["'].*["']\s*:""") > 0.5:
        return guess("ignored", "nested objects are not supported")
    if _share(text, cells.BRACKETS_PATTERN) == 1:
        return _list_of(cells.split(text, "|")[0], "lists in brackets")
    for separator in _SEPARATORS:
        holders = pc.mean(pc.match_substring(text, separator)).as_py()
        if not holders:
            continue
        ids, _ = cells.split(text, separator)
        if _share(ids, r"^\d+$") == 1:
            divides = True
        elif separator == "|":
            divides = holders >= 0.01
        elif separator == " ":  # words are not ids, but "i12 i7" are
            divides = _share(ids, r"^[A-Za-z_]*\d+$") == 1
        else:  # unlike the parts of "Paris, Texas", a list's ids recombine
            divides = _distinct(ids) < _distinct(text)
        if divides:
            return _list_of(ids, f"ids divided by {separator!r}", separator)
    return None
