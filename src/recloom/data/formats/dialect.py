"""Working out how a delimited text file is written.

The libraries' sniffers settle on whatever parses, even if that means skipping the first rows of a
damaged file or taking rows for comments.
"""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from recloom._io.remote import Location
from recloom.data.cells.numbers import NUMBER_PATTERN, shown_mark
from recloom.data.cells.text import MISSING_WORDS
from recloom.data.formats.records import Grammar, unquoted, with_one_mark, without_backslashes
from recloom.data.formats.text import count_lines
from recloom.data.names import folded, untyped
from recloom.data.settings import ReadSettings
from recloom.errors import UserError

_DELIMITERS = (",", "\t", ";", "|", "\x01", "::")
_HEAD_ROWS, _TITLE_ROWS = 200, 30
_NUMBERED = re.compile(r"c\d+")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool
    width: int
    lines_above: int  # the first row of data
    header: list[str] | None
    decimal: str  # the mark to assume; empty if that would be a guess


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def sniff(
    path: Location, head: bytes, settings: ReadSettings, expected: Collection[str]
) -> Dialect:
    """`expected` are column names that, found in a row, show it to be the header."""
    candidates: Sequence[str] = (
        _DELIMITERS if settings.delimiter == "auto" else [settings.delimiter]
    )
    if settings.delimiter == "auto" and _may_have_spaces(head, expected):
        candidates = [*candidates, " "]
    candidates = [x for x in candidates if x in _DELIMITERS[:4] or x.encode() in head] or candidates
    quotes = {mark: _has_quotes(head, mark, settings) for mark in candidates}
    tables = {mark: _parse(head, mark, quotes[mark]) for mark in candidates}
    wanted = set() if settings.header is False else set(map(folded, expected))
    headers = {mark: _find_header(rows, wanted) for mark, rows in tables.items()}
    delimiter = max(tables, key=lambda mark: _fit(tables[mark], mark, *headers[mark]))
    (top, matches), rows = headers[delimiter], tables[delimiter] or [_Row(0, [""])]
    titles, first, rest = rows[:top], rows[top], rows[top + 1 :]
    _check_top(path, titles, first, [] if matches else [*tables.values()])
    header = settings.header
    if header == "auto":
        numbered = bool(wanted) and all(map(_NUMBERED.fullmatch, wanted))
        header = bool(matches) or (
            not numbered and _looks_like_names(first.cells, [row.cells for row in rest])
        )
    below = first.line + 1 + sum(count_lines(cell.encode()) for cell in first.cells)
    # Semicolons are what spreadsheets use where the comma is the decimal mark.
    cells = pa.array([cell for row in rest for cell in row.cells], pa.large_string())
    mark = shown_mark(cells)
    return Dialect(
        delimiter,
        quotes[delimiter],
        len(first.cells),
        below if header else first.line,
        first.cells if header else None,
        mark if delimiter == ";" else "" if mark == "," else ".",
    )


def _may_have_spaces(head: bytes, expected: Collection[str]) -> bool:
    """Every line must have equally many, and the first must not be the name of one column."""
    lines = [line for line in head.splitlines()[:_HEAD_ROWS] if line.strip()]
    counts = {re.sub(rb'"[^"]*"', b"", line).count(b" ") for line in lines}
    is_one_name = folded(lines[0].decode()) in map(folded, expected)
    return len(counts) == 1 and 0 not in counts and not is_one_name


def _find_header(rows: list[_Row], wanted: set[str]) -> tuple[int, int]:
    """The row with the most wanted names, and how many it has."""

    def matches(row: _Row) -> int:
        names = {folded(x) for cell in row.cells for x in (cell, untyped(cell))} - {""}
        found = names & wanted
        # In a row of hashes, "c1" is a value.
        if 2 * len(found) < len(names) and any(map(_is_value, row.cells)):
            found = set(itertools.filterfalse(_NUMBERED.fullmatch, found))
        return len(found)

    # pandas gives its index no name, and a row may have a cell such as "click" too.
    scores = [(matches(row), min(row.filled, len(row.cells) - 1)) for row in rows[:_TITLE_ROWS]]
    if not any(count for count, _ in scores):
        return 0, 0
    return scores.index(max(scores)), max(scores)[0]


def _check_top(path: Location, titles: list[_Row], first: _Row, tables: list[list[_Row]]) -> None:
    """Lines above the header are passed over only if they cannot be rows of the table."""
    wider = len(first.cells) == 1 and any(
        2 * sum(len(row.cells) > 1 for row in rows[1:]) > len(rows) - 1 > 0 for rows in tables
    )
    like_rows = any(
        len(row.cells) == len(first.cells)
        and (row.filled >= first.filled or any(map(_is_value, row.cells)))
        for row in titles
    )
    begins = (titles or [first])[0].cells[0][:60]
    if wider or like_rows:
        raise UserError(
            f"{path} begins with {begins!r}, which does not fit the rows below. To pass over the "
            f"lines above the table, add --set data.skip_lines={first.line or 'N'}; or name the "
            "delimiter, with --set data.delimiter=..."
        )
    if titles:
        warnings.warn(f"{path}: passed over the title above the header, {begins!r}.", stacklevel=1)


def _has_quotes(head: bytes, delimiter: str, settings: ReadSettings) -> bool:
    if settings.quotes != "auto":
        return settings.quotes
    if delimiter != "\t":
        return True
    # Most TSV has no quoting, and two stray quotes would swallow all the rows between them.
    tabs = Counter(line.count(b"\t") for line in head.splitlines() if line.strip())
    if len(tabs) < 2 or b'"' not in head:
        return False
    widths = Counter(len(row.cells or ()) for row in Grammar("\t", True).records(head))
    return widths.total() - max(widths.values()) < tabs.total() - max(tabs.values())


def _parse(head: bytes, delimiter: str, quotes: bool) -> list[_Row]:
    rows, grammar, head = [], Grammar(delimiter, quotes), with_one_mark(head, delimiter)
    first = next(grammar.records(without_backslashes(head[: 1 << 16])), None)
    if first and grammar.needs_backslashes(head[: 1 << 16], len(first.cells or ())):
        head = without_backslashes(head)
    for record in itertools.islice(grammar.records(head), _HEAD_ROWS):
        cells = [cell.decode() for cell in record.cells or [b'"']]
        cells = cells if quotes else unquoted(pa.array(cells)).to_pylist()
        rows.append(_Row(record.line, [cell.strip(" \t\xa0\ufeff") for cell in cells]))
    return list(itertools.dropwhile(lambda row: not row.filled, rows))


def _fit(rows: list[_Row], delimiter: str, top: int, matches: int) -> tuple[float, ...]:
    """How well a delimiter explains the head of the file; larger is better."""
    if not (rows := rows[top:]):
        return (0,)
    width = len(rows[0].cells)
    even = sum(len(row.cells) == width for row in rows) / len(rows)
    # Commas and bars also divide lists and decimals within a cell, which tabs never do.
    # An address may have two colons, and any text may have spaces.
    order = {"\x01": 3, "\t": 2, ";": 1, "::": -1, " ": -2}.get(delimiter, 0)
    return matches, width > 1, round(even, 1), order, width


def _is_value(cell: str) -> bool:
    return cell.lower() in ("true", "false", "yes", "no") or bool(
        re.match(NUMBER_PATTERN, cell.replace(",", "."))
    )


def _looks_like_names(first: list[str], rest: list[list[str]]) -> bool:
    if not any(map(_is_value, first)):
        return True
    for position, cell in enumerate(first):
        below = [row[position] for row in rest if len(row) > position and row[position]]
        named = not _is_value(cell) and cell.lower() not in MISSING_WORDS
        # In a column of hashes, a few rows could be all digits by chance.
        if named and not re.search(r"\d", cell) and below and all(map(_is_value, below)):
            return True
    return False
