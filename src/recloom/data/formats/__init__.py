"""The kinds of file. A file's content decides which it is, not its name."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from recloom.data.chunk import Place, Skipped
from recloom.data.formats.delimited import Delimited
from recloom.data.formats.dialect import sniff
from recloom.data.formats.json_lines import JsonLines
from recloom.data.formats.parquet import Parquet
from recloom.data.formats.text import TextFile
from recloom.data.settings import DataSettings
from recloom.errors import UserError


class Format(Protocol):
    names: list[str]

    def read(
        self, positions: Sequence[int], skipped: Skipped
    ) -> Iterator[tuple[list[pa.Array], Place]]:
        """These columns, a stretch of rows at a time."""


def open_format(path: Path, settings: DataSettings, expected: Collection[str]) -> Format:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return Parquet(path)
    text = TextFile(path, settings.encoding, settings.skip_lines)
    head = text.head()
    if re.match(rb"\s*\[\s*\{", head):
        raise UserError(
            f"{path} is one JSON array. Write it as JSON Lines, with an object on each line."
        )
    if re.match(rb'\s*\{\s*["}]', head):
        return JsonLines(text)
    return Delimited(text, sniff(path, head, settings, expected), settings.names)
