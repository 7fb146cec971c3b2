"""The kernels in plain PyTorch: slow, on any device, and the definition of what is right."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch

from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.faults import FaultLog
from recloom.embedding.kernels.interface import (
    QUANTIZED_HEADER_BYTES,
    SKIPPED,
    Format,
    Gradient,
    Lookups,
    Tables,
    Targets,
    id_ranges,
)
from recloom.embedding.kernels.layout import Layout
from recloom.embedding.kernels.rules import Rule, Setting


class _Feature(NamedTuple):
    """One feature's good ids."""

    table: int
    dim: int
    positions: torch.Tensor  # in the input
    rows: torch.Tensor
    targets: torch.Tensor  # the output row that each adds to
    weights: torch.Tensor  # [ids, 1]
    divisors: torch.Tensor  # [output rows, 1]


def _features(lookups: Lookups) -> Iterator[_Feature]:
    layout, device = lookups.layout, lookups.rows.device
    ranges = id_ranges(layout.records, lookups.offsets)
    for record, begin, end in zip(layout.records, *ranges, strict=True):
        table = layout.features.tables[record["table"]]
        positions = torch.arange(begin, end, device=device)
        positions = positions[lookups.rows[positions] != SKIPPED]
        if table.pooling == "none":
            targets = positions - begin
        else:
            starts = lookups.offsets[record["first_bag"] :][: record["bags"]]
            targets = torch.searchsorted(starts, positions.int(), right=True) - 1
        lengths = torch.bincount(targets, minlength=int(record["outputs"]))
        divisors = lengths.clamp(min=1) if table.pooling == "mean" else torch.ones_like(lengths)
        weights = (
            torch.ones_like(positions) if lookups.weights is None else lookups.weights[positions]
        )
        rows = lookups.rows[positions].long() % 2**32
        yield _Feature(
            int(record["table"]),
            table.dim,
            positions,
            rows,
            targets,
            weights[:, None],
            divisors[:, None],
        )


def _with_gradients(gradient: Gradient) -> Iterator[tuple[_Feature, torch.Tensor]]:
    """Yield each feature, and the gradient of each of its weighted rows."""
    parts = gradient.lookups.layout.split(gradient.values)
    for feature, part in zip(_features(gradient.lookups), parts, strict=True):
        yield feature, (part / feature.divisors)[feature.targets]


def decode(stored: torch.Tensor, format: Format, dim: int) -> torch.Tensor:
    """Return stored rows as float32."""
    if isinstance(format, torch.dtype):
        return stored.float()
    header = stored[:, :QUANTIZED_HEADER_BYTES].flatten().clone().view(torch.float16)
    scale, bias = header.view(-1, 2, 1).float().unbind(1)
    codes = stored[:, QUANTIZED_HEADER_BYTES:]
    if format == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, :dim]
    return codes.float() * scale + bias


def check(
    indices: torch.Tensor, offsets: torch.Tensor, layout: Layout, fault_log: FaultLog
) -> Lookups | None:
    if offsets[0] != 0 or offsets[-1] != len(indices) or (offsets[1:] < offsets[:-1]).any():
        return None
    rows = indices.to(torch.int32, copy=True)
    ranges = id_ranges(layout.records, offsets)
    for limit, begin, end in zip(layout.records["rows"].tolist(), *ranges, strict=True):
        ids = indices[begin:end].long()
        rows[begin:end][(ids < 0) | (ids >= limit)] = SKIPPED
    own_offsets = offsets.to(torch.int32, copy=True)
    return Lookups(layout, rows, own_offsets, None, int((rows == SKIPPED).sum()))


def forward(lookups: Lookups, tables: Tables) -> torch.Tensor:
    output = torch.zeros(lookups.layout.shape, dtype=torch.float32, device=lookups.rows.device)
    for feature, part in zip(_features(lookups), lookups.layout.split(output), strict=True):
        stored = tables.read(feature.table, feature.rows)
        rows = decode(stored, tables.formats[feature.table], feature.dim)
        part.index_add_(0, feature.targets, rows * feature.weights).div_(feature.divisors)
    return output


def weights_gradient(gradient: Gradient, tables: Tables) -> torch.Tensor:
    result = torch.zeros_like(gradient.lookups.rows, dtype=torch.float32)
    for feature, part in _with_gradients(gradient):
        rows = tables.read(feature.table, feature.rows).float()
        result[feature.positions] = (rows * part).sum(1)
    return result


def update(
    gradients: Sequence[Gradient],
    targets: Targets,
    rule: Rule,
    settings: Mapping[str, Setting],
    seed: int | None,
) -> None:
    parts = [pair for gradient in gradients for pair in _with_gradients(gradient)]
    tables = targets.tables
    for number, states in zip(targets.numbers, targets.states, strict=True):
        dtype = tables.weights[number].dtype
        own = [(feature, part) for feature, part in parts if feature.table == number]
        rows, slots = torch.cat([feature.rows for feature, _ in own]).unique(return_inverse=True)
        terms = torch.cat([part * feature.weights for feature, part in own])
        summed = terms.new_zeros(len(rows), terms.shape[1]).index_add_(0, slots, terms)

        matrices = {name: value.view(len(value), -1) for name, value in states.items()}
        state = SimpleNamespace(**{name: matrix[rows] for name, matrix in matrices.items()})
        new = rule(tables.read(number, rows).float(), summed, state, SimpleNamespace(**settings))
        for name, matrix in matrices.items():
            matrix[rows] = getattr(state, name)
        if seed is not None and dtype != torch.float32:
            salt = rounding.salt(tables.features.tables[number].name)
            new = _round_stochastically(new, dtype, rows, seed ^ salt)
        tables.update(number, rows, new)


def _round_stochastically(
    values: torch.Tensor, dtype: torch.dtype, rows: torch.Tensor, seed: int
) -> torch.Tensor:
    """Float32 values that `dtype` holds exactly, and whose expectation is `values`."""
    dropped = (1 << (16 if dtype == torch.bfloat16 else 13)) - 1
    columns = torch.arange(values.shape[1], device=values.device)
    noise = (rounding.noise(rounding.mix(rows ^ seed)[:, None], columns) & dropped).int()
    size = values.abs()
    lift = torch.zeros_like(size)
    if dtype == torch.float16:
        lift[size < rounding.FLOAT16_SMALLEST_NORMAL] = rounding.FLOAT16_SMALLEST_NORMAL
    rounded = (((size + lift).view(torch.int32) + noise) & ~dropped).view(torch.float32) - lift
    return torch.where(values.isnan(), values, rounded.copysign(values))
