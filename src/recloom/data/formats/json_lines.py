"""JSON Lines: an object on each line.

Arrow's reader would round an id of 20 digits, and refuse one that is sometimes a number and
sometimes text. So it only finds the keys, and Python's reads the values.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from recloom.data import limits
from recloom.data.chunk import Place, Skipped
from recloom.data.formats.base import Candidate, Format
from recloom.data.formats.objects import column_of
from recloom.errors import UserError

_DECODER = json.JSONDecoder(parse_int=str)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')


def _is_too_deep(line: bytes) -> bool:
    """Arrow's parser would overflow its stack, and Python's has a limit that varies."""
    if len(line) <= limits.DEPTH or line.count(b"[") + line.count(b"{") <= limits.DEPTH:
        return False
    marks = np.frombuffer(_STRING.sub(b"", line), np.uint8)
    steps = np.isin(marks, list(b"[{")).astype(np.int64) - np.isin(marks, list(b"]}"))
    return bool(steps.cumsum().max(initial=0) > limits.DEPTH)


class JsonLines(Format):
    title = "JSON Lines"

    def __init__(self, file: Candidate) -> None:
        if file.head.lstrip().startswith(b"["):
            raise UserError(
                f"{file.path} is one JSON array. Write it as JSON Lines, with an object on each "
                "line."
            )
        self._text = text = file.text
        keys: dict[str, None] = {}  # a writer may leave a key out of any number of rows
        for block, line in text.blocks():
            keys |= dict.fromkeys(self._keys(block, line))
            if len(keys) > limits.COLUMNS:
                break
        if not keys:
            self._objects(text.head(), text.first_line, Skipped(allowed=False))
        self.names = list(keys)

    @staticmethod
    def recognises(file: Candidate) -> bool:
        return bool(re.match(rb'\s*(\[\s*\{|\{\s*["}])', file.head))

    def _keys(self, block: bytes, line: int) -> list[str]:
        # Arrow fills a column for each key, which is ruinous if every row has keys of its own.
        first, _ = self._objects(block[: 1 << 16], line, Skipped(allowed=True))
        if len({key for row in first for key in row}) < 500 and not any(
            map(_is_too_deep, block.splitlines())
        ):
            options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            try:
                return list(pyarrow.json.read_json(pa.BufferReader(block), options).column_names)
            except (pa.ArrowException, UnicodeError):
                pass
        return [key for row in self._objects(block, line, Skipped(allowed=True))[0] for key in row]

    def read(
        self, positions: Sequence[int], skipped: Skipped
    ) -> Iterator[tuple[list[pa.Array], Place]]:
        keys = [self.names[position] for position in positions]
        for block, line in self._text.blocks():
            rows, lines = self._objects(block, line, skipped)
            yield [column_of([row.get(key) for row in rows]) for key in keys], self._place(lines)

    def _place(self, lines: list[int]) -> Place:
        return lambda row: f"{self._text.path}, line {lines[row]}"

    def _objects(
        self, block: bytes, first: int, skipped: Skipped
    ) -> tuple[list[dict[str, Any]], list[int]]:
        rows, lines = [], []
        for line, text in enumerate(block.splitlines(), first):
            if not text.strip():
                continue
            try:
                if _is_too_deep(text):
                    raise RecursionError
                row, problem = _DECODER.decode(text.decode()), "another kind of value"
                if b"\\ud" in text or b"\\uD" in text:  # half of a surrogate pair is not text
                    json.dumps(row, ensure_ascii=False).encode()
            except RecursionError:
                row, problem = None, "it is nested too deeply"
            except ValueError as error:
                row, problem = None, getattr(error, "msg", type(error).__name__)
            if isinstance(row, dict):
                rows.append(row)
                lines.append(line)
            else:
                skipped.add(
                    f"{self._text.path}, line {line}: this is not a JSON object ({problem}). "
                    "Write each row as one object on one line."
                )
        return rows, lines
