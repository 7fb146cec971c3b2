"""Safetensors files that carry a checksum, written straight from the live tensors.

The library's own writer would first gather a GPU's tensors in host memory, and its reader refuses
a header of over 100 MB, which a checkpoint with a hook's large state has.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from recloom._io import safetensors_file
from recloom._io.safetensors_file import DTYPE_CODES, Entry, Header
from recloom._io.safetensors_file import DamagedFileError as DamagedFileError

_BLOCK_BYTES = 1 << 22
_DTYPES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}
_BY_CODE = {code: dtype for dtype, code in _DTYPES.items()}


def in_order(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Put wider elements first, so that each tensor is aligned when the file is mapped."""
    return sorted(tensors, key=lambda name: -tensors[name].itemsize)


def write(
    path: Path,
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str],
    pieces: Iterable[torch.Tensor] | None = None,
) -> None:
    """Write a file, which appears whole or not at all.

    With `pieces`, which are all the values `in_order`, `tensors` only give the shapes and dtypes.
    """
    names = in_order(tensors)
    entries, end = {}, 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise TypeError(f"Cannot save {name}, a {tensor.layout} tensor of {tensor.dtype}.")
        begin, end = end, end + tensor.nbytes
        entries[name] = Entry(_DTYPES[tensor.dtype], tuple(tensor.shape), (begin, end))
    if pieces is None:
        pieces = (tensors[name] for name in names)
    blocks = (block for piece in pieces for block in _blocks(piece.detach()))
    safetensors_file.write(path, Header(metadata, entries), blocks)


def _blocks(tensor: torch.Tensor) -> Iterator[memoryview]:
    if not tensor.numel():
        return
    rows = tensor.view(-1) if tensor.is_contiguous() else tensor
    for block in rows.split(max(1, _BLOCK_BYTES * len(rows) // rows.nbytes)):
        packed = block.cpu().resolve_conj().contiguous()
        # A tensor of one element counts as contiguous whatever its stride.
        yield packed.as_strided([packed.numel()], [1]).view(torch.uint8).numpy().data


def read(path: Path, *, check: bool = True) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the tensors, mapped from the file, and the metadata. The `check` reads all of it."""
    if check:
        safetensors_file.verify(path)
    header, size = safetensors_file.read_header(path), path.stat().st_size
    start = safetensors_file.data_start(path)
    if start + header.data_bytes != size:
        raise DamagedFileError(f"{path} is unreadable (it is not the size that its header gives)")
    storage: Any = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=size)
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[start:]
    tensors = {}
    for name, entry in header.entries.items():
        try:
            dtype, stored = _BY_CODE[entry.dtype], data[slice(*entry.data_offsets)]
            if stored.storage_offset() % dtype.itemsize:  # Other writers may not align a tensor.
                stored = stored.clone()
            tensors[name] = stored.view(dtype).view(entry.shape)
        except (KeyError, RuntimeError, TypeError):
            raise DamagedFileError(f"{path} is unreadable (it misdescribes {name!r})") from None
    return tensors, dict(header.metadata)
