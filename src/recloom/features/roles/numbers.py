"""A column of numbers."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.numbers import (
    DIGIT_PATTERN,
    GROUPED,
    NUMBER_PATTERN,
    WRITTEN,
    read_numbers,
    shown_mark,
)
from recloom.data.cells.text import as_numpy, content_of, matches
from recloom.data.chunk import Chunk
from recloom.data.names import is_named_like_a_time, is_named_like_an_id, setting
from recloom.data.settings import DecimalMark, Section
from recloom.errors import UserError
from recloom.features.kinds import Guess
from recloom.features.quantiles import Floats
from recloom.features.roles.amount import Amount
from recloom.features.sample import ColumnSample, distinct, holds, share

_ANY_NUMBER = "|".join([*WRITTEN.values(), NUMBER_PATTERN])
# Such a number has a currency, a percent sign, or a unit after a fraction.
_DECORATED_NUMBER = r"^-?(\p{Sc} ?[\d.,]+|[\d.,]+ ?[\p{Sc}%]|\d+[.,]\d+ ?\pL{1,4})$"


class NumberOptions(Section):
    decimal: DecimalMark = "auto"
    """number: the decimal mark; the other may group thousands. With auto, 1,234 is refused."""
    words: Literal["error", "missing"] = "error"
    """number: whether a word is an error, or missing."""


class Number(Amount[NumberOptions]):
    name = "number"
    Options = NumberOptions
    spelling = ("decimal", "words")
    precedence = 60
    inferred_for = "Other numbers"
    becomes = "Its rank among the training rows, and embeddings of a coarse and a fine quantile bin"
    examples = ("1.5", "-2", "3e4", "0.25")

    @classmethod
    def guess(cls, sample: ColumnSample) -> Guess | None:
        written = _written_number(sample.name, sample.text, sample.semicolons)
        found = written or _plain_number(sample.name, sample.text, sample.first_word)
        return found and cls.complete(found, sample)

    @classmethod
    def leaves_open(cls, options: NumberOptions) -> bool:
        return options.decimal == "auto"

    @classmethod
    def complete(cls, configured: Guess, sample: ColumnSample) -> Guess:
        if configured.options.get("decimal", "auto") != "auto":
            return configured
        decimal = sample.marks.decide(sample.name)
        return configured._replace(options={**configured.options, "decimal": decimal})

    def read(self, chunk: Chunk) -> Floats:
        return read_numbers(chunk, self.column, self.options.decimal, self.options.words)


def _written_number(name: str, text: pa.Array, semicolons: bool) -> Guess | None:
    """Recognise numbers as people write them. Where they are ambiguous, the user must choose."""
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
        return Guess(Number.name, f"numbers with the decimal mark {mark!r}")
    if mark and (matches(text, GROUPED[mark]) & matches(text, re.escape(mark))).any():
        return Guess(Number.name, "numbers with grouped thousands")
    if semicolons and share(text, ",") == 1:
        return Guess(Number.name, "numbers with the decimal mark ','", {"decimal": ","})
    raise UserError(
        f"{holds(name, text.filter(written), '')}. If they have a decimal comma, add "
        f"{setting(name, ',', 'decimal')}; if their thousands are grouped, "
        f"{setting(name, '.', 'decimal')}; if they are lists, {setting(name, 'list')}."
    )


def _plain_number(name: str, text: pa.Array, word: str | None) -> Guess | None:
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
        spelt_like_ids = r"^0\d|^\d+[eE]\d" + ("" if is_named_like_a_time(name) else r"|\d{16}")
        if is_named_like_an_id(name) or share(numbers, spelt_like_ids):
            return None
        if word is not None and (distinct(numbers) < 20 or re.search(r"\d", word)):
            return None
    if word is None:
        return Guess(Number.name, "numbers")
    if re.search(r"\d", word):  # Reading will give its line.
        return Guess(Number.name, "numbers, but for a few cells", {"words": "missing"})
    reason = f"numbers; words such as {word[:20]!r} count as missing"
    return Guess(Number.name, reason, {"words": "missing"})
