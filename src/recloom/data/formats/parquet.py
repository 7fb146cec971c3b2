"""Parquet files."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recloom.data import limits
from recloom.data.formats.base import Candidate
from recloom.data.formats.columnar import CHUNK_CELLS, CHUNK_ROWS, Columnar
from recloom.data.names import setting
from recloom.errors import UserError

# A file can be thousands of times smaller than its rows, so these two count what is unpacked.
CHUNK_BYTES, _VALUE_BYTES = 64 << 20, 16
_PROBED_ROWS = 64
# Shorter lists can be read, and are then refused or skipped row by row.
_HOPELESS_LIST = 10 * limits.LIST_IDS


class Parquet(Columnar):
    title = "Parquet"
    _groups: list[int] | None = None  # These are the row groups of a portion.

    @staticmethod
    def recognises(file: Candidate) -> bool:
        return file.starts_with(b"PAR1")

    def _schema(self) -> pa.Schema:
        with self._opened() as file:
            return file.schema_arrow

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        fitting = min(CHUNK_ROWS, CHUNK_CELLS // len(names), CHUNK_BYTES / self._row_bytes(names))
        with self._opened() as file:
            if self._groups != []:
                yield from file.iter_batches(max(1, int(fitting)), self._groups, names)

    def portion(self, start: float, end: float) -> Self:
        with self._opened() as file:
            sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        middles = (np.cumsum(sizes) - np.divide(sizes, 2) - 0.25) / max(sum(sizes), 1)
        first, last = middles.clip(0).searchsorted([start, end])
        part = copy.copy(self)
        part._groups, part._first_row = list(range(first, last)), sum(sizes[:first])
        return part

    def _row_bytes(self, names: Sequence[str]) -> float:
        """Estimate an unpacked row's size, in the row group in which it is largest."""
        with self._opened() as file:
            metadata, paths = file.metadata, file.reader.column_paths
        wanted = set(names)
        leaves = [leaf for leaf, path in enumerate(paths) if path[0] in wanted]
        largest = 1.0
        for number in range(metadata.num_row_groups) if self._groups is None else self._groups:
            group, total = metadata.row_group(number), 0.0
            for leaf in leaves if group.num_rows else ():
                column = group.column(leaf)
                values = column.num_values / group.num_rows
                if values > _HOPELESS_LIST:
                    name = paths[leaf][0]
                    raise UserError(
                        f"{self._path}: column {name!r} has lists of {values:,.0f} ids, and the "
                        f"limit is {limits.LIST_IDS:,}. Keep their latest ones, or train with "
                        f"{setting(name, 'ignored')}."
                    )
                stored = column.total_uncompressed_size
                total += stored / group.num_rows + values * _VALUE_BYTES
                # Text that is stored once, in a dictionary, is repeated in each row that has it.
                repeated = column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page
                if repeated and stored * column.num_values > CHUNK_BYTES / len(leaves):
                    total += values * self._longest_entry(metadata, number, leaf)
                elif "DELTA_BYTE_ARRAY" in column.encodings:
                    # A cell may repeat all of the one before it, so only a look can tell.
                    total += self._first_row_bytes(metadata, number, leaf)
            largest = max(largest, total)
        return largest

    def _longest_entry(self, metadata: pq.FileMetaData, group: int, leaf: int) -> int:
        """A single row, read as a dictionary, brings all of the dictionary with it."""
        with self._opened(metadata=metadata, read_dictionary=[leaf]) as file:
            batches = file.reader.iter_batches(1, [group], [leaf], use_threads=False)
            values = next(batches).column(0)
        while not isinstance(values, pa.DictionaryArray):
            if not hasattr(values, "values"):  # No role reads such a type.
                return 0
            values = values.values
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)

    def _first_row_bytes(self, metadata: pq.FileMetaData, group: int, leaf: int) -> float:
        with self._opened(metadata=metadata) as file:
            batch = next(file.reader.iter_batches(_PROBED_ROWS, [group], [leaf], use_threads=False))
        return float(batch.nbytes / batch.num_rows)

    @contextmanager
    def _opened(self, **more: Any) -> Iterator[pq.ParquetFile]:
        # Without these, Arrow would hold whole row groups, and take a path for a URL.
        options = {"pre_buffer": False, "buffer_size": 1 << 16, "page_checksum_verification": True}
        with self._stream() as stream, pq.ParquetFile(stream, **options, **more) as file:
            yield file
