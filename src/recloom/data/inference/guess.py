"""What the guesses of each role have in common."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.text import matches
from recloom.data.settings import Column, Role


class Guess(NamedTuple):
    column: Column
    reason: str


def guess(role: Role, reason: str, **options: str) -> Guess:
    return Guess(Column.model_validate({"role": role, **options}), reason)


def share(text: pa.Array, pattern: str) -> float:
    return float(matches(text, pattern).mean()) if len(text) else 0.0


def distinct(text: pa.Array) -> int:
    return int(pc.count_distinct(text).as_py())


def holds(name: str, text: pa.Array, pattern: str) -> str:
    """The start of a message on a column that the user must settle."""
    example = text.filter(matches(text, pattern))[0].as_py()
    return f"Column {name!r} holds values such as {example!r}"
