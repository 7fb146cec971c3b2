"""Checking a call's input, and saying exactly what is wrong with it."""

import functools
from collections.abc import Sequence

import torch

from recloom.embedding.kernels import faults
from recloom.embedding.kernels.interface import SKIPPED, Kernels, Lookups
from recloom.embedding.kernels.layout import Features, Layout
from recloom.errors import is_whole_number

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
    """Return the same values, laid out in memory as the kernels expect."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def _integers(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    check_vector(name, tensor, device)
    if tensor.dtype not in INTEGER_DTYPES:
        check_integer_dtype(name, tensor.dtype)
    return plain(tensor)


def check_call(
    kernels: Kernels,
    features: Features,
    fault_log: faults.FaultLog,
    device: torch.device,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    batch_sizes: Sequence[int] | None,
    will_split: bool,
) -> Lookups:
    """Return a private, checked copy of the input, in which skipped ids are marked."""
    indices, offsets = _integers("indices", indices, device), _integers("offsets", offsets, device)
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
    lookups = kernels.check(indices, offsets, layout, fault_log)
    if lookups is None:
        raise faults.offsets_error(layout, offsets, ids)
    if lookups.skipped:
        if not fault_log.skips:
            raise faults.id_error(layout, indices, lookups.offsets, lookups.rows == SKIPPED)
        fault_log.skipped += lookups.skipped
    if uniform and features.pooled:
        return lookups if weights is None else lookups._replace(weights=weights)
    if lookups.deferred is not None and features.row_per_id and not will_split:
        return lookups._replace(layout=layout.by_id(ids), weights=weights)
    if not features.pooled:
        fault_log.settle()  # the output's shape depends on the offsets, which must be good
    return lookups._replace(layout=layout.stacked(lookups.offsets), weights=weights)


def check_batch_sizes(
    features: int, entries: int, batch_sizes: Sequence[int] | None
) -> int | list[int]:
    """Return the batch size, or each feature's own, given how many entries the offsets have."""
    if batch_sizes is None:
        if entries == 0 or (entries - 1) % features:
            raise ValueError(
                f"offsets has {entries} entries, but {features} features need "
                f"{features} * batch size + 1: the start of each bag, then the number of ids."
            )
        return (entries - 1) // features
    sizes = list(batch_sizes)
    if len(sizes) != features or not all(is_whole_number(n, 0, or_bool=True) for n in sizes):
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
