"""Input that is read once, in order, and may still be coming: files, a folder, or a pipe."""

import contextlib
import itertools
import json
import math
import os
import re
import select
import sys
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recloom.data import limits
from recloom.data.chunk import Chunk
from recloom.data.files import File, expand
from recloom.data.formats.base import EmptyFile
from recloom.data.formats.text import BLOCK_BYTES, count_lines, is_plain_text, too_long
from recloom.data.pinning import whole_rows
from recloom.errors import UserError

PIPE, PIPE_NAME = "-", "standard input"

_POLL_SECONDS = 0.05
_REST_SECONDS = 2.0  # A file that cannot be read as it grows is complete once it has so rested.
_STRETCH_BYTES, _MARKED_BYTES, _HEAD_BYTES = 32 << 20, 4096, 1 << 16
_FEWEST_ROWS = 20
_BINARY = (b"PAR1", b"ARROW1", b"ORC", b"PK\3\4", b"\xfd7z", b"\xff\xff\xff\xff")


class Reached(NamedTuple):
    """How far a file has been read, and the checksum of its first bytes."""

    end: int = 0
    lines: int = 0
    mark: int = 0


class Stretch(NamedTuple):
    name: str
    before: Reached
    after: Reached
    first: int  # This is the place in the whole input of its first row.


Found = Iterator[tuple[str, File, Reached]]  # Each is a name, what to read, and where that ends.


def _has_lines(start: bytes) -> bool:
    is_document = re.match(rb"\s*\[\s*\{", start)
    return is_plain_text(start) and not start.startswith(_BINARY) and not is_document


def _whole_rows(text: bytes, is_fresh: bool) -> int:
    """Say where the last whole row ends. While text is fresh, an open quote is taken to go on."""
    end = text.rfind(b"\n") + 1
    if is_fresh and text.count(b'"', 0, end) % 2:
        marks = np.frombuffer(text, np.uint8, end)
        closed = np.flatnonzero((marks == 10) & ((marks == 34).cumsum(dtype=np.uint8) % 2 == 0))
        end = int(closed[-1]) + 1 if len(closed) else 0
    return end


def _mark(file: File, end: int) -> int:
    with file.path.open("rb") as opened:
        return zlib.crc32(opened.read(min(end, _MARKED_BYTES)))


def _part(file: File, before: Reached, after: Reached) -> File:
    return replace(file, start=before.end, lines_before=before.lines, length=after.end, named=False)


class _Files:
    """Files are known by their absolute paths. Any of them may grow, if it is plain text."""

    def __init__(self, given: Sequence[str], follow: bool) -> None:
        self._given, self.goes_on = given, follow

    def _listed(self) -> dict[str, File]:
        try:
            return {str(file.path.absolute()): file for file in expand(self._given)}
        except UserError:
            if self.goes_on and all(Path(x).is_dir() or "*" in x for x in self._given):
                return {}
            raise

    def again(self, stretch: Stretch) -> Found:
        if (file := self._listed().get(stretch.name)) is None:
            raise UserError(
                f"Cannot resume: {stretch.name} was being read. Restore it, or name it."
            )
        _require_same(file, stretch.after)
        yield stretch.name, _part(file, stretch.before, stretch.after), stretch.after

    def new(self, reached: Mapping[str, Reached]) -> Found:
        for name, file in self._listed().items():
            size, before = file.path.stat().st_size, reached.get(name, Reached())
            if size != before.end:
                _require_same(file, before)
            while size != before.end and (after := self._next(file, before, size)) != before:
                yield name, _part(file, before, after), after
                before = after

    def _next(self, file: File, before: Reached, size: int) -> Reached:
        age = time.time() - file.path.stat().st_mtime if isinstance(file.path, Path) else math.inf
        with file.path.open("rb") as opened:
            if not _has_lines(opened.read(_MARKED_BYTES)):
                if before.end:
                    raise UserError(
                        f"{file.path} has grown, but only plain text may. Add new files."
                    )
                is_ready = not self.goes_on or age > _REST_SECONDS
                return Reached(size, 0, _mark(file, size)) if is_ready else before
            opened.seek(before.end)
            text = opened.read(min(size - before.end, _STRETCH_BYTES))
        if before.end + len(text) < size:
            end = _whole_rows(text, True) or _whole_rows(text, False) or text.rfind(b"\r") + 1
        elif self.goes_on:
            end = _whole_rows(text, age < _REST_SECONDS)
        else:
            end = min(whole_rows(file).length or size, size) - before.end
        if not end and len(text) > limits.ROW_BYTES:
            raise too_long(str(file.path))
        lines = before.lines + count_lines(text[:end])
        if self.goes_on and lines < 2:
            return before  # A first line alone does not show whether it is a header.
        return Reached(before.end + end, lines, _mark(file, before.end + end)) if end else before


def _require_same(file: File, reached: Reached) -> None:
    if file.path.stat().st_size < reached.end or _mark(file, reached.end) != reached.mark:
        raise UserError(f"{file.path} has changed, and not only by growing. Restore it.")


class _Pipe:
    """Each block goes in a file of its own, after the first lines, which show how it is written."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.goes_on = folder, True
        self._top, self._rest, self._since = b"", b"", time.monotonic()
        self.kept: list[tuple[str, File, Reached]] | None = []  # These are to be read again.
        self._reached = Reached()

    def again(self, stretch: Stretch) -> Found:
        return iter(())

    def new(self, reached: Mapping[str, Reached]) -> Found:
        while self.goes_on:
            self._fill()
            is_fresh = time.monotonic() - self._since < _REST_SECONDS
            end = _whole_rows(self._rest, is_fresh) if self.goes_on else len(self._rest)
            is_long = not end and len(self._rest) > limits.ROW_BYTES
            if is_long and not (end := _whole_rows(self._rest, False)):
                raise too_long(PIPE_NAME)
            if not end or (self.goes_on and not self._top and self._rest.count(b"\n") < 2):
                return
            block, self._rest = self._rest[:end], self._rest[end:]
            yield self._written(block)

    def _fill(self) -> None:
        """Take what has come, without waiting for more."""
        parts, size, number = [self._rest], 0, sys.stdin.fileno()
        while self.goes_on and size < BLOCK_BYTES and select.select([number], [], [], 0.01)[0]:
            parts.append(piece := os.read(number, BLOCK_BYTES))
            self.goes_on, size, self._since = bool(piece), size + len(piece), time.monotonic()
        self._rest = b"".join(parts)

    def _written(self, block: bytes) -> tuple[str, File, Reached]:
        if not (self._top or _has_lines(block[:_MARKED_BYTES])):
            raise UserError("Standard input must be plain lines. Unpack it first, or name a file.")
        before, number = self._reached, 0 if self.kept is None else len(self.kept) + 1
        (path := self._folder / str(number) / PIPE_NAME).parent.mkdir(exist_ok=True)
        path.write_bytes(self._top + block)
        file = File(path, named=False, start=len(self._top), lines_before=before.lines)
        self._reached = Reached(before.end + len(block), before.lines + count_lines(block))
        self._top = self._top or block[: _whole_rows(block[:_HEAD_BYTES], True) or len(block)]
        if self.kept is not None:
            self.kept.append((PIPE, file, self._reached))
        return PIPE, file, self._reached


class Stream:
    """Its state says how many rows have been used, and where the next one is.

    Args:
        scratch: A folder for a pipe's blocks.
    """

    def __init__(self, given: Sequence[str], follow: bool, scratch: Path) -> None:
        if PIPE in given and len(given) > 1:
            raise UserError("A stream reads standard input or files, not both. Drop one.")
        self.is_pipe = PIPE in given
        self._input = _Pipe(scratch) if self.is_pipe else _Files(given, follow)
        self._done: dict[str, Reached] = {}
        self._begun: deque[Stretch] = deque()
        self._last_end: float = math.inf  # This is known once the last stretch has been read.
        self._used, self._lock, self.is_closed = 0, threading.Lock(), False

    @property
    def goes_on(self) -> bool:
        return self._input.goes_on

    def first_files(self, rows: int, count: Callable[[File], int], patience: float) -> list[File]:
        """Give the first rows without using them up: so many, or fewer if no more come for now."""
        files, found, reached, since = list[File](), 0, dict[str, Reached](), time.monotonic()
        while True:
            for name, file, after in self._input.new(reached):
                reached[name] = after
                with contextlib.suppress(EmptyFile):
                    if own := count(file := replace(file, most_rows=rows - found)):
                        files, found, since = [*files, file], found + own, time.monotonic()
                if found >= rows:
                    return files
            if not self.goes_on or (found >= _FEWEST_ROWS and time.monotonic() - since > patience):
                return files
            time.sleep(_POLL_SECONDS)

    def chunks(self, read: Callable[[File], Iterator[Chunk]]) -> Iterator[Chunk | None]:
        """Give the rows that have not been used, with their numbers, and None while none come."""
        reached, place, begun = dict(self._done), self._used, list(self._begun)
        found: Found = iter(())
        if isinstance(self._input, _Pipe):
            found, self._input.kept = iter(self._input.kept or ()), None
        elif begun:
            found, place = self._input.again(begun[0]), begun[0].first
        used = self._used
        while not self.is_closed:
            for name, file, after in itertools.chain(found, self._input.new(reached)):
                with self._lock:
                    if (
                        own := Stretch(name, reached.get(name, Reached()), after, place)
                    ) not in begun:
                        self._begun.append(own)
                    self._last_end = math.inf
                reached[name] = after
                with contextlib.suppress(EmptyFile):
                    for chunk in read(file):
                        numbers, place = np.arange(place, place + len(chunk)), place + len(chunk)
                        if place > used:
                            yield replace(chunk, numbers=numbers).only(numbers >= used)
                self._last_end = place
            if not self.goes_on:
                return
            yield None
            time.sleep(_POLL_SECONDS)

    def use(self, rows: int) -> None:
        """Note that all rows before this place have been used."""
        self._used = rows
        with self._lock:
            self._retire()

    def _retire(self) -> None:
        """Mark the stretches whose rows are all used, so that a resume can do without them."""
        begun = self._begun
        while begun and (begun[1].first if len(begun) > 1 else self._last_end) <= self._used:
            stretch = begun.popleft()
            self._done[stretch.name] = stretch.after

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            self._retire()
            place = {"done": self._done, "begun": list(self._begun)[:1]}
            # As one text, since there may be very many files.
            return {"used": self._used, "place": json.dumps({} if self.is_pipe else place)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._used, place = state["used"], json.loads(state["place"])
        if not self.is_pipe:
            self._done = {name: Reached(*own) for name, own in place.get("done", {}).items()}
            begun = place.get("begun", ())
            self._begun = deque(Stretch(a, Reached(*b), Reached(*c), d) for a, b, c, d in begun)
