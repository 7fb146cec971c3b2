"""CSV, TSV and their kin."""

import itertools
import warnings
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.csv

from recloom.data import limits
from recloom.data.chunk import Place, Skipped
from recloom.data.formats.base import Candidate, Format
from recloom.data.formats.dialect import sniff
from recloom.data.formats.plain import split_plain
from recloom.data.formats.records import Grammar, Record, unquoted
from recloom.data.formats.text import count_lines, too_long
from recloom.errors import UserError


class Delimited(Format):
    title = "CSV and TSV"

    def __init__(self, file: Candidate) -> None:
        text, names = file.text, file.settings.names
        dialect = sniff(file.path, file.head, file.settings, file.expected)
        self._text, self.dialect = text.after(dialect.lines_above), dialect
        self.numbered = dialect.header is None and not names
        self.semicolons, self.decimal = dialect.delimiter == ";", dialect.decimal
        self._grammar = Grammar(dialect.delimiter, dialect.quotes)
        self._warned = False
        self._placeholders = [f"c{position}" for position in range(dialect.width)]
        self.names = dialect.header or list(names) or self._placeholders
        if len(self.names) != dialect.width:
            raise UserError(
                f"{text.path} has {dialect.width} columns, but data.names lists {len(names)}. "
                "Name each column once."
            )

    @staticmethod
    def recognises(file: Candidate) -> bool:
        return True

    def read(
        self, positions: Sequence[int], skipped: Skipped
    ) -> Iterator[tuple[list[pa.Array], Place]]:
        rest, first = b"", 0  # a row whose quotes go on into the next block, and its line
        for block, line in itertools.chain(self._text.blocks(), [(b"", 0)]):
            last, block, line = not block, rest + block, first if rest else line
            if not block:
                break
            if (columns := self._regular(block, positions)) is not None:
                rest, place = b"", self._place(block, line)
            else:
                rows, unfinished = self._irregular(block, line, last, skipped)
                rest = b"" if unfinished is None else block[unfinished.start :]
                first = line + (0 if unfinished is None else unfinished.line)
                cells = [row.cells for row in rows if row.cells is not None]
                columns = [pa.array([x[at] for x in cells], pa.large_string()) for at in positions]
                place = self._place(block, line, [row.line for row in rows])
            if b'"' in block:
                if not self.dialect.quotes:
                    columns = [*map(unquoted, columns)]
                elif count_lines(block) > len(columns[0]):
                    self._warn_of_swallowed_rows(block, line)
            yield columns, place

    def _warn_of_swallowed_rows(self, block: bytes, line: int) -> None:
        """Two stray quotes in one column make valid CSV, with the rows between them as a cell."""
        mark, marks = self.dialect.delimiter.encode(), self.dialect.width - 1

        def like_rows(cell: bytes) -> bool:
            return b"\n" in cell and 2 < cell.count(mark) == marks * cell.count(b"\n")

        if self._warned or not any(map(like_rows, block.split(b'"'))):
            return
        for row in self._grammar.records(block):
            if any(map(like_rows, row.cells or ())):
                self._warned = True
                warnings.warn(
                    f"{self._text.path}, line {line + row.line}: a quoted cell seems to hold "
                    "whole rows. If quotes are plain text here, add --set data.quotes=false.",
                    stacklevel=1,
                )
                return

    def _regular(self, block: bytes, positions: Sequence[int]) -> list[pa.Array] | None:
        # With one column, Arrow would take a line of spaces for a row. It also drops a BOM.
        if self.dialect.width == 1 or block[0] == 0xEF or not self._grammar.is_regular(block):
            return None
        if b"\r" not in block and not (self.dialect.quotes and b'"' in block):
            columns = split_plain(block, self.dialect.delimiter, self.dialect.width, positions)
            if columns is not None:
                return columns
        names = [self._placeholders[position] for position in positions]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, column_names=self._placeholders
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.dialect.delimiter,
                    quote_char=self.dialect.quotes and '"',
                    newlines_in_values=self.dialect.quotes and b'"' in block,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.large_string()),
                    include_columns=names,
                ),
            )
        except pa.ArrowInvalid:
            return None
        return [x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in table.columns]

    def _irregular(
        self, block: bytes, line: int, last: bool, skipped: Skipped
    ) -> tuple[list[Record], Record | None]:
        """The sound rows, and the row that the block does not finish."""
        rows: list[Record] = []
        for row in self._grammar.records(block):
            where = f"{self._text.path}, line {line + row.line}"
            if row.unfinished and not last:
                if len(block) - row.start <= limits.ROW_BYTES:
                    return rows, row
                if not skipped.allowed:
                    raise too_long(where)
            if row.cells is None:
                skipped.add(
                    f"{where}: a quoted cell does not end at a quote. Double any quote inside it "
                    "or, if quotes are plain text in this file, use --set data.quotes=false."
                )
            elif len(row.cells) == self.dialect.width:
                rows.append(row)
            elif any(map(bytes.strip, row.cells)):
                option = "" if self.dialect.quotes else " and --set data.quotes=true"
                skipped.add(
                    f"{where}: expected {self.dialect.width} cells, as in the first row, but found "
                    f"{len(row.cells)}. Mend that line; a cell that holds the delimiter or a line "
                    f"break needs quotes{option}."
                )
        return rows, None

    def _place(self, block: bytes, line: int, lines: list[int] | None = None) -> Place:
        def place(row: int) -> str:
            own = lines or [record.line for record in self._grammar.records(block)]
            return f"{self._text.path}, line {line + own[row]}"

        return place
