"""Binary search inside a kernel."""

import triton
import triton.language as tl

from recloom.embedding.kernels.gpu.records import FEATURE_WIDTH, FIRST_BAG


@triton.jit
def last_at_most(
    values: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    stride: tl.constexpr = 1,
    through: tl.tensor = None,
) -> tl.tensor:
    """The last of `count` rising values that is at most `target`, or else 0.

    With `through`, the values are positions in that. Unsorted values still give a number in range.
    """
    low = (target * 0).to(tl.int32)
    while count > 1:
        half = count // 2
        value = tl.load(values + (low + half) * stride)
        if through is not None:
            value = tl.load(through + value)
        low = tl.where(value <= target, low + half, low)
        count -= half
    return low


@triton.jit
def feature_of(features: tl.tensor, count: tl.tensor, bag: tl.tensor) -> tl.tensor:
    return last_at_most(features + FIRST_BAG, count, bag, FEATURE_WIDTH)
