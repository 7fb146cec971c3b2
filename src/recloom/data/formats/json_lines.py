"""JSON Lines: an object on each line.

Arrow's reader would round an id of 20 digits, and refuse one that is sometimes a number and
sometimes text. So it only finds the keys, and Python's reads the values.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from recloom.data import limits
from recloom.data.formats.base import Candidate
from recloom.data.formats.keyed import Keyed, Row
from recloom.data.formats.nesting import Keys, leaves_of_schema

_DECODER = json.JSONDecoder(parse_int=str)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')


def _is_too_deep(line: bytes) -> bool:
    """Arrow's parser would overflow its stack, and Python's has a limit that varies."""
    if len(line) <= limits.DEPTH or line.count(b"[") + line.count(b"{") <= limits.DEPTH:
        return False
    marks = np.frombuffer(_STRING.sub(b"", line), np.uint8)
    steps = np.isin(marks, list(b"[{")).astype(np.int64) - np.isin(marks, list(b"]}"))
    return bool(steps.cumsum().max(initial=0) > limits.DEPTH)


def parsed(text: bytes) -> Any:
    """Whole numbers stay text. A `ValueError` names the problem in a few words."""
    try:
        if _is_too_deep(text):
            raise RecursionError
        value = _DECODER.decode(text.decode())
        if b"\\ud" in text or b"\\uD" in text:  # half of a surrogate pair is not text
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(getattr(error, "msg", type(error).__name__)) from error
    return value


class JsonLines(Keyed):
    title = "JSON Lines"

    @staticmethod
    def recognises(file: Candidate) -> bool:
        return bool(re.match(rb'\s*\{\s*["}]', file.head))

    def _leaves(self, block: bytes, line: int) -> Iterable[tuple[Keys, bool]]:
        # Arrow fills a column for each key, which is ruinous if every row has keys of its own.
        first = dict(super()._leaves(block[: 1 << 16], line))
        if len(first) < 500 and not any(map(_is_too_deep, block.splitlines())):
            options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            with contextlib.suppress(pa.ArrowException, UnicodeError):
                schema = pyarrow.json.read_json(pa.BufferReader(block), options).schema
                blank = pa.null(), pa.struct([])
                return [(keys, x.type not in blank) for keys, x in leaves_of_schema(schema)]
        return super()._leaves(block, line)

    def _parse(self, line: bytes) -> Row:
        try:
            if not isinstance(row := parsed(line), dict):
                raise ValueError("another kind of value")
        except ValueError as error:
            raise ValueError(
                f"this is not a JSON object ({error}). Write each row as one object on one line."
            ) from None
        return row
