"""Safetensors files that carry a checksum, written straight from the live tensors.

The library's own writer has no place for a checksum, and gathers GPU tensors in host memory first.
The checksum is the header's first entry: the CRC-32 of all the bytes that follow it.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from recloom._io.files import atomic

_OPENING = b'{"__metadata__": {"crc32": "'
_CHECKSUM_AT = 8 + len(_OPENING)
_BLOCK_BYTES = 1 << 22
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


class DamagedFileError(ValueError):
    """A file is not as it was written."""


def in_order(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Wider elements first, so that each tensor is aligned when the file is mapped."""
    return sorted(tensors, key=lambda name: -tensors[name].itemsize)


def write(
    path: Path,
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str],
    pieces: Iterable[torch.Tensor] | None = None,
) -> None:
    """The file appears whole or not at all.

    With `pieces`, which are all the values `in_order`, `tensors` only give the shapes and dtypes.
    """
    names = in_order(tensors)
    entries: dict[str, object] = {"__metadata__": {"crc32": "0" * 8, **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise TypeError(f"Cannot save {name}, a {tensor.layout} tensor of {tensor.dtype}.")
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    try:
        with atomic(path) as scratch, scratch.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            checksum = zlib.crc32(header[len(_OPENING) + 8 :])
            for piece in map(tensors.__getitem__, names) if pieces is None else pieces:
                for block in _blocks(piece.detach()):
                    file.write(block)
                    checksum = zlib.crc32(block, checksum)
            file.seek(_CHECKSUM_AT)
            file.write(b"%08x" % checksum)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write {path} ({len(header) + end:,} bytes): {error.strerror}. What was saved "
            "earlier is intact: free some space or mend the folder, and resume.",
        ) from None


def _blocks(tensor: torch.Tensor) -> Iterator[memoryview]:
    if not tensor.numel():
        return
    rows = tensor.view(-1) if tensor.is_contiguous() else tensor
    for block in rows.split(max(1, _BLOCK_BYTES * len(rows) // rows.nbytes)):
        packed = block.cpu().resolve_conj().contiguous()
        # A tensor of one element counts as contiguous whatever its stride.
        yield packed.as_strided([packed.numel()], [1]).view(torch.uint8).numpy().data


def _check(path: Path) -> None:
    with path.open("rb") as file:
        stored, checksum = file.read(_CHECKSUM_AT + 8)[8:], 0
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    if stored != b"%s%08x" % (_OPENING, checksum):
        raise DamagedFileError(f"{path} does not match its checksum")


def read(path: Path, *, check: bool = True) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors, mapped from the file, and the metadata. The `check` reads all of it."""
    if check:
        _check(path)
    try:
        with safe_open(path, "pt") as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names}, opened.metadata()
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is unreadable ({error})") from None
