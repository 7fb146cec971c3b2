"""What the formats that must be read whole have in common."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from recloom.data import limits
from recloom.data.chunk import Place, Skipped
from recloom.data.formats.base import Candidate, Format
from recloom.errors import UserError


class Whole(Format):
    """A subclass sets `names`, and a column for each."""

    _columns: list[pa.Array]
    _first_row = 1

    def __init__(self, file: Candidate) -> None:
        self._path = file.path

    def _require_room(self, size: int, instead: str) -> None:
        if size > limits.WHOLE_BYTES:
            raise UserError(
                f"{self._path} has more than {limits.WHOLE_BYTES >> 20} MB, which is the limit for "
                f"{self.title}. Write it as {instead}."
            )

    def read(
        self, positions: Sequence[int], skipped: Skipped
    ) -> Iterator[tuple[list[pa.Array], Place]]:
        columns = [self._columns[position] for position in positions]
        yield columns, lambda row: f"{self._path}, row {row + self._first_row}"
