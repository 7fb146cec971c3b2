"""Whether many tensors are finite, in less time than PyTorch takes to dispatch on each."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from recloom._native.compiler import loop
from recloom._native.intrinsics import pointer


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    spans: list[int] = []
    plain, others = [], []  # the first keeps the memory behind `spans` alive
    for tensor in tensors:
        usual = type(tensor) is torch.Tensor and tensor.dtype is torch.float32 and tensor.is_cpu
        if usual and tensor.is_contiguous() and (address := tensor.data_ptr()):
            spans += address, tensor.numel()
            plain.append(tensor)
        else:
            others.append(tensor)
    if spans and not _finite(np.array(spans, np.int64)):
        return False
    # A norm is finite only if every element is. One that overflows gets a closer look.
    return (
        not others
        or math.isfinite(torch.nn.utils.get_total_norm(others).item())
        or all(tensor.isfinite().all() for tensor in others)
    )


@loop
def _finite(spans: NDArray[np.int64]) -> bool:
    """`spans` alternates the address and the count of some float32s."""
    carried = np.uint32(0)
    for place in range(0, len(spans), 2):
        bits = pointer(spans[place], np.uint32)
        for index in range(spans[place + 1]):
            # Only an exponent of all ones carries into the top bit.
            carried = np.uint32(carried | ((bits[index] & 0x7F800000) + 0x00800000))
    return bool(carried < 0x80000000)
