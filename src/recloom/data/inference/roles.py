"""Guessing one column's role from its name, type and values."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.numbers import (
    DIGIT_PATTERN,
    GROUPED,
    NUMBER_PATTERN,
    WRITTEN,
    shown_mark,
)
from recloom.data.cells.text import as_numpy, content_of, is_missing, matches
from recloom.data.cells.times import is_time
from recloom.data.inference import lists, times
from recloom.data.inference.guess import Guess, distinct, guess, holds, share
from recloom.data.inference.sample import Sample
from recloom.data.names import words_of
from recloom.data.options import setting
from recloom.data.threads import each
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
_ANY_NUMBER = "|".join([*WRITTEN.values(), NUMBER_PATTERN])
# With a currency, a percent sign, or a unit after a fraction.
_DECORATED_NUMBER = r"^-?(\p{Sc} ?[\d.,]+|[\d.,]+ ?[\p{Sc}%]|\d+[.,]\d+ ?\pL{1,4})$"


def of_sample(sample: Sample, names: Sequence[str], group: str) -> dict[str, Guess]:
    found = each(lambda name: _role(sample, name), names, sample.rows)
    guesses = dict(zip(names, found, strict=True))
    if group in guesses and guesses[group].column.role == "number":
        guesses[group] = guess("id", "groups the rows")
    return guesses


def _role(sample: Sample, name: str) -> Guess:
    cells = sample.text[name]
    text = cells.filter(~is_missing(cells))
    if name in sample.list_ids:
        separator = lists.likeliest_separator(text)  # for the files that write them as text
        return lists.of_ids(sample.list_ids[name], "stored as a list", separator)
    if (stored := sample.types.get(name)) is not None:
        if is_time(stored):
            return times.of_text(name, text) or guess("time", "stored as times")
        return guess("ignored", f"{stored} is not supported")
    if distinct(cells) == 1:
        return guess("ignored", "always the same" if cells[0].as_py() else "always empty")
    if _counts_rows(text, sample.rows):
        return guess("ignored", "counts the rows")
    found = (
        times.of_text(name, text)
        or _written_number(name, text, sample.semicolons)
        or _plain_number(words_of(name), text, sample.words.get(name))
        or lists.of_text(text)
    )
    if found:
        return found
    # A sample with a share of the rows has the square of that share of their repeated pairs.
    repeats = (len(text) - distinct(text)) * (sample.rows / max(len(cells), 1)) ** 2
    if len(text) > 1 and repeats < 0.01 * len(text):
        return guess("ignored", f"different in {'nearly ' * bool(repeats)}every row")
    if name in sample.words:
        return guess("id", "text")
    return guess(
        "id", "named like an id" if _ID_NAME.search(words_of(name)) else "spelt like an id"
    )


def _repeats(text: pa.Array) -> bool:
    return any(distinct(part) < len(part) for part in (text[:1000], text))


def _counts_rows(text: pa.Array, rows: int) -> bool:
    """In any order: no measured amount fills a range so densely without a repeat."""
    if len(text) < 20 or _repeats(text) or share(text, r"^\d{1,8}$") < 1:
        return False
    return bool(np.ptp(as_numpy(text.cast(pa.int64()))) <= 2 * rows)


def _written_number(name: str, text: pa.Array, semicolons: bool) -> Guess | None:
    """Numbers as people write them. Some could be read in two ways, which the user must settle."""
    if content_of(text).isalnum():
        return None
    if share(text[:100], DIGIT_PATTERN) < 0.5 or not share(text, r"[^\w.+-]|\.\d+[.\pL]"):
        return None
    if share(text, _DECORATED_NUMBER) and share(text, f"{_DECORATED_NUMBER}|{_ANY_NUMBER}") == 1:
        if not (decorated := text.filter(~matches(text, _ANY_NUMBER))):
            return None
        raise UserError(
            f"{holds(name, decorated, '')}, which look like numbers with units. Write them as "
            f"plain numbers, or add {setting(name, 'id')} (or ignored)."
        )
    written = matches(text, _ANY_NUMBER) & ~matches(text, NUMBER_PATTERN)
    if not written.any() or share(text, _ANY_NUMBER) < 0.99:
        return None
    mark = shown_mark(text)
    if share(text, WRITTEN[mark or ","]) < 0.99:
        return None
    # Semicolons are what spreadsheets use where the comma is the decimal mark.
    if semicolons and mark:
        return guess("number", f"numbers with the decimal mark {mark!r}")
    if mark and (matches(text, GROUPED[mark]) & matches(text, re.escape(mark))).any():
        return guess("number", "numbers with grouped thousands")
    if semicolons and share(text, ",") == 1:
        return guess("number", "numbers with the decimal mark ','", decimal=",")
    raise UserError(
        f"{holds(name, text.filter(written), '')}. If they have a decimal comma, add "
        f"{setting(name, ',', 'decimal')}; if their thousands are grouped, "
        f"{setting(name, '.', 'decimal')}; if they are lists, {setting(name, 'list')}."
    )


def _plain_number(name_words: str, text: pa.Array, word: str | None) -> Guess | None:
    if content_of(text).isdigit():
        numeric = np.ones(len(text), np.bool_)
    else:
        encoded = pc.dictionary_encode(text)
        numeric = matches(encoded.dictionary, NUMBER_PATTERN)[as_numpy(encoded.indices)]
    numbers, words = text.filter(numeric), text.filter(~numeric)
    values = as_numpy(numbers.cast(pa.float64()))
    whole = (values == np.floor(values)).all()
    # A few placeholders, such as "unknown" or "-", do not make a column of ids.
    if not len(numbers) or (
        len(words) >= (0.01 if whole else 0.1) * len(text)
        and (distinct(words) > 3 or share(words, DIGIT_PATTERN))
    ):
        return None
    if whole:
        spelt_like_ids = r"^0\d|^\d+[eE]\d" + ("" if times.NAME.search(name_words) else r"|\d{16}")
        if _ID_NAME.search(name_words) or share(numbers, spelt_like_ids):
            return None
        if word is not None and (distinct(numbers) < 20 or re.search(r"\d", word)):
            return None
    if word is None:
        return guess("number", "numbers")
    if re.search(r"\d", word):  # reading will give its line
        return guess("number", "numbers, but for a few cells", words="missing")
    reason = f"numbers; words such as {word[:20]!r} count as missing"
    return guess("number", reason, words="missing")
