"""ORC files."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from recloom.data.formats.base import Candidate
from recloom.data.formats.columnar import Columnar


class Orc(Columnar):
    title = "ORC"

    @staticmethod
    def recognises(file: Candidate) -> bool:
        """A header may begin with these three letters too, but it has no control characters."""
        return file.starts_with(b"ORC") and min(file.first_bytes) < ord("\t")

    def _schema(self) -> pa.Schema:
        with self._stream() as stream:
            return _reader(stream).schema

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with self._stream() as stream:
            reader = _reader(stream)
            for stripe in range(reader.nstripes):
                yield reader.read_stripe(stripe, names)


def _reader(stream: IO[bytes]) -> Any:
    from pyarrow import orc  # Few jobs need it.

    return orc.ORCFile(stream)
