"""What every launch needs: its shape, and its records on the device."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from recloom.embedding.kernels.gpu import records
from recloom.embedding.kernels.interface import Format
from recloom.embedding.kernels.layout import Features, Layout
from recloom.embedding.store.table import Table

T = TypeVar("T")

BLOCK = 512  # ids for one program of the kernels that treat each id alone
TILE, MAX_LANES = 1024, 128  # values and rows in one program of the others
MAX_DIM = 16384
FORMATS: dict[Format, int] = {
    torch.float32: records.FLOAT32.value,
    torch.bfloat16: records.BFLOAT16.value,
    torch.float16: records.FLOAT16.value,
    8: records.INT8.value,
    4: records.INT4.value,
}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch on the current stream of the first argument's device."""
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, enable_fp_fusion=True, **options)


def programs(items: int, each: int) -> int:
    return -(-items // each)


def width_of(table: Table) -> int:
    """Return its dim class, as tables of one width share their launches."""
    if table.dim > MAX_DIM:
        raise ValueError(
            f"Table {table.name!r} has dim {table.dim:,}, and a GPU takes at most {MAX_DIM:,}. "
            "Split it into narrower tables, or pass kernels='reference'."
        )
    return 1 << (table.dim - 1).bit_length()


def tile(width: int, dims: Iterable[int], tensors: Iterable[torch.Tensor]) -> dict[str, int]:
    """Return the options of a kernel that works on rows of these dims in these tensors."""
    return {
        "LANES": min(max(TILE // width, 1), MAX_LANES),
        "WIDTH": width,
        "ALIGN": alignment(dims, tensors),
        "num_warps": min(max(width // 256, 4), 16),
    }


def alignment(dims: Iterable[int], tensors: Iterable[torch.Tensor]) -> int:
    """Count the elements of one access, up to the 8 that fill 16 bytes at 16 bits each."""
    return math.gcd(8, *dims, *(tensor.data_ptr() // tensor.itemsize for tensor in tensors))


def output_alignment(features: Features, tensors: Iterable[torch.Tensor] = ()) -> int:
    return alignment([features.common_factor], tensors)


def upload(values: ArrayLike, device: torch.device) -> torch.Tensor:
    host = torch.from_numpy(np.array(values, np.int64))
    # From ordinary memory, PyTorch would wait for the device.
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def cached(cache: dict[Any, Any], key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
    """Keep a copy for each stream, since another could run ahead of the upload."""
    key = key, device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    if key not in cache:
        cache[key] = make()
    value: T = cache[key]
    return value


def features_on(device: torch.device, layout: Layout) -> torch.Tensor:
    return cached(
        layout.cache, "records", device, lambda: upload(layout.records.view(np.int64), device)
    )
