"""The kernels in plain PyTorch: slow, on any device, and the definition of what is right."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch

from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.interface import (
    QUANTIZED_HEADER_BYTES,
    SKIPPED,
    Format,
    Gradient,
    Lookups,
    TableUpdate,
    id_ranges,
)
from recloom.embedding.kernels.rules import Rule
from recloom.embedding.layout import Features, Layout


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
        weights = torch.ones_like(positions) if lookups.weights is None else lookups.weights[positions]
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


def _with_blocks(gradient: Gradient) -> Iterator[tuple[_Feature, torch.Tensor]]:
    records = gradient.lookups.layout.records
    blocks = gradient.blocks.split((records["outputs"] * records["dim"]).tolist())
    for feature, block in zip(_features(gradient.lookups), blocks, strict=True):
        yield feature, block.view(-1, feature.dim)


def decode(stored: torch.Tensor, format: Format, dim: int) -> torch.Tensor:
    """Stored rows as float32."""
    if isinstance(format, torch.dtype):
        return stored.float()
    header = stored[:, :QUANTIZED_HEADER_BYTES].flatten().clone().view(torch.float16)
    scale, bias = header.view(-1, 2).float().split(1, dim=1)
    codes = stored[:, QUANTIZED_HEADER_BYTES:]
    if format == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, :dim]
    return codes.float() * scale + bias


def check_offsets(offsets: torch.Tensor, ids: int) -> torch.Tensor | None:
    if offsets[0] != 0 or offsets[-1] != ids or (offsets[1:] < offsets[:-1]).any():
        return None
    return offsets.to(torch.int32, copy=True)


def check_ids(
    indices: torch.Tensor, offsets: torch.Tensor, layout: Layout
) -> tuple[torch.Tensor, int]:
    rows = indices.to(torch.int32, copy=True)
    ranges = id_ranges(layout.records, offsets)
    for limit, begin, end in zip(layout.records["rows"].tolist(), *ranges, strict=True):
        ids = indices[begin:end].long()
        rows[begin:end][(ids < 0) | (ids >= limit)] = SKIPPED
    return rows, int((rows == SKIPPED).sum())


def forward(
    lookups: Lookups, tables: Sequence[torch.Tensor], formats: tuple[Format, ...]
) -> torch.Tensor:
    output = torch.zeros(lookups.layout.shape, dtype=torch.float32, device=lookups.rows.device)
    for feature, part in zip(_features(lookups), lookups.layout.split(output), strict=True):
        rows = decode(tables[feature.table][feature.rows], formats[feature.table], feature.dim)
        part.index_add_(0, feature.targets, rows * feature.weights).div_(feature.divisors)
    return output


def keep_gradient(lookups: Lookups, output_gradient: torch.Tensor) -> Gradient:
    parts = zip(_features(lookups), lookups.layout.split(output_gradient), strict=True)
    return Gradient(lookups, torch.cat([(part / f.divisors).flatten() for f, part in parts]))


def weights_gradient(gradient: Gradient, tables: Sequence[torch.Tensor]) -> torch.Tensor:
    result = torch.zeros_like(gradient.lookups.rows, dtype=torch.float32)
    for feature, block in _with_blocks(gradient):
        rows = tables[feature.table][feature.rows].float()
        result[feature.positions] = (rows * block[feature.targets]).sum(1)
    return result


def update(
    features: Features, gradients: Sequence[Gradient], rule: Rule, updates: Sequence[TableUpdate]
) -> None:
    parts = [part for gradient in gradients for part in _with_blocks(gradient)]
    for job in updates:
        own = [(feature, block) for feature, block in parts if feature.table == job.table]
        rows, slots = torch.cat([feature.rows for feature, _ in own]).unique(return_inverse=True)
        terms = torch.cat([block[feature.targets] * feature.weights for feature, block in own])
        summed = terms.new_zeros(len(rows), terms.shape[1]).index_add_(0, slots, terms)

        stores = {name: value.view(len(value), -1) for name, value in job.state.items()}
        state = SimpleNamespace(**{name: store[rows] for name, store in stores.items()})
        new = rule(job.weight[rows].float(), summed, state, SimpleNamespace(**job.settings))
        for name, store in stores.items():
            store[rows] = getattr(state, name)
        if job.seed is not None:
            new = _round_stochastically(new, job.weight.dtype, rows, job.seed)
        job.weight[rows] = new.to(job.weight.dtype)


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
