"""The kernels on either side of the update's sort, which brings each row's lookups together."""

import triton
import triton.language as tl

from recloom.embedding.kernels.gpu.records import (
    FEATURE_WIDTH,
    FIRST_BAG,
    FIRST_ID,
    KIND,
    MEAN,
    REFUSED,
    SEQUENCE,
    START,
    STRIDE,
    TABLE,
)
from recloom.embedding.kernels.gpu.search import feature_of, last_at_most


@triton.jit(do_not_specialize=["ids", "bags", "count", "at", "unused"])
def make_keys(
    features: tl.tensor,
    bases: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    divisors: tl.tensor,
    gradient: tl.tensor,
    status: tl.tensor,
    fault_log: tl.tensor,
    hold: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    bags: tl.tensor,
    count: tl.tensor,
    at: tl.tensor,
    unused: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """From `at` on, write the key, gradient address and factor of each lookup of one call.

    The key is `unused` for a skipped id, for a table with no base, and for all of a withheld step.
    """
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < ids
    bag = last_at_most(offsets, bags, place)
    feature = features + feature_of(features, count, bag) * FEATURE_WIDTH
    base, row = tl.load(bases + tl.load(feature + TABLE)), tl.load(rows + place, inside, -1)
    withheld = tl.load(status + REFUSED) + tl.load(fault_log + KIND)
    if hold is not None:
        withheld += tl.load(hold).to(tl.int64)
    base = tl.where(withheld == 0, base, -1)
    key = tl.where((base >= 0) & (row != -1), base + (row.to(tl.int64) & 0xFFFFFFFF), unused)
    tl.store(keys + at + place, key, inside)

    by_id, by_bag = place - tl.load(feature + FIRST_ID), bag - tl.load(feature + FIRST_BAG)
    line = tl.where(tl.load(feature + SEQUENCE) != 0, by_id, by_bag)
    source = gradient + tl.load(feature + START) + line * tl.load(feature + STRIDE)
    tl.store(sources + at + place, source.to(tl.int64), inside)
    if scales is not None:
        scale = tl.full((BLOCK,), 1, tl.float32)
        if weights is not None:
            scale = tl.load(weights + place, inside, 0.0)
        if divisors is not None:
            scale = tl.div_rn(scale, tl.load(divisors + bag, tl.load(feature + MEAN) != 0, 1.0))
        tl.store(scales + at + place, scale, inside)


@triton.jit(do_not_specialize=["total"])
def arrange(
    order: tl.tensor,
    changes: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_scales: tl.tensor,
    starts: tl.tensor,
    runs: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Put the gradients in the keys' order, and note where each run of one key starts.

    `changes[i]` counts how often the key changes up to the lookup after `i`.
    """
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < total
    origin = tl.load(order + place, inside, 0)
    tl.store(sorted_sources + place, tl.load(sources + origin), inside)
    if scales is not None:
        tl.store(sorted_scales + place, tl.load(scales + origin), inside)
    run = tl.load(changes + place - 1, inside & (place > 0), 0)
    previous = tl.load(changes + place - 2, inside & (place > 1), 0)
    tl.store(starts + run, place, inside & ((place == 0) | (run != previous)))
    last = place == total - 1
    tl.store(starts + run + 1, place + 1, last)
    tl.store(runs + run * 0, run + 1, last)
