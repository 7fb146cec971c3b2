"""The grammar of delimited text.

Arrow's parser is fast, but it forgives a stray quote by swallowing the rows that follow, and does
not know line numbers. So it gets only blocks that are known to be regular, and `records` reads the
others. Python's `csv` would refuse spaces after a closing quote, and has a global limit on cells.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.text import content_of
from recloom.data.formats.text import count_lines

STAND_IN = "\x1e"  # This is the record separator, which no text holds.
_INSIDE_QUOTES = rb'(?:[^"]++|"")*+'
_LINE = re.compile(rb"([^\r\n]*+)(?:\r\n?|\n)")


class Record(NamedTuple):
    line: int  # counted from 0
    start: int  # in the text
    cells: list[bytes] | None  # None if a quote is out of place
    unfinished: bool = False  # the text ends within quotes


def with_one_mark(text: bytes, delimiter: str) -> bytes:
    """The parsers take only one character between cells."""
    return text.replace(delimiter.encode(), STAND_IN.encode()) if len(delimiter) > 1 else text


def without_backslashes(text: bytes) -> bytes:
    """Double the quotes that are escaped instead."""
    return re.sub(rb'\\([\\"])', lambda match: b'""' if match[1] == b'"' else b"\\", text)


class Grammar:
    def __init__(self, delimiter: str, quotes: bool) -> None:
        delimiter = STAND_IN if len(delimiter) > 1 else delimiter
        self._delimiter, self._quotes = delimiter.encode(), quotes
        mark = rb"\x%02x" % ord(delimiter)
        pad = b"" if delimiter == " " else b" *+"
        cell = rb'(?:%b"(%b)"%b|(?!%b")([^%b\r\n]*+))' % (pad, _INSIDE_QUOTES, pad, pad, mark)
        self._cell = re.compile(cell + mark)
        self._row = re.compile(rb"((?:%b%b)*%b)(?:\r\n?|\n)" % (cell, mark, cell))
        self._open = re.compile(rb'(?:%b%b)*%b"%b\Z' % (cell, mark, pad, _INSIDE_QUOTES))
        plain = rb'(?:"(?:[^"]|"")*"| *(?:[^ "%b\r\n][^%b\r\n]*)?)' % (mark, mark)
        self._regular = (rb"\A(?:%b[%b\r\n])*\z" % (plain, mark)).decode()

    def is_regular(self, block: bytes) -> bool:
        """Whether each quote that begins a cell has another that ends it, with no padding."""
        if not self._quotes or b'"' not in block:
            return True
        return bool(pc.match_substring_regex(pa.scalar(block), self._regular).as_py())

    def needs_backslashes(self, text: bytes, width: int) -> bool:
        """Say whether the rows are sounder if a backslash escapes a quote."""
        if not self._quotes or b'\\"' not in text:
            return False
        plain, escaped = (
            sum(len(row.cells or ()) == width for row in self.records(own))
            for own in (text, without_backslashes(text))
        )
        return escaped > plain

    def records(self, text: bytes) -> Iterator[Record]:
        """All but blank lines. After a misplaced quote, reading goes on at the next line."""
        start = line = 0
        while first := _LINE.match(text, start):
            end = first.end()
            if not self._quotes or b'"' not in first[1]:
                if first[1].strip() or self._delimiter in first[1].strip(b" "):
                    yield Record(line, start, first[1].split(self._delimiter))
            elif row := self._row.match(text, start):
                cells, end = self._cell.findall(row[1] + self._delimiter), row.end()
                yield Record(line, start, [b or a.replace(b'""', b'"') for a, b in cells])
            else:
                yield Record(line, start, None, bool(self._open.match(text, start)))
            start, line = end, line + (1 if end == first.end() else count_lines(text[start:end]))


def unquoted(cells: pa.Array) -> pa.Array:
    """Undo the quoting of whole cells, in a file that was divided without regard to quotes."""
    if b'"' not in content_of(cells.cast(pa.large_string())):
        return cells
    trimmed = pc.ascii_trim(cells, " ")
    inner = pc.replace_substring(pc.utf8_slice_codeunits(trimmed, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(trimmed, '^"([^"]|"")*"$'), inner, cells)
