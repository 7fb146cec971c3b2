"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from recloom.data.chunk import Place, Skipped
from recloom.data.formats.base import Candidate, Format
from recloom.errors import UserError

CHUNK_CELLS = 1 << 20


class Parquet(Format):
    title = "Parquet"

    def __init__(self, file: Candidate) -> None:
        self._path = file.path
        with self._opened() as opened:
            self.names = opened.schema_arrow.names

    @staticmethod
    def recognises(file: Candidate) -> bool:
        return file.starts_with(b"PAR1")

    def read(
        self, positions: Sequence[int], skipped: Skipped
    ) -> Iterator[tuple[list[pa.Array], Place]]:
        names, before = [self.names[position] for position in positions], 0
        size = min(1 << 16, max(1, CHUNK_CELLS // len(names)))
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=names):
                yield batch.select(names).columns, self._place(before)
                before += batch.num_rows

    def _place(self, before: int) -> Place:
        return lambda row: f"{self._path}, row {before + row + 1}"

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        # Without these, Arrow would hold whole row groups, and take a path for a URL.
        options = {"pre_buffer": False, "buffer_size": 1 << 16, "page_checksum_verification": True}
        try:
            with self._path.open("rb") as stream, pq.ParquetFile(stream, **options) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{self._path} is a damaged Parquet file ({error}). Write it again."
            ) from None
