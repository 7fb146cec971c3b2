"""The `Kernels` interface on the CPU: fills the argument blocks and launches the drivers."""

import ctypes
from collections.abc import Callable

import torch

from recloom._torch import memory
from recloom.embedding.kernels.cpu import lookup_drivers, lookup_routines, threads
from recloom.embedding.kernels.cpu.records import LOOKAHEAD, Call, Check
from recloom.embedding.kernels.cpu.update_launch import update
from recloom.embedding.kernels.faults import FaultLog
from recloom.embedding.kernels.interface import Gradient, Lookups, Tables
from recloom.embedding.kernels.layout import Layout

__all__ = ["check", "forward", "update", "weights_gradient"]

_CPU = torch.device("cpu")


def _empty(shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    # Explicit, because the caller may have changed PyTorch's default dtype or device.
    return torch.empty(shape, dtype=dtype, device=_CPU)


def _pieces(features: int, work: int, team: int) -> int:
    """Tasks per feature. Few is best, as each thread on a table must fetch its hot rows anew."""
    return 1 if team == 1 else max(1, min(-(-8 * team // features), work // features >> 14))


def check(
    indices: torch.Tensor, offsets: torch.Tensor, layout: Layout, fault_log: FaultLog
) -> Lookups | None:
    ids, entries, features = indices.numel(), offsets.numel(), len(layout.records)
    rows = _empty(ids + LOOKAHEAD, torch.int32).resize_(ids)  # keeps the larger storage
    own_offsets = _empty(entries, torch.int32)
    team = threads.count(ids + entries)
    job = Check(
        indices=indices.data_ptr(),
        index_bytes=indices.itemsize,
        ids=ids,
        offsets=offsets.data_ptr(),
        offset_bytes=offsets.itemsize,
        bags=entries - 1,
        rows=rows.data_ptr(),
        own_offsets=own_offsets.data_ptr(),
        features=layout.address,
        feature_count=features,
        threads=team,
        pieces=_pieces(features, ids, team),
    )
    threads.run(lookup_drivers.check_offsets(), job, team)
    if job.bad:
        return None
    job.next_task = 0
    threads.run(lookup_drivers.check_ids(), job, team)
    return Lookups(layout, rows, own_offsets, None, job.bad)


def _walk(
    build: Callable[..., int],
    lookups: Lookups,
    tables: Tables,
    source: torch.Tensor | None,
    target: torch.Tensor,
) -> None:
    """Run the routines that `build` makes over every output row."""
    layout, weights = lookups.layout, lookups.weights
    key = (build, weights is not None)
    if key not in tables.cache:
        array = ctypes.c_int64 * len(tables.weights)
        pairs = zip(tables.features.tables, tables.formats, strict=True)
        routines = [build(t.dim, t.pooling, format, weights is not None) for t, format in pairs]
        addresses = [weight.data_ptr() for weight in tables.weights]
        tables.cache.setdefault(key, (array(*routines), array(*addresses)))
    routines_address, tables_address = map(ctypes.addressof, tables.cache[key])
    work = target.numel() + lookups.rows.numel() * layout.features.mean_dim
    team = threads.count(work)
    stretches = (ctypes.c_int64 * team)()
    job = Call(
        threads=team,
        stretches=ctypes.addressof(stretches),
        features=layout.address,
        feature_count=len(layout.records),
        pieces=_pieces(len(layout.records), work, team),
        routines=routines_address,
        tables=tables_address,
        rows=lookups.rows.data_ptr(),
        offsets=lookups.offsets.data_ptr(),
        weights=0 if weights is None else weights.data_ptr(),
        skipped=lookups.skipped,
        source=0 if source is None else source.data_ptr(),
        target=target.data_ptr(),
    )
    threads.run(lookup_drivers.walk_outputs(), job, team)


def forward(lookups: Lookups, tables: Tables) -> torch.Tensor:
    output = memory.empty(lookups.layout.shape)
    _walk(lookup_routines.forward, lookups, tables, None, output)
    return output


def weights_gradient(gradient: Gradient, tables: Tables) -> torch.Tensor:
    result = _empty(gradient.lookups.rows.numel()).zero_()
    _walk(lookup_routines.weights_gradient, gradient.lookups, tables, gradient.values, result)
    return result
