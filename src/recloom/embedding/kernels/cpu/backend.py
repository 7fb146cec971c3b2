"""The `Kernels` interface on the CPU: fills the argument blocks and launches the drivers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from recloom.embedding.kernels.cpu import lookup_drivers, lookup_routines, threads
from recloom.embedding.kernels.cpu.records import CALL, CHECK, LOOKAHEAD, pack
from recloom.embedding.kernels.cpu.update_plan import update
from recloom.embedding.kernels.interface import Format, Gradient, Lookups
from recloom.embedding.layout import Features, Layout, Records

__all__ = ["check_ids", "check_offsets", "forward", "keep_gradient", "update", "weights_gradient"]

_CPU = torch.device("cpu")


def _empty(shape: int | tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    # Explicit, because the caller may have changed PyTorch's default dtype or device.
    return torch.empty(shape, dtype=dtype, device=_CPU)


def _pieces(layout: Layout, work: int, team: int) -> int:
    """Tasks per feature: enough to even out unequal features, but none too small to be worth it."""
    return 1 if team == 1 else max(1, min(4 * team, work // (len(layout.records) << 15) + 1))


def check_offsets(offsets: torch.Tensor, ids: int) -> torch.Tensor | None:
    count = offsets.numel()
    copy = _empty(count, torch.int32)
    job = pack(
        CHECK,
        source=offsets.data_ptr(),
        itemsize=offsets.itemsize,
        count=count,
        target=copy.data_ptr(),
        ids=ids,
    )
    threads.run(lookup_drivers.check_offsets(), job, 1)
    return None if job["bad"][0] else copy


def check_ids(
    indices: torch.Tensor, offsets: torch.Tensor, layout: Layout
) -> tuple[torch.Tensor, int]:
    count = indices.numel()
    rows = _empty(count + LOOKAHEAD, torch.int32)[:count]
    team = threads.count(count)
    job = pack(
        CHECK,
        source=indices.data_ptr(),
        itemsize=indices.itemsize,
        target=rows.data_ptr(),
        offsets=offsets.data_ptr(),
        features=threads.address(layout.records),
        feature_count=len(layout.records),
        pieces=_pieces(layout, count, team),
    )
    threads.run(lookup_drivers.check_ids(), job, team)
    return rows, int(job["bad"][0])


@functools.lru_cache(maxsize=256)
def _routines(
    build: Callable[..., int], features: Features, formats: tuple[Format, ...] | None, *flags: Any
) -> Records:
    """Each table's routine."""
    extras = [()] * len(features.tables) if formats is None else [(f,) for f in formats]
    pairs = zip(features.tables, extras, strict=True)
    return np.array([build(t.dim, t.pooling, *extra, *flags) for t, extra in pairs], np.int64)


def _walk(
    lookups: Lookups,
    routines: Records,
    tables: Sequence[torch.Tensor] | None,
    source: torch.Tensor | None,
    target: torch.Tensor,
) -> None:
    layout = lookups.layout
    if tables is None:
        addresses, work = np.zeros_like(routines), target.numel()
    else:
        addresses = np.array([table.data_ptr() for table in tables], np.int64)
        work = target.numel() + lookups.rows.numel() * layout.features.mean_dim
    team = threads.count(work)
    job = pack(
        CALL,
        features=threads.address(layout.records),
        feature_count=len(layout.records),
        pieces=_pieces(layout, work, team),
        routines=threads.address(routines),
        tables=threads.address(addresses),
        rows=lookups.rows.data_ptr(),
        offsets=lookups.offsets.data_ptr(),
        weights=0 if lookups.weights is None else lookups.weights.data_ptr(),
        skipped=lookups.skipped,
        source=0 if source is None else source.data_ptr(),
        target=target.data_ptr(),
    )
    threads.run(lookup_drivers.walk_outputs(), job, team)


def forward(
    lookups: Lookups, tables: Sequence[torch.Tensor], formats: tuple[Format, ...]
) -> torch.Tensor:
    weighted = lookups.weights is not None
    routines = _routines(lookup_routines.forward, lookups.layout.features, formats, weighted)
    output = _empty(lookups.layout.shape)
    _walk(lookups, routines, tables, None, output)
    return output


def keep_gradient(lookups: Lookups, output_gradient: torch.Tensor) -> Gradient:
    routines = _routines(lookup_routines.keep_gradient, lookups.layout.features, None)
    blocks = _empty(output_gradient.numel())
    _walk(lookups, routines, None, output_gradient, blocks)
    return Gradient(lookups, blocks)


def weights_gradient(gradient: Gradient, tables: Sequence[torch.Tensor]) -> torch.Tensor:
    lookups, formats = gradient.lookups, tuple(table.dtype for table in tables)
    routines = _routines(lookup_routines.weights_gradient, lookups.layout.features, formats)
    result = _empty(lookups.rows.numel()).zero_()
    _walk(lookups, routines, tables, gradient.blocks, result)
    return result
