"""What a workload needs of memory, so that it is refused before anything is allocated."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from recloom.embedding.kernels.interface import quantized_row_bytes
from recloom.errors import UserError
from recloom.workload.fields import DataConfig

QUANTIZED_BITS = {"int8": 8, "int4": 4}
VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_GENERATION_BYTES = 64  # for each id and bag, in the arrays that exist while a batch is made
_CONTROL_GROUP = Path("/sys/fs/cgroup")


def table_bytes(config: DataConfig, dtype: str | None = None) -> int:
    """Count the tables as they were recorded, or all as `dtype`."""
    return sum(
        rows * row_bytes(dim, dtype or own.dtype)
        for own, (rows, dim) in zip(config.recloom.tables, config.embedding_specs, strict=True)
    )


def row_bytes(dim: int, dtype: str) -> int:
    if dtype in QUANTIZED_BITS:
        return quantized_row_bytes(dim, QUANTIZED_BITS[dtype])
    return dim * VALUE_BYTES[dtype]


def lookups(config: DataConfig) -> list[float]:
    """Return each feature's mean number of ids in a batch."""
    pairs = zip(config.batch_params.Bs, config.pooling_params.Ls, strict=True)
    return [size * length for size, length in pairs]


def generation_bytes(config: DataConfig) -> int:
    recorded = sum(
        count * rows
        for own in config.recloom.features
        if own.reuse is not None
        for count, rows in own.reuse.repeats
    )
    ids = max(sum(lookups(config)), recorded)
    return _GENERATION_BYTES * (math.ceil(ids) + sum(config.batch_params.Bs))


def available() -> float:
    return min(_limits(), default=math.inf)


def _limits() -> Iterator[int]:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, LookupError, ValueError):
        yield _counters(Path("/proc/meminfo"))["MemAvailable:"] << 10
    # A container's limit does not show in the above.
    for limit, counters, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with contextlib.suppress(OSError, LookupError, ValueError):
            allowed = int((_CONTROL_GROUP / limit).read_text())
            yield allowed - _counters(_CONTROL_GROUP / counters)[used]


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def require(need: int, what: str, fix: str) -> None:
    if need > (free := available()):
        raise UserError(
            f"{what} would need {need / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is "
            f"available. {fix}"
        )
