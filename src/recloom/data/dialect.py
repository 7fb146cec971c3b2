"""Working out how a delimited text file is written.

DuckDB's own sniffer is not used because it settles on whatever parses, even if that means
skipping the first rows of a damaged file or taking rows for comments.
"""

import codecs
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells import MISSING_WORDS, NUMBER_PATTERN
from recloom.data.settings import DataSettings
from recloom.errors import UserError

_DELIMITERS = ",\t;|"
_HEAD_BYTES = 1 << 20
_HEAD_ROWS = 200


@dataclass(frozen=True)
class Dialect:
    gzipped: bool
    delimiter: str
    quotes: bool
    width: int
    blank_lines: int  # before the first row
    header: list[str] | None


def sniff(path: Path, settings: DataSettings, expected: Collection[str]) -> Dialect:
    """`expected` are column names that, found in the first row, show it to be a header."""
    text, gzipped = _head(path)
    lines = io.StringIO(text, newline="").readlines()
    blank_lines = sum(1 for _ in itertools.takewhile(str.isspace, lines))
    if blank_lines == len(lines):
        raise UserError(f"{path} is empty. Give a file with rows of data.")
    if re.match(r'\s*(\{\s*"|\[\s*\{)', text):
        raise UserError(f"{path} looks like JSON. Convert it to CSV, TSV or Parquet.")
    candidates = _DELIMITERS if settings.delimiter == "auto" else settings.delimiter
    lines = lines[blank_lines:]
    quotes = {mark: _has_quotes(lines, mark, settings) for mark in candidates}
    tables = {mark: _parse(lines, mark, quotes[mark]) for mark in candidates}
    delimiter = max(tables, key=lambda mark: _fit(tables[mark], mark, expected))
    first, *rest = tables[delimiter] or [[""]]
    named = bool(set(first) & set(expected))
    if not named and settings.header is not False:
        _refuse_title_rows(path, first, tables.values(), expected)
    header = settings.header
    if header == "auto":
        header = named or _looks_like_names(first, rest)
    names = first if header else None
    return Dialect(gzipped, delimiter, quotes[delimiter], len(first), blank_lines, names)


def _refuse_title_rows(
    path: Path, first: list[str], tables: Collection[list[list[str]]], expected: Collection[str]
) -> None:
    below = [row for rows in tables for row in rows[1:10]]
    wider = len(first) == 1 and any(len(row) > 1 for row in below)
    if wider or (expected and any(set(expected) <= set(row) for row in below)):
        raise UserError(
            f"{path} begins with {first[0][:60]!r}, which does not fit the rows below. "
            "Remove any lines above the header, or use --set data.delimiter=..."
        )


def _head(path: Path) -> tuple[str, bool]:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    try:
        with (gzip.open if gzipped else open)(path, "rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged_gzip(path, error) from None
    advice = "Recloom reads Parquet, and CSV or TSV in UTF-8, plain or gzipped"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path} is UTF-16 text. Save it as UTF-8.")
    if b"\0" in head[:4096]:
        raise UserError(f"{path} is not text. {advice}.")
    try:
        return codecs.getincrementaldecoder("utf-8-sig")().decode(head), gzipped
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. {advice}.") from None


def damaged_gzip(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is a damaged or incomplete gzip file ({error}). Fetch it again.")


def _has_quotes(lines: list[str], delimiter: str, settings: DataSettings) -> bool:
    if settings.quotes != "auto":
        return settings.quotes
    # Most TSV has no quoting, and two stray quotes would swallow all the rows between them.
    # The last line of the head may be cut short.
    return (
        delimiter != "\t"
        or len({line.count("\t") for line in lines[:-1] if line.strip("\r\n")}) > 1
    )


def _parse(lines: list[str], delimiter: str, quotes: bool) -> list[list[str]]:
    rows: list[list[str]] = []
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    )
    try:
        for row in itertools.islice(filter(None, reader), _HEAD_ROWS):
            cells = row if quotes else unquoted(pa.array(row)).to_pylist()
            rows.append([cell.strip() for cell in cells])
    except csv.Error:  # an overlong cell; the rows so far will do, and DuckDB judges the rest
        pass
    return rows


def unquoted(cells: pa.Array) -> pa.Array:
    """Undo the quoting of whole cells, in a file that was divided without regard to quotes."""
    if b'"' not in bytes(cells.buffers()[2] or b""):
        return cells
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, '^"([^"]|"")*"$'), inner, cells)


def _fit(rows: list[list[str]], delimiter: str, expected: Collection[str]) -> tuple[float, ...]:
    """How well a delimiter explains the head of the file; larger is better."""
    if not rows:
        return (0,)
    width = len(rows[0])
    even = sum(len(row) == width for row in rows) / len(rows)
    # Commas and bars also divide lists and decimals within a cell, which tabs never do.
    return len(set(rows[0]) & set(expected)), width > 1, round(even, 1), delimiter == "\t", width


def _looks_like_names(first: list[str], rest: list[list[str]]) -> bool:
    def is_value(cell: str) -> bool:
        return cell.lower() in ("true", "false", "yes", "no") or bool(
            re.match(NUMBER_PATTERN, cell.replace(",", "."))
        )

    if not any(map(is_value, first)):
        return True
    for position, cell in enumerate(first):
        below = [row[position] for row in rest if len(row) > position and row[position]]
        named = not is_value(cell) and cell.lower() not in MISSING_WORDS
        # In a column of hashes, a few rows could be all digits by chance.
        if named and not re.search(r"\d", cell) and below and all(map(is_value, below)):
            return True
    return False
