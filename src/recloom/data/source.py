"""One file of any format, as a stream of chunks."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from recloom.data import limits
from recloom.data.chunk import Chunk, Skipped
from recloom.data.files import File, expand
from recloom.data.formats.base import Candidate
from recloom.data.formats.catalog import open_format
from recloom.data.names import folded, respelt
from recloom.data.settings import ReadSettings
from recloom.errors import UserError, suggest


class Source:
    """Text cells are never given a type here, so an id keeps its exact spelling.

    Args:
        expected: Column names that the caller is looking for. They help to find the header, and
            its names take their spelling.
    """

    def __init__(self, file: File, settings: ReadSettings, expected: Collection[str]) -> None:
        self.file, self.path = file, file.path
        self._format = open_format(Candidate(self.path, settings, expected, file.length))
        names = [name.strip() for name in self._format.names]
        if len(names) > limits.COLUMNS:
            raise UserError(
                f"{self.path} has {len(names):,} columns, and the limit is {limits.COLUMNS:,}. "
                "Check its line breaks, or put the ids of many 0/1 columns in one list column."
            )
        self.numbered, self.semicolons = self._format.numbered, self._format.semicolons
        self.decimal = self._format.decimal
        stored = set(map(folded, names))
        self._constants = {k: x for k, x in file.partitions.items() if folded(k) not in stored}
        filled = [name or f"c{position}" for position, name in enumerate(names)]
        self.columns = respelt([*filled, *self._constants], expected)
        if twins := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise UserError(
                f"{self.path} has several columns named {twins[0]!r}. Rename them or, if the first "
                "line is data, use --set data.header=false."
            )
        # What pandas writes when it is not told to leave out its index.
        self.index_columns = [
            self.columns[position]
            for position, name in enumerate(names)
            if re.fullmatch(r"__index_level_\d+__|Unnamed: 0", name) or (position, name) == (0, "")
        ]

    def require(self, names: Iterable[str], purpose: str) -> None:
        present = set(self.columns)
        for name in names:
            if name not in present:
                numbered = (
                    " It has no header, so its columns are numbered; to name them, add "
                    """--set 'data.names=["first", "second", ...]'."""
                )
                raise UserError(
                    f"{self.path} has no column {name!r} {purpose}.{numbered * self.numbered} "
                    + suggest(name, self.columns)
                )

    def require_same_width(self, columns: Sequence[str], numbered: bool) -> None:
        """Numbered columns mean the same in two files only if there are equally many."""
        if self.numbered and numbered and len(self.columns) != len(columns):
            raise UserError(
                f"{self.path} has no header and {len(self.columns)} columns, but the training "
                f"data has {len(columns)}. Give it the same columns, or name its own as they were "
                """numbered in training, as in --set 'data.names=["c1", "c2", ...]'."""
            )

    def chunks(self, names: Sequence[str], skipped: Skipped) -> Iterator[Chunk]:
        """The named columns of every row, in order."""
        width, empty = len(self._format.names), True
        positions = {name: position for position, name in enumerate(self.columns)}
        stored = [positions[name] for name in names if positions[name] < width] or [0]
        constants = dict(enumerate(self._constants.values(), width))
        for arrays, place in self._format.read(stored, skipped):
            if count := len(arrays[0]):
                columns = dict(zip(stored, arrays, strict=True))
                columns |= {at: pa.repeat(value, count) for at, value in constants.items()}
                batch = pa.record_batch({name: columns[positions[name]] for name in names})
                empty = False
                yield Chunk(batch, place, self.decimal)
        if empty and self.file.named:
            why = f"Every one was skipped. {skipped.first}" if skipped.rows else "Give it some."
            raise UserError(f"{self.path} has column names but no rows. {why}")


def open_sources(
    given: Iterable[str | Path], settings: ReadSettings, expected: Collection[str]
) -> list[Source]:
    return sources_of(expand(given), settings, expected)


def sources_of(
    files: Iterable[File], settings: ReadSettings, expected: Collection[str]
) -> list[Source]:
    """The first file's names are expected of the others."""
    sources: list[Source] = []
    for file in files:
        known = [*expected, *(sources[0].columns if sources else ())]
        sources.append(Source(file, settings, known))
    return sources
