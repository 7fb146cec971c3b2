"""Checking a call's input, and saying exactly what is wrong with it."""

import functools
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch

from recloom.embedding.kernels.interface import SKIPPED, Kernels, Lookups
from recloom.embedding.layout import Features, Layout, Records

INTEGER_DTYPES = (torch.int32, torch.int64)
MAX_IDS = 2**31 - 1

_side_by_side = functools.lru_cache(maxsize=256)(Layout.side_by_side)


def check_integer_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in INTEGER_DTYPES:
        raise TypeError(f"{name} must be torch.int32 or torch.int64, got {dtype!r}.")
    return dtype


def check_vector(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    if tensor.dim() != 1 or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a flat dense tensor, got shape {list(tensor.shape)}.")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it to {device}.")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, laid out in memory as the kernels expect."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def check_call(
    kernels: Kernels,
    features: Features,
    device: torch.device,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    batch_sizes: Sequence[int] | None,
) -> Lookups:
    """A private, checked copy of the input. Bad ids are marked and counted; all else raises."""
    for name, tensor in (("indices", indices), ("offsets", offsets)):
        check_vector(name, tensor, device)
        check_integer_dtype(name, tensor.dtype)
    ids = indices.numel()
    if ids > MAX_IDS:
        raise ValueError(f"A call takes at most {MAX_IDS:,} ids, got {ids:,}. Split the batch.")
    if weights is not None:
        check_vector("per_sample_weights", weights, device)
        if weights.numel() != ids or not weights.is_floating_point():
            raise ValueError(
                f"per_sample_weights must hold one float for each of the {ids} ids, got "
                f"{weights.numel()} of {weights.dtype}."
            )
        weights = plain(weights.detach().to(torch.float32, copy=True))

    sizes = check_batch_sizes(len(features), offsets.numel(), batch_sizes)
    uniform = isinstance(sizes, int)
    layout = (_side_by_side if uniform else Layout.side_by_side)(features, sizes)
    checked = kernels.check(plain(indices), plain(offsets), layout)
    if checked is None:
        raise _offsets_error(features, layout.records, offsets, ids)
    rows, own_offsets, skipped = checked
    if not (uniform and features.pooled):
        layout = layout.stacked(own_offsets)
    return Lookups(layout, rows, own_offsets, weights, skipped)


def check_batch_sizes(
    features: int, entries: int, batch_sizes: Sequence[int] | None
) -> int | list[int]:
    """The batch size, or each feature's own, given how many entries the offsets have."""
    if batch_sizes is None:
        if entries == 0 or (entries - 1) % features:
            raise ValueError(
                f"offsets has {entries} entries, but {features} features need "
                f"{features} * batch size + 1: the start of each bag, then the number of ids."
            )
        return (entries - 1) // features
    sizes = list(batch_sizes)
    if len(sizes) != features or not all(isinstance(n, Integral) and n >= 0 for n in sizes):
        raise ValueError(
            f"batch_sizes must hold a whole number, 0 or more, for each of the {features} "
            f"features; got {sizes}."
        )
    sizes = [int(size) for size in sizes]
    if sum(sizes) + 1 != entries:
        raise ValueError(
            f"offsets has {entries} entries, but batch_sizes {sizes} needs {sum(sizes) + 1}."
        )
    return sizes


def _locate(features: Features, records: Records, bag: int) -> str:
    ends = records["first_bag"] + records["bags"]
    feature = min(int(np.searchsorted(ends, bag, side="right")), len(features) - 1)
    return f"sample {bag - records['first_bag'][feature]} of {features.describe(feature)}"


def _offsets_error(
    features: Features, records: Records, offsets: torch.Tensor, ids: int
) -> ValueError:
    values = offsets.cpu().numpy()
    bad = (values < 0) | (values > ids)
    bad[1:] |= values[1:] < values[:-1]
    bad[0] |= values[0] != 0
    bad[-1] |= values[-1] != ids
    position = int(bad.argmax())
    edge = "end" if position else "start"
    before = f" after {values[position - 1]}" if position else ""
    return ValueError(
        f"offsets[{position}] is {values[position]}{before}, at the {edge} of "
        f"{_locate(features, records, max(position - 1, 0))}. Offsets must start at 0, never "
        f"fall, and end at the number of ids, {ids}."
    )


def bad_id_error(lookups: Lookups, indices: torch.Tensor) -> IndexError:
    features, records = lookups.layout.features, lookups.layout.records
    position = int((lookups.rows == SKIPPED).nonzero()[0])
    bag = int(np.searchsorted(lookups.offsets.cpu().numpy(), position, side="right")) - 1
    rows = records["rows"][np.searchsorted(records["first_bag"], bag, side="right") - 1]
    return IndexError(
        f"indices[{position}] is {int(indices[position])}, in {_locate(features, records, bag)}, "
        f"but that table's ids are 0 to {rows - 1}. Bad ids in this call: {lookups.skipped}. "
        "Fix the ids, enlarge the table, or pass bad_ids='skip' to leave them out."
    )
