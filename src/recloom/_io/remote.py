"""Objects at URLs, through Arrow's file systems and their usual credentials."""

import contextlib
import errno
import functools
import io
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from recloom.errors import UserError

# A query begins with a key, whereas the question mark of a pattern stands for one character.
_URL = re.compile(r"(?s)([A-Za-z][A-Za-z0-9+.-]+)://(?:([^/@]*)@)?([^/?]*)(.*?)(\?[\w-]+=.*)?")
_NATIVE = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs", "file")
_BLOCK_BYTES = 1 << 20


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(_URL.fullmatch(place))


def without_secrets(place: str) -> str:
    """Leave out a URL's password, and its query but for the parts that say where a store is."""
    if (parts := _URL.fullmatch(place)) is None:
        return place
    scheme, user, host, path, query = parts.groups("")
    is_container = scheme.startswith("abfs") and ":" not in user
    pairs = query[1:].split("&")
    kept = [x for x in pairs if x.partition("=")[0] in ("endpoint_override", "region", "scheme")]
    who = f"{user}@" if user and (is_container or user == "anonymous") else ""
    return f"{scheme}://{who}{host}{path}{'?' * bool(kept)}{'&'.join(kept)}"


@functools.cache
def _system(root: str, process: int) -> tuple[Any, str]:
    """A forked child cannot use its parent's connections."""
    from pyarrow import fs  # Most jobs never need it.

    if root.partition(":")[0] in _NATIVE:
        system, path = fs.FileSystem.from_uri(root)
        return system, path
    import fsspec

    system, path = fsspec.url_to_fs(root)
    return fs.PyFileSystem(fs.FSSpecHandler(system)), path


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


class Url:
    """An object or a folder. It has those methods of `Path` that a reader needs.

    What has been read of an object is kept on disk for as long as this lives.
    """

    def __init__(self, text: str, status: Status | None = None) -> None:
        parts = _URL.fullmatch(text)
        assert parts is not None
        self._start, self._query = text[: parts.start(4)], parts[5] or ""
        self.path, self._status = parts[4].rstrip("/"), status
        self._fetched: set[int] = set()
        self._copy: Path | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._start + self._query, self.path, self._status)

    def __str__(self) -> str:
        return without_secrets(self._start + self.path)

    def __truediv__(self, name: str) -> "Url":
        return self.at(f"{self.path}/{name}")

    def at(self, path: str, status: Status | None = None) -> "Url":
        """Give another object of the same store. Its path is taken as it is."""
        other = Url(self._start + self._query, status)
        other.path = path
        return other

    @property
    def with_secrets(self) -> str:
        return self._start + self.path + self._query

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def absolute(self) -> "Url":
        return self

    def resolve(self) -> str:
        return str(self)

    @contextlib.contextmanager
    def _using(self) -> Iterator[tuple[Any, str]]:
        """Give the file system and the path in it. An error names the URL, and no secret."""
        try:
            if self._start.startswith("http"):  # Such a query belongs to the object.
                yield _system(self._start, os.getpid())[0], self.with_secrets
            else:
                system, root = _system(f"{self._start}/{self._query}", os.getpid())
                yield system, root.rstrip("/") + self.path
        except UserError:
            raise
        except FileNotFoundError:
            raise UserError(f"{self} does not exist. Check the URL.") from None
        except (OSError, ValueError, ImportError) as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise
            cause = " ".join(without_secrets(word.strip("'")) for word in str(error).split())
            raise UserError(
                f"{self} cannot be reached ({cause[:300]}). Check the URL, the credentials and the "
                "network."
            ) from None

    def status_now(self) -> Status | None:
        """Ask the store. Anything but an object gives None."""
        with self._using() as (system, path):
            found = system.get_file_info(path)
        return Status(found.size, found.mtime_ns or 0) if found.is_file else None

    def stat(self) -> Status:
        self._status = self._status or self.status_now()
        if self._status is None:
            raise UserError(f"{self} does not exist. Check the URL.")
        return self._status

    def objects(self) -> dict[str, "Url"]:
        """List all that lie below this, by their paths from here."""
        from pyarrow import fs

        with self._using() as (system, path):
            found = system.get_file_info(
                fs.FileSelector(path, allow_not_found=True, recursive=True)
            )
        start = len(path.strip("/"))
        names = {x.path.lstrip("/")[start:].lstrip("/"): x for x in found if x.is_file}
        return {
            name: self.at(f"{self.path}/{name}", Status(x.size, x.mtime_ns or 0))
            for name, x in names.items()
        }

    def open(self, mode: str = "rb") -> BinaryIO:
        assert mode == "rb"
        return io.BufferedReader(_Reader(self))

    def read(self, start: int, size: int) -> bytes:
        end = min(start + size, total := self.stat().st_size)
        with self._lock:
            if self._copy is None:
                descriptor, name = tempfile.mkstemp(prefix="recloom-")
                os.close(descriptor)
                self._copy = Path(name)
                weakref.finalize(self, self._copy.unlink, missing_ok=True)
            with self._copy.open("rb+") as copy:
                blocks = range(start // _BLOCK_BYTES, -(-end // _BLOCK_BYTES))
                for run in _runs([block for block in blocks if block not in self._fetched]):
                    first = copy.seek(run.start * _BLOCK_BYTES)
                    copy.write(self._fetch(first, min(run.stop * _BLOCK_BYTES, total) - first))
                    self._fetched.update(run)
                copy.seek(start)
                return copy.read(max(end - start, 0))

    def _fetch(self, start: int, size: int) -> bytes:
        with self._using() as (system, path), system.open_input_file(path) as file:
            content: bytes = file.read_at(size, start)
        if len(content) != size:
            raise UserError(f"{self} changed while it was being read. Try again.")
        return content

    def read_bytes(self) -> bytes:
        with self._using() as (system, path), system.open_input_stream(path, None) as file:
            return bytes(file.read())

    def write_bytes(self, content: bytes) -> None:
        self._upload(io.BytesIO(content))

    def upload(self, source: Path) -> None:
        with source.open("rb") as file:
            self._upload(file)

    def _upload(self, source: BinaryIO) -> None:
        with self._using() as (system, path):
            if system.type_name in ("s3", "gcs", "abfs"):
                # These show an object only once it is closed, which a failure must not do.
                stream = system.open_output_stream(path, None)
                stream.upload(source)
                stream.close()
                return
            system.create_dir(path.rpartition("/")[0])
            with system.open_output_stream(f"{path}.partial", None) as stream:
                stream.upload(source)
            system.move(f"{path}.partial", path)

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            target.open("wb") as file,
            self._using() as (system, path),
            system.open_input_stream(path, None) as stream,
        ):
            while block := stream.read(16 * _BLOCK_BYTES):
                file.write(block)

    def delete(self) -> None:
        with self._using() as (system, path), contextlib.suppress(FileNotFoundError):
            system.delete_file(path)


@functools.cache
def _received(store: str, path: str, status: Status | None) -> Url:
    """A rank that is sent an object's name again still has what it has read of it."""
    return Url(store).at(path, status)


def _runs(numbers: list[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        joins = bool(runs) and runs[-1].stop == number
        runs.append(range(runs.pop().start if joins else number, number + 1))
    return runs


class _Reader(io.RawIOBase):
    def __init__(self, url: Url) -> None:
        self._url, self._position = url, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._url.stat().st_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._url.read(self._position, len(buffer))
        buffer[: len(content)], self._position = content, self._position + len(content)
        return len(content)


Location = Path | Url


def located(place: str | os.PathLike[str]) -> Location:
    return Url(str(place)) if is_url(place) else Path(place)


def absolute(place: str) -> str:
    """Spell a place as a run stores it."""
    return without_secrets(place) if is_url(place) else str(Path(place).absolute())
