"""Spelling out, in a message, the option that settles it."""

import json
import re
import shlex


def setting(name: str, value: str, key: str = "", section: str = "columns") -> str:
    """The option that changes how a column is read, ready to paste into a shell."""
    plain = re.fullmatch(r"[\w-]+", name, re.ASCII)
    quoted = name if plain else json.dumps(name, ensure_ascii=False)
    return "--set " + shlex.quote(f"{section}.{quoted}{key and '.'}{key}={value}")
