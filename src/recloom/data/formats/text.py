"""A text file of any compression and encoding, as blocks of whole lines in UTF-8."""

import codecs
import contextlib
import io
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from recloom._io.files import is_systems_fault
from recloom.data import limits
from recloom.errors import UserError

BLOCK_BYTES = 4 << 20
_HEAD_BYTES = 1 << 20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_MARKS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def is_plain_text(start: bytes) -> bool:
    """Say whether a file that starts so has a line break wherever it has that byte."""
    return b"\0" not in start and not start.startswith((*_COMPRESSIONS, *_MARKS))


class _Prefix(io.RawIOBase):
    """Reads only the first bytes of a file."""

    def __init__(self, file: BinaryIO, length: int) -> None:
        self._file, self._left = file, length

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        piece = self._file.read(self._left if size < 0 else min(size, self._left))
        self._left -= len(piece)
        return piece


class TextFile:
    def __init__(self, path: Path, encoding: str, skip_lines: int, length: int | None) -> None:
        self.path, self._encoding, self._skip_lines = path, encoding, skip_lines
        self._length = length
        self._warned = False

    @property
    def first_line(self) -> int:
        return self._skip_lines + 1

    def after(self, lines: int) -> "TextFile":
        """The same file, without so many more of its first lines."""
        rest = TextFile(self.path, self._encoding, self._skip_lines + lines, self._length)
        rest._warned = self._warned
        return rest

    def head(self) -> bytes:
        """The first lines, enough to tell how the file is written."""
        head = b""
        with contextlib.closing(self.blocks(_HEAD_BYTES)) as blocks:
            for block, _ in blocks:
                if len(head := head + block) > _HEAD_BYTES // 2:
                    break
        if not head.strip():
            raise UserError(f"{self.path} is empty. Give a file with rows of data.")
        return head

    def blocks(self, size: int = 0) -> Generator[tuple[bytes, int], None, None]:
        """Each block, which ends with a line break, and the number of its first line."""
        line, windows = 1, None
        for block in self._whole_lines(self._transcoded(self._bytes(size or BLOCK_BYTES))):
            if line == 1:
                block = block.removeprefix(codecs.BOM_UTF8)
            if not block.isascii():
                block, windows = self._as_utf8(block, line, windows)
            count = count_lines(block)
            if (surplus := min(self.first_line - line, count)) > 0:
                block = b"".join(block.splitlines(keepends=True)[surplus:])
            if block:
                yield block, max(line, self.first_line)
            line += count

    def _bytes(self, size: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            start = file.peek(4)
            codec = next((x for magic, x in _COMPRESSIONS.items() if start.startswith(magic)), None)
            stream = file if self._length is None else _Prefix(file, self._length)
            stream = stream if codec is None else pa.CompressedInputStream(stream, codec)
            try:
                while piece := stream.read(size):
                    yield piece
            except (pa.ArrowException, OSError) as error:
                if codec is None or is_systems_fault(error):
                    raise
                raise UserError(
                    f"{self.path} is a damaged or incomplete {codec} file ({error}). Fetch it "
                    "again."
                ) from None

    def _transcoded(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Where the encoding is given or marked. A line break there may be any bytes."""
        piece = next(pieces, b"")
        marked = next((x for mark, x in _MARKS.items() if piece.startswith(mark)), self._encoding)
        if marked == "auto":
            if piece.count(b"\0", 0, 4096) > min(len(piece), 4096) // 500 + 1:
                raise UserError(
                    f"{self.path} is not text. Recloom reads CSV, TSV and JSON Lines (plain, gzip "
                    "or zstd) and Parquet. If it is UTF-16, add --set data.encoding=utf-16-le."
                )
            yield piece
            yield from pieces
            return
        decoder, line = codecs.getincrementaldecoder(marked)(), 1
        while True:
            try:
                text = decoder.decode(piece, final=not piece).encode()
            except UnicodeError as error:
                good = piece[: getattr(error, "start", 0)].decode(marked, "replace")
                raise self._undecodable(line + good.count("\n"), marked) from None
            line += text.count(b"\n")
            yield text
            if not piece:
                return
            piece = next(pieces, b"")

    def _whole_lines(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        rest = b""
        for piece in pieces:
            # A last carriage return may be half of a line break.
            end = piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1
            if end:
                yield rest + memoryview(piece)[:end]
            rest = piece[end:] if end else rest + piece
            if len(rest) > limits.ROW_BYTES:
                raise too_long(str(self.path))
        if rest:
            yield rest + b"\n"

    def _as_utf8(self, block: bytes, line: int, windows: bool | None) -> tuple[bytes, bool]:
        """The first block with more than ASCII decides whether the file is Windows-1252."""
        try:
            block.decode()
        except UnicodeDecodeError as error:
            line += count_lines(block[: error.start])
            if windows is False or (windows is None and not _has_no_utf8(block)):
                raise self._undecodable(line, "UTF-8, as other lines are") from None
            try:
                block = block.decode("cp1252").encode()
            except UnicodeDecodeError:
                raise self._undecodable(line, "UTF-8") from None
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{self.path} is not UTF-8, so it is read as Windows-1252. If that is wrong, "
                    "add --set data.encoding=NAME.",
                    stacklevel=1,
                )
            return block, True
        if windows:
            raise self._undecodable(line, "Windows-1252 from here on, as earlier lines are")
        return block, False

    def _undecodable(self, line: int, encoding: str) -> UserError:
        return UserError(
            f"{self.path}, line {line}: this is not {encoding}. Save the file as UTF-8, or name "
            "its encoding, as in --set data.encoding=cp1252."
        )


def _has_no_utf8(block: bytes) -> bool:
    return block.decode(errors="ignore").isascii()


def count_lines(text: bytes) -> int:
    returns = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))) + returns


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: a row is longer than the limit of {limits.ROW_BYTES >> 20} MB. Check the line "
        "breaks, and look for a quote that is never closed."
    )
