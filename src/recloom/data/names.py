"""The names of columns: recognising one however a header spells it, and quoting one."""

import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

_ENTITY = (
    "(user|item|product|movie|ad|campaign|advertiser|publisher|creative|customer|seller|shop|store"
    "|brand|category|site|app|device|session|query|author|artist|song|track|video|article|order)"
)
# These match a name's words, joined by spaces. "item" is an id, but "clicks per item" is not.
_ID_NAME = re.compile(
    rf"\b({_ENTITY}?(ids?|idx)|uu?id|sku|zip|zipcode|postcode)\b|\b(key|code|hash)$"
    rf"|^({_ENTITY} ?)+(no|num|number|index)?$"
)
# These leave no doubt, even beside fractions. "user id ctr" and "price per sku" are amounts.
_ONLY_ID_NAME = re.compile(rf"\b({_ENTITY}?id|[ug]?uid|sku|code|key|hash)$|^id {_ENTITY}$")
_AMOUNT_NAME = re.compile(r"\b(per|by|for|of|mean|avg|average|sum|std|rate|ratio|share|freq|ctr)\b")
_TIME_NAME = re.compile(r"time|\b(ts|dt|date|day|epoch|at|created|updated)\b")
_DATE_NAME = re.compile(r"\b(date|datetime|timestamp)\b|^(time|day)$|\b(ts|dt|at|event time)$")
_SETTING = re.compile(r"--set '?(columns|data|labels)\.")


def folded(name: str) -> str:
    """The same for "user_id", "User ID" and "USER-ID"."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def key_name(key: object) -> str:
    """Name a dictionary's key or a frame's column. A tuple's levels are joined as a record's."""
    name = ".".join(filter(None, map(str, key))) if isinstance(key, tuple) else str(key)
    return name.strip()


def respelt(names: Sequence[str], expected: Collection[str]) -> list[str]:
    """`names`, in the spelling of `expected` wherever only one of each can be meant."""
    absent, own = set(expected) - set(names), set(expected) & set(names)
    keys = [None if name in own else folded(name) for name in names]
    claims, offers = Counter(keys), Counter(map(folded, absent))
    wanted: dict[str | None, str] = {
        key: name for name in absent if claims[key := folded(name)] == offers[key] == 1
    }
    return [wanted.get(key, name) for key, name in zip(keys, names, strict=True)]


def untyped(name: str) -> str:
    """Take off the type with which RecBole ends a name, as in "age:token"."""
    return re.sub(r":(token|float)(_seq)?$", "", name)


def words_of(name: str) -> str:
    """The words of "movieId" or "movie_id", joined by spaces."""
    return " ".join(re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()))


def setting(name: str, value: str, key: str = "", section: str = "columns") -> str:
    """The option that changes how a column is read, ready to paste into a shell."""
    plain = re.fullmatch(r"[\w-]+", name, re.ASCII)
    quoted = name if plain else json.dumps(name, ensure_ascii=False)
    return "--set " + shlex.quote(f"{section}.{quoted}{key and '.'}{key}={value}")


def without_settings(message: str) -> str:
    """Cut the advice of a `setting` from an error about a cell, for a reader who can set none."""
    option = _SETTING.search(message)
    if option is None:
        return message
    before = message[: option.start()]
    clause, sentence = before.rfind(", or "), before.rfind(". ")
    if clause > sentence:
        return f"{before[:clause]}."
    return f"{before[: sentence + 1]} Write a number as 1234.5, and a date as 2024-03-25."


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID_NAME.search(words_of(name)))


def names_an_id(name: str) -> bool:
    """Say whether the name alone settles it, whatever the cells look like."""
    words = words_of(name)
    return bool(_ONLY_ID_NAME.search(words)) and not _AMOUNT_NAME.search(words)


def is_named_like_a_time(name: str) -> bool:
    return bool(_TIME_NAME.search(words_of(name)))


def names_a_date(name: str) -> bool:
    """Say whether the name leaves little doubt, as "order date" does and "watch time" does not."""
    return bool(_DATE_NAME.search(words_of(name))) and not names_an_id(name)
