"""Guessing what kind of label a column holds."""

import re
from collections import Counter

import pyarrow as pa

from recloom.data.cells.labels import USUAL_WORDS
from recloom.data.cells.numbers import WRITTEN
from recloom.data.cells.text import matches
from recloom.data.settings import Label

_NEGATION = re.compile(r"^(neg|fals|<)|(?<![a-z])(no|not|non|never|without)(?![a-z])")
_PREFIXES = ("no", "non", "not", "un", "in", "dis")
_NEARLY_ALL = 0.99  # the rest are mistakes, which reading reports with their lines


def of(spellings: Counter[str]) -> tuple[Label, str]:
    """The label, and a few words on it. One that fits no kind is left for reading to refuse."""
    counts: Counter[str] = Counter()
    for value, count in spellings.items():
        counts[value.lower()] += count
    enough = _NEARLY_ALL * counts.total()
    if sum(counts[value] for value in USUAL_WORDS) >= enough:
        return Label(), "binary"
    numeric = matches(pa.array(counts, pa.large_string()), "|".join(WRITTEN.values()))
    numbers = [value for value, is_number in zip(counts, numeric, strict=True) if is_number]
    if len(numbers) >= 4 and sum(counts[value] for value in numbers) >= enough:
        return Label(kind="regression"), "amounts, for regression"
    pair = [value for value, _ in counts.most_common(2)]
    if len(pair) < 2 or sum(counts[value] for value in pair) < enough:
        return Label(), "binary"
    if set(pair) <= set(numbers):
        pair.sort(key=lambda value: float(re.sub(r"[^\de.+-]", "", value.replace(",", "."))))
    else:  # the longer of "interested" and "uninterested"; failing that, the commoner
        pair = sorted(pair, key=lambda x: (-len(x) if _negates(x, pair) else 0, -counts[x], x))
    shown = {value.lower(): value for value in sorted(spellings, reverse=True)}
    negative, positive = (shown[value] for value in pair)
    return Label(positive=positive, negative=negative), f"{positive!r} is 1 and {negative!r} is 0"


def _negates(value: str, pair: list[str]) -> bool:
    # "un" begins "unpaid", but also "university".
    stems = (value.removeprefix(x).lstrip("-_ ") for x in _PREFIXES if value.startswith(x))
    return bool(_NEGATION.search(value)) or any(stem in pair for stem in stems)
