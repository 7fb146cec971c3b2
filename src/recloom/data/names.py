"""Recognising a column's name, however a header spells it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence


def folded(name: str) -> str:
    """The same for "user_id", "User ID" and "USER-ID"."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def respelt(names: Sequence[str], expected: Collection[str]) -> list[str]:
    """`names`, in the spelling of `expected` wherever only one of each can be meant."""
    absent, own = set(expected) - set(names), set(expected) & set(names)
    keys = [None if name in own else folded(name) for name in names]
    claims, offers = Counter(keys), Counter(map(folded, absent))
    wanted: dict[str | None, str] = {
        key: name for name in absent if claims[key := folded(name)] == offers[key] == 1
    }
    return [wanted.get(key, name) for key, name in zip(keys, names, strict=True)]


def words_of(name: str) -> str:
    """The words of "movieId" or "movie_id", joined by spaces."""
    return " ".join(re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()))
