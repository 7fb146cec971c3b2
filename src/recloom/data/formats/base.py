"""What a reader of one kind of file must do."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from recloom.data.chunk import Place, Skipped
from recloom.data.formats.text import TextFile
from recloom.data.settings import ReadSettings


@dataclass
class Candidate:
    """A file whose format is not known yet. Each format in turn looks at it.

    Attributes:
        expected: The column names that the caller is looking for, which help to find a header.
        length: How much of a file that may be growing is to be read.
    """

    path: Path
    settings: ReadSettings
    expected: Collection[str]
    length: int | None = None

    def starts_with(self, magic: bytes) -> bool:
        with self.path.open("rb") as file:
            return file.read(len(magic)) == magic

    @cached_property
    def text(self) -> TextFile:
        return TextFile(self.path, self.settings.encoding, self.settings.skip_lines, self.length)

    @cached_property
    def head(self) -> bytes:
        """The first lines, as UTF-8. It is an error to ask for these of a file that is not text."""
        return self.text.head()


class Format(ABC):
    """An open file of one format.

    Attributes:
        names: The columns, in the file's order.
        numbered: Whether the file has no names, so that `names` are c0, c1, and so on.
        semicolons: Whether semicolons divide the cells, as they do beside decimal commas.
        decimal: The decimal mark of the file's numbers, or nothing if that would be a guess.
    """

    title: ClassVar[str]
    names: list[str]
    numbered = False
    semicolons = False
    decimal = "."

    @abstractmethod
    def __init__(self, file: Candidate) -> None: ...

    @staticmethod
    @abstractmethod
    def recognises(file: Candidate) -> bool:
        """Decide by the file's content, and never by its name."""

    @abstractmethod
    def read(
        self, positions: Sequence[int], skipped: Skipped
    ) -> Iterator[tuple[list[pa.Array], Place]]:
        """Give these columns a stretch of rows at a time, and report bad rows to `skipped`."""
