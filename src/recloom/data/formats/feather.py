"""Feather, which is Arrow's own file, and Arrow's stream."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from recloom.data.formats.base import Candidate
from recloom.data.formats.columnar import Columnar

_FILE, _STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


class Feather(Columnar):
    title = "Feather"

    @staticmethod
    def recognises(file: Candidate) -> bool:
        return file.starts_with(_FILE, _STREAM)

    def _schema(self) -> pa.Schema:
        with self._stream() as stream:
            return _reader(stream).schema

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with self._stream() as stream:
            batches = reader = _reader(stream)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                # Arrow takes the offsets of such a file on trust, and so do Recloom's loops.
                (own := batch.select(names)).validate(full=True)
                yield own


def _reader(stream: IO[bytes]) -> Any:
    is_file = stream.read(len(_FILE)) == _FILE
    stream.seek(0)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream)
