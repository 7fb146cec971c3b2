"""Tables in memory-mapped files, which may be larger than memory."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import torch

from recloom._io.files import atomic
from recloom._io.safetensors_file import DTYPE_CODES, Entry, Header
from recloom.embedding.store.base import Store
from recloom.embedding.store.memory import MemoryStore
from recloom.embedding.store.table import Table

# A table file is a safetensors file with one tensor. The padded header puts rows on a page edge.
_HEADER_BYTES = 4096
_FORMAT = 1


class FileStore(Store):
    """The rows are a mapping of the table's file, which is created unless it exists.

    The file does not record a seed, so a row that is reset gets the values of this store's seed.
    """

    def __init__(self, table: Table, seed: int = 0) -> None:
        super().__init__(table, seed)
        assert table.path is not None
        self._path = Path(table.path)  # as the user wrote it, for messages
        self._absolute = self._path.absolute()  # the working directory may change
        self._address = 0
        # Only the tensor keeps the mapping alive, so that replacing it lets go of the file.
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def _allocate(self) -> torch.Tensor:
        if not self._path.exists():
            self._create()
        with self._path.open("rb+") as file:
            _check_file(file, self.table)
            mapping = _map_for_lookups(file)
        weight = self._rows_in(mapping)
        self._address, self._mapping = weight.data_ptr(), weakref.ref(mapping)
        return weight

    def _create(self) -> None:
        header = Header({"recloom_table": str(_FORMAT)}, {"weight": _entry(self.table)})
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(self._path) as scratch, scratch.open("wb+") as file:
            file.write(header.encode(_HEADER_BYTES))
            file.flush()
            _reserve(file, _HEADER_BYTES + _data_bytes(self.table), self._path)
            if self.table.init_scale != 0:
                self.initialise(self._rows_in(mmap.mmap(file.fileno(), 0)))

    def _rows_in(self, mapping: mmap.mmap) -> torch.Tensor:
        values = torch.frombuffer(mapping, dtype=self.table.dtype, offset=_HEADER_BYTES)
        return values.view(self.region.shape)

    def allocate_state(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        """The state goes in a nameless file beside the table's, which ends with the process."""
        with tempfile.TemporaryFile(dir=self._absolute.parent) as file:
            _reserve(file, math.prod(shape) * 4, self._absolute)
            return torch.frombuffer(_map_for_lookups(file), dtype=torch.float32).view(shape)

    def check(self, weight: torch.Tensor) -> None:
        if weight.data_ptr() != self._address:
            raise ValueError(
                f"Table {self.table.name!r} has been parted from its file, {self._absolute}. Load "
                "it without assign=True, and let other processes open the file rather than be "
                "sent the table."
            )

    def check_conversion(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        table = self.table
        probe = convert(torch.empty(0, dtype=table.dtype, device="cpu"))
        if probe.dtype != table.dtype or not probe.is_cpu or probe.is_shared():
            raise ValueError(
                f"Table {table.name!r} lives in {table.path}, and moving or converting it would "
                "part it from that file. Declare it without a path."
            )

    def for_copy(self) -> Store:
        """A copy lives in memory, or training it would change the original too."""
        return MemoryStore(self.table, self.seed)

    def flush(self, weight: torch.Tensor, *, durable: bool = False) -> None:
        """The mapping is shared, so every reader of the file sees an update at once."""
        if durable and (mapping := self._mapping()) is not None:
            mapping.flush()


def _data_bytes(table: Table) -> int:
    return table.rows * table.dim * table.dtype.itemsize


def _entry(table: Table) -> Entry:
    code = DTYPE_CODES[str(table.dtype).removeprefix("torch.")]
    return Entry(code, (table.rows, table.dim), (0, _data_bytes(table)))


def _check_file(file: BinaryIO, table: Table) -> None:
    where, declared = f"Table {table.name!r}: {file.name}", _entry(table)
    try:
        header = Header.decode(file.read(_HEADER_BYTES))
        version, stored = int(header.metadata["recloom_table"]), header.entries["weight"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{where} is not a Recloom table file. Choose another path.") from None
    if version > _FORMAT:
        raise ValueError(f"{where} has table format {version}. Upgrade Recloom to open it.")
    if stored != declared:
        raise ValueError(
            f"{where} holds {list(stored.shape)} {stored.dtype}, not {list(declared.shape)} "
            f"{declared.dtype}. Declare the table as it is stored, or use another path."
        )
    if os.fstat(file.fileno()).st_size != _HEADER_BYTES + _data_bytes(table):
        raise ValueError(f"{where} is not the size that its header gives. Restore or delete it.")


def _reserve(file: BinaryIO, size: int, path: Path) -> None:
    # A sparse file would turn a full disk into SIGBUS in the middle of an update.
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot reserve {size:,} bytes for the table in {path} ({error.strerror}). "
            "Free some space or choose another path.",
        ) from None


def _map_for_lookups(file: BinaryIO) -> mmap.mmap:
    mapping = mmap.mmap(file.fileno(), 0)
    if hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)  # read-ahead would fetch rows that nobody asked for
    return mapping
