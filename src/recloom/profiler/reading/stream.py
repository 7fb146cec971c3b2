"""Reading a trace an event at a time.

The standard decoder does the parsing, a value at a time. Streaming parsers are stricter than
Kineto's writer, which lets control characters, NaN and broken UTF-8 through.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recloom.errors import UserError
from recloom.profiler.reading.unescaped import decode_unescaped

_CHUNK = 1 << 16
_LARGEST_VALUE = 1 << 26  # characters; far above any real event or header
_LONGEST_RAW = 1 << 14  # This is how far an event may go on after an unescaped character.
_SPACE = re.compile(r"\s*")
_COMMA = re.compile(r"\s*,\s*(?=\{)")
_EXPECTED = "Give a JSON trace from recloom.profiler or torch.profiler, gzipped or not."


class TraceStream:
    """Iterate it once for the events. `header` gains the other top-level keys on the way."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._text, self._place, self._passed = "", 0, 0
        self._file: io.TextIOBase = io.StringIO()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            with self.path.open("rb") as raw:
                stream: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
                wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
                encoding = "utf-16" if wide else "utf-8-sig"
                with io.TextIOWrapper(stream, encoding, errors="replace") as self._file:
                    yield from self._document()
        except FileNotFoundError:
            raise UserError(f"{self.path} does not exist.") from None
        except EOFError:
            raise self._cut_short() from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise UserError(
                f"{self.path} is a damaged gzip file ({error}). Copy it again."
            ) from None

    def foreign(self, why: str) -> UserError:
        return UserError(f"{self.path} is not a Kineto trace: {why}. {_EXPECTED}")

    def _cut_short(self) -> UserError:
        return UserError(
            f"{self.path} is cut short. Wait until it has been written, or copy it again."
        )

    def _document(self) -> Iterator[dict[str, Any]]:
        opening = self._peek()
        if opening == "[":
            yield from self._events()
        elif opening == "{":
            found = False
            for _ in self._items("}"):
                key = self._value()
                self._take(":")
                if key == "traceEvents" and self._peek() == "[":
                    found = True
                    yield from self._events()
                else:
                    self.header[str(key)] = self._value()
            if not found:
                raise self.foreign("it has no list of traceEvents")
        else:
            raise self.foreign("it is not a JSON object" if opening else "it is empty")
        if self._peek():
            raise self.foreign("more text follows its end")

    def _events(self) -> Iterator[dict[str, Any]]:
        for _ in self._items("]"):
            while True:
                if not isinstance(event := self._value(), dict):
                    raise self.foreign("its events are not JSON objects")
                yield event
                if not (comma := _COMMA.match(self._text, self._place)):  # else, a short cut
                    break
                self._place = comma.end()

    def _items(self, closing: str) -> Iterator[None]:
        """Yields at the start of each item of the object or array that opens here."""
        self._place += 1
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._take(",")
            self._peek()
        self._place += 1

    def _more(self, size: int = 0) -> bool:
        if added := self._file.read(max(size, _CHUNK)):
            self._passed += self._text.count("\n", 0, self._place)
            self._text, self._place = self._text[self._place :] + added, 0
        return bool(added)

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            if match := _SPACE.match(self._text, self._place):
                self._place = match.end()
            if self._place < len(self._text) or not self._more():
                return self._text[self._place : self._place + 1]

    def _take(self, character: str) -> None:
        if self._peek() != character:
            # The end of the file may have cut a number at its point or its exponent.
            if len(self._text) - self._place <= 2 and not self._more():
                raise self._cut_short()
            raise self._invalid(f"expected {character!r}", self._place)
        self._place += 1
        self._peek()

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._place)
            except json.JSONDecodeError as error:
                # Whether it may only lack the rest of its text.
                partial = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                size = len(self._text) - self._place
                if partial and size <= _LARGEST_VALUE and self._more(size):
                    continue
                if len(self._text) - error.pos < _LONGEST_RAW and self._more(_LONGEST_RAW):
                    continue
                stretch = self._text[self._place : error.pos + _LONGEST_RAW]
                if (decoded := decode_unescaped(stretch, self._decode)) is not None:
                    self._place += decoded[1]
                    return decoded[0]
                if partial and size <= _LARGEST_VALUE:
                    raise self._cut_short() from None
                raise self._invalid(error.msg.lower(), error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self._invalid(str(error), self._place) from None
            else:
                # A number near the end of the text may go on after it.
                if len(self._text) - end > 2 or not self._more():
                    self._place = end
                    return value

    def _invalid(self, problem: str, place: int) -> UserError:
        line = self._passed + self._text.count("\n", 0, place) + 1
        return UserError(
            f"{self.path} is not valid JSON at line {line:,}: {problem}. Mend that line, or copy "
            "the file again."
        )
