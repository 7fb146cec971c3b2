"""Recognising a column of lists, and the column whose ids a history repeats."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.ids import BRACKETS_PATTERN, split
from recloom.data.cells.numbers import NUMBER_PATTERN
from recloom.data.cells.text import as_numpy, content_of, is_missing
from recloom.data.inference.guess import Guess, distinct, guess, share
from recloom.data.inference.sample import Sample
from recloom.data.names import words_of
from recloom.data.settings import Column

_SEPARATORS = "|;,^ "
_HISTORY_NAME = re.compile(r"\b(hist|seq|prev|past|recent|last|click|view|watch|bought|seen)")


def likeliest_separator(text: pa.Array) -> str:
    """For a column that is known to hold lists."""
    content = content_of(text)
    return next((mark for mark in _SEPARATORS if mark.encode() in content), "|")


def of_ids(ids: pa.Array, reason: str, separator: str = "|") -> Guess:
    if share(ids, r"^-?\d*\.\d") and share(ids, NUMBER_PATTERN) == 1:
        return guess("ignored", "lists of fractions are not supported")
    return guess("list", reason, separator=separator)


def of_text(text: pa.Array) -> Guess | None:
    if (content := content_of(text)).isalnum():
        return None
    if share(text, r"""^\[?\s*\{\s*["'].*["']\s*:""") > 0.5:
        return guess("ignored", "nested objects are not supported")
    if share(text, BRACKETS_PATTERN) == 1:
        return of_ids(split(text, "|")[0], "lists in brackets")
    for separator in (mark for mark in _SEPARATORS if mark.encode() in content):
        ids, _ = split(text, separator)
        if share(ids, r"^\d+$") == 1:
            divides = True
        elif separator == "|":
            divides = share(text, r"\|") >= 0.01
        elif separator == " ":  # words are not ids, but "i12 i7" are
            divides = share(ids, r"^[A-Za-z_]*\d+$") == 1
        else:  # unlike the parts of "Paris, Texas", a list's ids recombine
            divides = distinct(ids) < distinct(text)
        if divides:
            return of_ids(ids, f"ids divided by {separator!r}", separator)
    return None


def is_partial(column: Column) -> bool:
    """Whether a config leaves open if it holds lists, or what divides them."""
    given = column.model_fields_set
    return "role" not in given or (column.role == "list" and "separator" not in given)


def completed(column: Column, sample: Sample, name: str) -> Column:
    """Given only `table` or `buckets`, a column may hold ids or lists of them."""
    text = sample.text[name]
    if column.role == "list" or name in sample.list_ids or of_text(text.filter(~is_missing(text))):
        return column.model_copy(update={"role": "list", "separator": likeliest_separator(text)})
    return column.model_copy(update={"role": "id"})


def shared_tables(
    sample: Sample, guesses: Mapping[str, Guess], free: Sequence[str]
) -> dict[str, Guess]:
    """New guesses for those `free` columns that list another column's ids."""
    owners = [
        n for n in sample.text if guesses[n].column.role == "id" and not guesses[n].column.table
    ]
    shared = {}
    for name in free:
        column, reason = guesses[name]
        if column.role != "list":
            continue
        ids = sample.list_ids.get(name) or split(sample.text[name], column.separator)[0]
        scores = {owner: _likeness(name, ids, owner, sample.text[owner]) for owner in owners}
        if scores and scores[owner := max(scores, key=scores.__getitem__)] > 0.5:
            column = column.model_copy(update={"table": owner})
            shared[name] = Guess(column, f"{reason}; shares the table of {owner}")
    return shared


def _likeness(name: str, ids: pa.Array, owner: str, singles: pa.Array) -> float:
    """Users and items may both be numbered from 1, but the same numbers are not common in both."""
    stems = ({w.rstrip("s") for w in words_of(n).split()} - {"id", "c", ""} for n in (name, owner))
    alike = bool(set.intersection(*stems))
    hinted = alike or _HISTORY_NAME.search(words_of(name))
    if not len(ids) or not (hinted or share(ids[:1000], r"^\d+$") < 0.5):
        return 0.0
    encoded = pc.dictionary_encode(pa.concat_arrays([ids, singles]))
    codes, size = as_numpy(encoded.indices), len(encoded.dictionary)
    listed, own = (np.bincount(x, minlength=size) for x in np.split(codes, [len(ids)]))
    cosine = listed @ own / (np.linalg.norm(listed) * np.linalg.norm(own))
    if listed[own > 0].sum() < 0.25 * len(ids):
        return 0.0
    is_user = re.search(r"\b(user|customer|session|uid)", words_of(owner)) and not alike
    return float(cosine) + 0.3 * alike - 0.5 * bool(is_user)
