"""Safetensors files that carry a checksum, written straight from the live tensors.

The library's own writer would first gather a GPU's tensors in host memory.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from recloom._io import safetensors_file
from recloom._io.safetensors_file import DTYPE_CODES, Entry, Header
from recloom._io.safetensors_file import DamagedFileError as DamagedFileError

_BLOCK_BYTES = 1 << 22
_DTYPES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}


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
    try:
        with safe_open(path, "pt") as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names}, opened.metadata()
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is unreadable ({error})") from None
