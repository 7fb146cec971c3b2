"""The `Kernels` interface on a GPU: launches the checks and the lookups."""

from typing import Any

import torch

from recloom.embedding.kernels.faults import FaultLog
from recloom.embedding.kernels.gpu import checks, launching, lookups, records
from recloom.embedding.kernels.gpu.launching import features_on, launch, programs
from recloom.embedding.kernels.gpu.update_launch import update
from recloom.embedding.kernels.interface import Deferred, Gradient, Lookups, Tables
from recloom.embedding.kernels.layout import Layout

__all__ = ["check", "forward", "update", "weights_gradient"]


def check(
    indices: torch.Tensor, offsets: torch.Tensor, layout: Layout, fault_log: FaultLog
) -> Lookups | None:
    ids, bags, device = indices.numel(), offsets.numel() - 1, indices.device
    if ids and not bags:
        return None
    rows = torch.empty(ids, dtype=torch.int32, device=device)
    own_offsets = torch.empty(bags + 1, dtype=torch.int32, device=device)
    status = torch.zeros(records.STATUS_WIDTH, dtype=torch.int64, device=device)
    given, sizes = (indices, offsets, features_on(device, layout)), (ids, bags, len(layout.records))
    block = launching.BLOCK
    grid = (programs(max(ids, bags + 1), block),)
    launch(checks.check, grid, *given, rows, own_offsets, status, *sizes, BLOCK=block)
    with fault_log.entry(device, layout.features) as (record, call):
        skips = int(fault_log.skips)
        launch(checks.note, (1,), *given, status, record, *sizes, call, skips, num_warps=1)
    divisors = None
    if layout.features.has_mean:
        divisors = torch.empty(bags, dtype=torch.float32, device=device)
    return Lookups(layout, rows, own_offsets, None, 0, Deferred(fault_log, status, divisors))


def forward(call: Lookups, tables: Tables) -> torch.Tensor:
    output = torch.empty(call.layout.shape, dtype=torch.float32, device=call.rows.device)
    _walk(call, tables, output, None)
    return output


def weights_gradient(gradient: Gradient, tables: Tables) -> torch.Tensor:
    result = torch.zeros_like(gradient.lookups.rows, dtype=torch.float32)
    _walk(gradient.lookups, tables, gradient.values, result)
    return result


def _walk(call: Lookups, tables: Tables, output: torch.Tensor, result: torch.Tensor | None) -> None:
    assert call.deferred is not None
    device, layout = output.device, call.layout
    lines = int(layout.records["bags"].max())
    if not layout.features.pooled:  # only the device knows how the ids divide among the features
        lines = max(lines, programs(call.rows.numel(), len(layout.records)))
    classes = launching.cached(tables.cache, "readers", device, lambda: _readers(tables))
    for readers, options in classes:
        launch(
            lookups.walk,
            (programs(lines, options["LANES"]), len(readers)),
            readers,
            features_on(device, layout),
            call.deferred.status,
            call.rows,
            call.offsets,
            call.weights if result is None else None,
            call.deferred.divisors,
            output,
            result,
            OUTPUT_ALIGN=launching.output_alignment(layout.features),
            **options,
        )


def _readers(tables: Tables) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """Return, for each dim class, its features' records and its launch options."""
    features, classes = tables.features, []
    widths = [launching.width_of(table) for table in features.tables]
    formats = [launching.FORMATS[format] for format in tables.formats]
    for width in sorted(set(widths)):
        own = [number for number, found in enumerate(widths) if found == width]
        readers = [
            (feature, tables.weights[number].data_ptr(), formats[number])
            for feature, number in enumerate(features.table_map)
            if widths[number] == width
        ]
        dims = (features.tables[number].dim for number in own)
        options = launching.tile(width, dims, (tables.weights[number] for number in own))
        options["FORMATS"] = sum({formats[number] for number in own})
        classes.append((launching.upload(readers, tables.weights[0].device), options))
    return classes
