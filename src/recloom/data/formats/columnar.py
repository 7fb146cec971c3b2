"""What the formats that store Arrow's types have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from recloom._io.files import is_systems_fault
from recloom.data.chunk import Place, Skipped
from recloom.data.formats.base import Candidate, Declared, Format
from recloom.data.formats.nesting import column_at, columns_among, leaves_of_schema
from recloom.errors import UserError

CHUNK_ROWS, CHUNK_CELLS = 1 << 16, 1 << 20
UNTYPED = {b"recloom": b"untyped"}  # Such a field is text only because its cells differ in type.


class Columnar(Format):
    _first_row = 0

    def __init__(self, file: Candidate) -> None:
        self._path = file.path
        schema = self._schema()
        fields = dict(leaves_of_schema(schema))
        columns = columns_among(fields, file.expected)
        self.names, self._keys = list(columns), list(columns.values())
        if len(set(schema.names)) < len(schema):
            self.names = schema.names  # They are refused by name.
        described = (schema.pandas_metadata or {}).get("columns", ())
        categories = {
            x.get("field_name") for x in described if x.get("pandas_type") == "categorical"
        }
        # In a file of nothing but text, the type says nothing.
        is_typed = any(pa.types.is_integer(x.type) or pa.types.is_floating(x.type) for x in schema)
        declared: dict[int, Declared] = {}
        for place, field in enumerate(map(fields.get, self._keys)):
            if field is None or field.metadata == UNTYPED:
                continue
            if pa.types.is_dictionary(field.type) or self.names[place] in categories:
                declared[place] = "category"
            elif is_typed and field.type in (pa.string(), pa.large_string(), pa.string_view()):
                declared[place] = "text"
        self.declared = declared

    @abstractmethod
    def _schema(self) -> pa.Schema: ...

    @abstractmethod
    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """Give the rows, with at least these of the schema's own columns."""

    def read(
        self, positions: Sequence[int], skipped: Skipped
    ) -> Iterator[tuple[list[pa.Array], Place]]:
        wanted, before = [self._keys[position] for position in positions], self._first_row
        size = max(1, min(CHUNK_ROWS, CHUNK_CELLS // len(wanted)))
        for batch in self._batches(list(dict.fromkeys(keys[0] for keys in wanted))):
            for part in (batch.slice(first, size) for first in range(0, len(batch), size)):
                yield [column_at(part, keys) for keys in wanted], self._place(before)
                before += len(part)

    def _place(self, before: int) -> Place:
        return lambda row: f"{self._path}, row {before + row + 1}"

    @contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        try:
            with self._path.open("rb") as stream:
                yield stream
        except (pa.ArrowException, OSError) as error:
            if is_systems_fault(error):
                raise
            raise UserError(
                f"{self._path} is a damaged {self.title} file ({error}). Write it again."
            ) from None
