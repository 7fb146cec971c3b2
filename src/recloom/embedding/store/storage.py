"""The memory behind tables and optimizer state: RAM on huge pages, or a mapped file."""

import contextlib
import json
import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import torch

from recloom._io.files import atomic
from recloom._torch.memory import zeros
from recloom.embedding.store.region import Region
from recloom.embedding.store.table import Table

# A table file is a safetensors file with one tensor. The padded header puts rows on a page edge.
_HEADER_BYTES = 4096
_FORMAT = 1
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_BLOCK_ELEMENTS = 1 << 22
_SEEDED_ELEMENTS = 1 << 18
_UNALLOCATED = ContextVar("unallocated", default=False)


def row_blocks(weight: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    """Views that cover `weight`, each small enough to hold as float32 rows of `dim`."""
    return torch.split(weight, max(1, _BLOCK_ELEMENTS // dim))


@contextlib.contextmanager
def unallocated() -> Iterator[None]:
    """Tables that are declared in the block go on the meta device, and all else where it would."""
    token = _UNALLOCATED.set(True)
    try:
        yield
    finally:
        _UNALLOCATED.reset(token)


def draw_seed() -> int:
    return int(torch.randint(2**32, (), device="cpu"))


def initialise(weight: torch.Tensor, table: Table, seed: int, region: Region | None = None) -> None:
    """`weight` holds `region`, by default the whole table.

    Each block of rows has its own seed and is drawn as float32 on the CPU, so a value is the same
    in every shard, in every dtype and on every device.
    """
    region, generator = region or Region.whole(table), torch.Generator()
    if weight.is_meta or not weight.numel():
        return
    scale = table.rows**-0.5 if table.init_scale is None else table.init_scale
    height = min(table.rows, max(1, _SEEDED_ELEMENTS // table.dim))
    values = torch.empty(height, table.dim, dtype=torch.float32, device="cpu")
    for number, start in enumerate(range(0, table.rows, height)):
        values.uniform_(-scale, scale, generator=generator.manual_seed(seed + number))
        region.fill(weight, Region(range(start, start + height), range(table.dim)), values)


def create_weight(table: Table, seed: int) -> torch.Tensor:
    """The table's `[rows, dim]` tensor: freshly initialised, or its existing file."""
    shape = (table.rows, table.dim)
    if _UNALLOCATED.get():
        return torch.empty(shape, dtype=table.dtype, device="meta")
    if table.path is None:
        weight = zeros(shape, table.dtype)
        if table.init_scale != 0:
            initialise(weight, table, seed)
        return weight
    path = Path(table.path)
    if not path.exists():
        _create_file(path, table, seed)
    with path.open("rb+") as file:
        _check_file(file, table)
        return _map(file, shape, table.dtype, _HEADER_BYTES, random_access=True)


def create_state(shape: tuple[int, ...], device: torch.device, beside: Path | None) -> torch.Tensor:
    """Zeroed float32 optimizer state: in memory, or in a nameless file beside a table's."""
    if beside is None:
        return zeros(shape, torch.float32, device)
    with tempfile.TemporaryFile(dir=beside.parent) as file:
        _reserve(file, math.prod(shape) * 4, beside)
        return _map(file, shape, torch.float32, 0, random_access=True)


def _data_bytes(table: Table) -> int:
    return table.rows * table.dim * table.dtype.itemsize


def _entry(table: Table) -> dict[str, object]:
    return {
        "dtype": _DTYPE_NAMES[table.dtype],
        "shape": [table.rows, table.dim],
        "data_offsets": [0, _data_bytes(table)],
    }


def _create_file(path: Path, table: Table, seed: int) -> None:
    header = {"__metadata__": {"recloom_table": str(_FORMAT)}, "weight": _entry(table)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch, scratch.open("wb+") as file:
        file.write((_HEADER_BYTES - 8).to_bytes(8, "little"))
        file.write(json.dumps(header).encode().ljust(_HEADER_BYTES - 8))
        file.flush()
        _reserve(file, _HEADER_BYTES + _data_bytes(table), path)
        if table.init_scale != 0:
            shape = (table.rows, table.dim)
            weight = _map(file, shape, table.dtype, _HEADER_BYTES, random_access=False)
            initialise(weight, table, seed)


def _check_file(file: BinaryIO, table: Table) -> None:
    where = f"Table {table.name!r}: {file.name}"
    try:
        header = json.loads(file.read(_HEADER_BYTES)[8:])
        version = int(header["__metadata__"]["recloom_table"])
        stored = {key: header["weight"][key] for key in _entry(table)}
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{where} is not a Recloom table file. Choose another path.") from None
    if version > _FORMAT:
        raise ValueError(f"{where} has table format {version}. Upgrade Recloom to open it.")
    if stored != _entry(table):
        raise ValueError(
            f"{where} holds {stored['shape']} {stored['dtype']}, not [{table.rows}, {table.dim}] "
            f"{_DTYPE_NAMES[table.dtype]}. Declare the table as it is stored, or use another path."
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


def _map(
    file: BinaryIO, shape: tuple[int, ...], dtype: torch.dtype, offset: int, *, random_access: bool
) -> torch.Tensor:
    mapping = mmap.mmap(file.fileno(), 0)
    if random_access and hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)  # read-ahead would fetch rows that nobody asked for
    return torch.frombuffer(mapping, dtype=dtype, offset=offset).view(shape)
