"""Streaming a CSV, TSV or Parquet file as Arrow batches."""

import glob
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from recloom.data.cells import Chunk
from recloom.data.dialect import Dialect, damaged_gzip, sniff, unquoted
from recloom.data.settings import DataSettings
from recloom.errors import UserError, suggest

CHUNK_ROWS = 1 << 16


class Source:
    """One file. Text cells are never given a type here, so an id keeps its exact spelling.

    Args:
        expected: Column names that the caller is looking for; they help to recognise a header.
    """

    def __init__(self, path: Path, settings: DataSettings, expected: Collection[str]) -> None:
        if not path.is_file():
            raise _not_a_file(path)
        self.path = path
        self.dialect: Dialect | None = None
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet:
            try:
                self._stored_names: list[str] = pq.read_schema(path).names
            except (pa.ArrowException, OSError) as error:
                raise self._damaged_parquet(error) from None
            names = self._stored_names
        else:
            self.dialect = sniff(path, settings, expected)
            self._stored_names = [f"c{position}" for position in range(self.dialect.width)]
            names = self.dialect.header or self._stored_names
        self.columns = [name or f"c{position}" for position, name in enumerate(names)]
        if twins := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise UserError(
                f"{path} has several columns named {twins[0]!r}. Rename them or, if the first line "
                "is data, use --set data.header=false."
            )
        # What pandas writes when it is not told to leave out its index.
        self.index_columns = [
            self.columns[position]
            for position, name in enumerate(names)
            if re.fullmatch(r"__index_level_\d+__|Unnamed: 0", name) or (position, name) == (0, "")
        ]
        self._gzip_checked = False

    @property
    def headerless(self) -> bool:
        return self.dialect is not None and self.dialect.header is None

    def require(self, names: Iterable[str], purpose: str) -> None:
        for name in names:
            if name not in self.columns:
                header = " It has no header, so its columns are numbered." * self.headerless
                raise UserError(
                    f"{self.path} has no column {name!r} {purpose}.{header} "
                    + suggest(name, self.columns)
                )

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """The named columns of every row, in order."""
        stored = [self._stored_names[self.columns.index(name)] for name in names]
        read = self._parquet(stored) if self.dialect is None else self._text(self.dialect, stored)
        rows = 0
        for batch in read:
            if batch.num_rows:
                yield Chunk(self.path, rows, batch.rename_columns(list(names)))
                rows += batch.num_rows
        if not rows:
            raise UserError(f"{self.path} has column names but no rows. Give a file with data.")

    def _parquet(self, stored: list[str]) -> Iterator[pa.RecordBatch]:
        try:
            with pq.ParquetFile(self.path) as file:
                for batch in file.iter_batches(CHUNK_ROWS, columns=stored):
                    yield batch.select(stored)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged_parquet(error) from None

    def _damaged_parquet(self, error: Exception) -> UserError:
        return UserError(f"{self.path} is a damaged Parquet file ({error}). Write it again.")

    def _text(self, dialect: Dialect, stored: list[str]) -> Iterator[pa.RecordBatch]:
        if dialect.gzipped and not self._gzip_checked:
            _check_gzip(self.path)
            self._gzip_checked = True
        options: dict[str, Any] = {
            "auto_detect": False,
            "hive_partitioning": False,
            "columns": dict.fromkeys(self._stored_names, "VARCHAR"),
            "delimiter": dialect.delimiter,
            "quotechar": '"' if dialect.quotes else "",
            "escapechar": '"' if dialect.quotes else "",
            "header": dialect.header is not None,
            "skiprows": dialect.blank_lines,
            "compression": "gzip" if dialect.gzipped else "none",
        }
        offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        try:
            with duckdb.connect(config={**offline}) as connection:
                connection.execute("SET enable_progress_bar = false")
                # The path is neither a pattern nor a URL, and only generated names reach the SQL.
                rows = connection.read_csv(glob.escape(str(self.path.resolve())), **options)
                for batch in rows.select(*stored).to_arrow_reader(CHUNK_ROWS):
                    columns = batch.columns if dialect.quotes else map(unquoted, batch.columns)
                    yield pa.record_batch(list(columns), names=stored)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise _malformed(self.path, dialect, str(error)) from None


def _not_a_file(path: Path) -> UserError:
    if path.is_dir():
        return UserError(f"{path} is a folder. Name the files in it, as in {path / '*.csv'}.")
    if path.exists():
        return UserError(f"{path} is a pipe or a device. Save it to a file, which can be reread.")
    return UserError(f"{path} does not exist. Check the path.")


def _check_gzip(path: Path) -> None:
    # DuckDB does not verify the checksum, so it can read a damaged file to a quiet end.
    try:
        with gzip.open(path) as stream:
            while stream.read(1 << 22):
                pass
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged_gzip(path, error) from None


def _malformed(path: Path, dialect: Dialect, message: str) -> UserError:
    """DuckDB's report, without its advice about options that Recloom's users cannot set."""
    line = re.search(r"Error on Line: (\d+)", message)
    where = f"{path}, line {line[1]}" if line else str(path)
    if cells := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
        amount = "more" if int(cells[2]) > int(cells[1]) else cells[2]
        fix = "needs quotes" if dialect.quotes else "needs quotes and --set data.quotes=true"
        return UserError(
            f"{where}: expected {cells[1]} cells, as in the first line, but found {amount}. "
            f"Mend or remove that line; a cell that holds the delimiter or a line break {fix}."
        )
    causes = {
        "unterminated quote": (
            "a quoted cell does not end at a quote. Double any quote inside it or, if quotes are "
            "plain text in this file, use --set data.quotes=false"
        ),
        "Invalid unicode": "this is not UTF-8. Save the file as UTF-8",
        "Maximum line size": "the line is longer than 2 MB. Look for a quote that is never closed",
        "invalid state": "the line endings are mixed, or a quote is out of place. Mend that",
    }
    cause = next((text for sign, text in causes.items() if sign in message), None)
    return UserError(f"{where}: {cause or message.splitlines()[0]}.")
