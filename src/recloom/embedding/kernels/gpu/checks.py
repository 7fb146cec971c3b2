"""The kernels that check a call, and note its first fault for the host to read later."""

import triton
import triton.language as tl

from recloom.embedding.kernels.gpu.records import (
    BAD_ID,
    BAD_IDS,
    BAD_OFFSETS,
    BEFORE,
    CALL,
    COUNT,
    FEATURE_WIDTH,
    FIRST_BAD_ID,
    FIRST_BAD_OFFSET,
    FIRST_BAG,
    IDS,
    IN_FEATURE,
    KIND,
    LAST,
    POSITION,
    REFUSED,
    ROWS,
    SAMPLE,
    SKIPPED,
    VALUE,
)
from recloom.embedding.kernels.gpu.search import feature_of, last_at_most


@triton.jit(do_not_specialize=["ids", "bags", "count"])
def check(
    indices: tl.tensor,
    offsets: tl.tensor,
    features: tl.tensor,
    rows: tl.tensor,
    own_offsets: tl.tensor,
    status: tl.tensor,
    ids: tl.tensor,
    bags: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Make the 32-bit copies. A bad id becomes -1; with bad offsets, no bag will be read."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place <= bags
    offset = tl.load(offsets + place, inside, 0).to(tl.int64)
    before = tl.load(offsets + place - 1, inside & (place > 0), 0).to(tl.int64)
    bad = (offset < 0) | (offset > ids) | (offset < before)
    bad = bad | ((place == 0) & (offset != 0)) | ((place == bags) & (offset != ids))
    tl.store(own_offsets + place, tl.where(bad, 0, offset).to(tl.int32), inside)
    first = tl.max(tl.where(bad & inside, LAST - place, 0))
    if first > 0:
        tl.atomic_max(status + FIRST_BAD_OFFSET, first)

    inside = place < ids
    feature = last_at_most(features + FIRST_BAG, count, place, FEATURE_WIDTH, offsets)
    row = tl.load(indices + place, inside, 0).to(tl.int64)
    bad = inside & ((row < 0) | (row >= tl.load(features + feature * FEATURE_WIDTH + ROWS)))
    tl.store(rows + place, tl.where(bad, -1, row).to(tl.int32), inside)
    first = tl.max(tl.where(bad, LAST - place, 0))
    if first > 0:
        tl.atomic_max(status + FIRST_BAD_ID, first)
        tl.atomic_add(status + BAD_IDS, tl.sum(bad.to(tl.int64)))


@triton.jit(do_not_specialize=["ids", "bags", "count", "call", "skips"])
def note(
    indices: tl.tensor,
    offsets: tl.tensor,
    features: tl.tensor,
    status: tl.tensor,
    fault_log: tl.tensor,
    ids: tl.tensor,
    bags: tl.tensor,
    count: tl.tensor,
    call: tl.tensor,
    skips: tl.tensor,
) -> None:
    """Copy all that the error needs: by the time it is raised, the input may have been refilled."""
    bad_offset, bad_ids = tl.load(status + FIRST_BAD_OFFSET), tl.load(status + BAD_IDS)
    if (bad_offset > 0) | ((bad_ids > 0) & (skips == 0)):
        tl.store(status + REFUSED, 1)
        if tl.load(fault_log + KIND) == 0:
            if bad_offset > 0:
                position = LAST - bad_offset
                bag = tl.maximum(position - 1, 0)
                tl.store(fault_log + VALUE, tl.load(offsets + position))
                tl.store(fault_log + BEFORE, tl.load(offsets + bag))
            else:
                position = LAST - tl.load(status + FIRST_BAD_ID)
                bag = last_at_most(offsets, bags, position).to(tl.int64)
                tl.store(fault_log + VALUE, tl.load(indices + position))
            feature = feature_of(features, count, bag)
            tl.store(fault_log + POSITION, position)
            tl.store(fault_log + IN_FEATURE, feature)
            tl.store(
                fault_log + SAMPLE, bag - tl.load(features + feature * FEATURE_WIDTH + FIRST_BAG)
            )
            tl.store(fault_log + COUNT, bad_ids)
            tl.store(fault_log + IDS, ids)
            tl.store(fault_log + CALL, call)
            tl.store(fault_log + KIND, tl.where(bad_offset > 0, BAD_OFFSETS, BAD_ID))
    elif bad_ids > 0:
        tl.atomic_add(fault_log + SKIPPED, bad_ids)
