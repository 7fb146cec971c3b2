"""Strings that Kineto wrote without escaping them: Windows paths, and names with quotes."""

import json
import re
from collections.abc import Callable
from typing import Any

_OPENING = re.compile(r'\A"|"\s*:\s*"')
# A string ends at the first quote that the next key, or the end of its object, follows.
_CONTENT = re.compile(r'[^\n]*?(?="\s*(?:,\s*"[^"\n]*"\s*:|\}\s*(?:[,\]}]|\Z)))')
_SWALLOWED_KEY = re.compile(r'"[\s,]*"[^"]*"\s*:')
_MOST_STRINGS = 32


def decode_unescaped(text: str, decode: Callable[[str], tuple[Any, int]]) -> tuple[Any, int] | None:
    """Give the value that `text` starts with and its length, or None if it has another fault."""
    added = mended = 0
    for _ in range(_MOST_STRINGS):
        try:
            value, end = decode(text)
        except json.JSONDecodeError as error:
            starts = [match.end() for match in _OPENING.finditer(text, mended, error.pos + 1)]
        except (RecursionError, ValueError):
            return None
        else:
            return value, end - added
        raw = _CONTENT.match(text, starts[-1]) if starts else None
        if raw is None or _SWALLOWED_KEY.search(raw[0]):
            return None
        escaped = json.dumps(raw[0], ensure_ascii=False)[1:-1]
        text = text[: raw.start()] + escaped + text[raw.end() :]
        added, mended = added + len(escaped) - len(raw[0]), raw.start() + len(escaped) + 1
    return None
