"""Guessing each column's role from a sample drawn from all of the training files."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from recloom.data import cells
from recloom.data.sampling import Reservoir
from recloom.data.settings import Column, Role
from recloom.data.source import Source
from recloom.errors import UserError

_SAMPLE_ROWS = 50_000
# The last word of a column's name that makes its whole numbers ids.
_ID_WORD = re.compile(
    "(user|item|movie|product|ad|uu?)?ids?|key|code|hash|zip|zipcode|postcode|sku|user|item|product"
    "|movie|ad|campaign|advertiser|publisher|creative|customer|seller|shop|store|brand|category"
    "|site|app|device|session|query|author|artist|song|track|video|article"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(?i)^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./-]\d\d?[./-]\d{4}"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([T ,]+\d\d?:\d\d.*)?$"
)
# With a currency, a percent sign, a unit after a fraction, or spaces between thousands.
_DECORATED_NUMBER = (
    r"^-?(\p{Sc} ?[\d.,]+|[\d.,]+ ?[\p{Sc}%]|\d+[.,]\d+ ?\pL{1,4}"
    r"|\d{1,3}([\p{Zs}']\d{3})+([.,]\d+)?)$"
)
_COMMA_NUMBER = (
    r"^[+-]?(\d+(,\d+)?([eE][+-]?\d+)?|\d{1,3}(\.\d{3})+(,\d+)?|\d{1,3}(,\d{3})+(\.\d+)?)$"
)


class Guess(NamedTuple):
    column: Column
    reason: str


def infer_columns(
    sources: Sequence[Source], labels: Sequence[str], given: Mapping[str, Column]
) -> dict[str, Guess]:
    """Every column but the labels, in the file's order. Those in `given` are taken as they are."""
    names = list(dict.fromkeys(n for source in sources for n in source.columns if n not in labels))
    guesses = {name: Guess(column, "as configured") for name, column in given.items()}
    unknown = [name for name in names if name not in given]
    for source in sources:
        source.require(unknown, "(another of the files has it)")
    if unknown:
        sample, typed, words = _sample(sources, unknown)
        semicolons = all(s.dialect is not None and s.dialect.delimiter == ";" for s in sources)
        for name in unknown:
            guesses[name] = typed.get(name) or _guess(
                name, sample[name], words.get(name), semicolons
            )
    return {name: guesses[name] for name in names}


def _sample(
    sources: Sequence[Source], names: list[str]
) -> tuple[dict[str, pa.Array], dict[str, Guess], dict[str, str]]:
    """The sample as text; the guesses that a stored type settles; and of each column, the first
    value in any row that is not a number."""
    reservoir = Reservoir(_SAMPLE_ROWS)
    typed: dict[str, Guess] = {}
    words: dict[str, str] = {}
    sample = {name: pa.array([], pa.large_string()) for name in names}
    for chunk in itertools.chain.from_iterable(source.chunks(names) for source in sources):
        stay, join = reservoir.offer(len(chunk))
        for name in names:
            values = chunk.batch[name].filter(join)
            try:
                text = cells.as_text(values.flatten() if cells.is_list(values.type) else values)
            except pa.ArrowException:
                typed[name] = _as("ignored", f"{values.type} is not supported")
                continue
            if cells.is_list(values.type):
                if _share(text, r"\.\d"):
                    typed[name] = _as("ignored", "lists of fractions are not supported")
                typed.setdefault(name, _as("list", "stored as a list"))
            elif name not in typed:
                sample[name] = pa.concat_arrays([sample[name].filter(stay), text])
                if name not in words and (word := _first_word(chunk.ids(name))):
                    words[name] = word
    return sample, typed, words


def _first_word(text: pa.Array) -> str | None:
    values = text.unique()
    values = values.filter(pc.invert(pc.match_substring_regex(values, cells.NUMBER_PATTERN)))
    values = values.filter(pc.invert(cells.is_missing(values)))
    return str(values[0].as_py()) if len(values) else None


def _as(role: Role, reason: str, **options: str) -> Guess:
    return Guess(Column.model_validate({"role": role, **options}), reason)


def _share(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0)


def _distinct(text: pa.Array) -> int:
    return int(pc.count_distinct(text).as_py())


def _named_like_an_id(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    return bool(words) and (bool(_ID_WORD.fullmatch(words[-1])) or words[0] == "id")


def _guess(name: str, sample: pa.Array, word: str | None, semicolons: bool) -> Guess:
    if _distinct(sample) == 1:
        return _as("ignored", "always the same" if sample[0].as_py() else "always empty")
    text = sample.filter(pc.invert(cells.is_missing(sample)))
    if _share(text, _DATE) == 1:
        return _as("ignored", "dates are not supported")
    if guess := _guess_number(name, text, word, semicolons) or _guess_list(text):
        return guess
    if len(text) > 1 and _distinct(text) == len(text):
        return _as("ignored", "different in every row")
    if word is not None:
        return _as("id", "text")
    return _as("id", "named like an id" if _named_like_an_id(name) else "spelt like an id")


def _guess_number(name: str, text: pa.Array, word: str | None, semicolons: bool) -> Guess | None:
    if _share(text, ",") and _share(text, _COMMA_NUMBER) == 1:
        if semicolons:
            return _as("number", "numbers with a decimal comma", decimal=",")
        example = text.filter(pc.match_substring(text, ","))[0].as_py()
        raise UserError(
            f"Column {name!r} holds values such as {example!r}. If that is a decimal comma, add "
            f"{cells.setting(name, 'number')} {cells.setting(name, ',', 'decimal')}; if a list, "
            f"{cells.setting(name, 'list')} {cells.setting(name, ',', 'separator')}. "
            "Thousands separators must be removed."
        )
    if (
        _share(text, _DECORATED_NUMBER)
        and _share(text, f"{_DECORATED_NUMBER}|{_COMMA_NUMBER}|{cells.NUMBER_PATTERN}") == 1
    ):
        example = text.filter(pc.match_substring_regex(text, _DECORATED_NUMBER))[0].as_py()
        raise UserError(
            f"Column {name!r} holds values such as {example!r}, which look like numbers with units "
            f"or separators. Write them as plain numbers, or add {cells.setting(name, 'id')} "
            "(or list, or ignored)."
        )
    numeric = pc.match_substring_regex(text, cells.NUMBER_PATTERN)
    numbers = text.filter(numeric)
    # A few stray words, such as "unknown", do not make a column of ids.
    if not len(text) or len(numbers) < 0.99 * len(text):
        return None
    fractions = _share(numbers, r"\.") > 0
    if word is not None and not fractions and (_distinct(numbers) < 50 or re.search(r"\d", word)):
        return None
    if not fractions and (_named_like_an_id(name) or _share(numbers, r"^0\d|\d{16}|\d[eE]\d")):
        return None
    if not fractions and len(numbers) >= 20 and _distinct(numbers) == len(text):
        steps = pc.pairwise_diff(numbers.cast(pa.float64()))
        if pc.min(steps).as_py() == 1 and pc.approximate_median(steps).as_py() < 1.5:
            return _as("ignored", "counts the rows")
    if word is not None:
        return _as(
            "number", f"numbers; words such as {word[:20]!r} count as missing", words="missing"
        )
    return _as("number", "numbers")


def _guess_list(text: pa.Array) -> Guess | None:
    if _share(text, r"^\[.*\]$") == 1:
        separator = "," if _share(text, ",") or not _share(text, " ") else " "
        return _as("list", "lists in brackets", separator=separator)
    for separator in "|;, ":
        holders = pc.match_substring(text, separator)
        if not pc.any(holders).as_py():
            continue
        ids, _ = cells.split(text, separator)
        if _share(ids, r"^\d+$") == 1:
            divides = True
        elif separator == "|":
            divides = pc.mean(holders).as_py() >= 0.01
        elif separator == " ":  # words are not ids, but "i12 i7" are
            divides = _share(ids, r"^[A-Za-z_]*\d+$") == 1
        else:  # unlike the parts of "Paris, Texas", a list's ids recombine
            divides = _distinct(ids) < _distinct(text)
        if divides:
            return _as("list", f"ids divided by {separator!r}", separator=separator)
    return None
