"""The kernels that sum each row's gradients and apply a row rule, with no atomics.

One lane owns one row. So that a hot row does not keep its lane for long, other programs first sum
every aligned stretch of FAN lookups that has one key, and then every stretch of FAN such sums. The
lane adds the largest sums that fit its run, and single lookups only at the run's two ends.
"""

import triton
import triton.language as tl

from recloom.embedding.kernels.gpu import rows as stored
from recloom.embedding.kernels.gpu.records import (
    BASE,
    FLOAT32,
    SALT,
    STATE0,
    STATE1,
    TARGET_DIM,
    TARGET_WIDTH,
    WEIGHT,
)
from recloom.embedding.kernels.gpu.search import last_at_most

FAN = tl.constexpr(32)
ABSENT, PER_ROW, PER_ELEMENT = map(tl.constexpr, range(3))  # the kinds of state
_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def _add(
    total: tl.tensor,
    begin: tl.tensor,
    gap: tl.tensor,
    resume: tl.tensor,
    end: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    dim: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Add the terms from `begin` to `gap` and from `resume` to `end`: lookups, or else `sums`."""
    columns = tl.arange(0, total.shape[1])[None, :]
    terms = gap - begin + end - resume
    longest = tl.max(terms)
    done = longest * 0
    while done < longest:
        for ahead in tl.static_range(_IN_FLIGHT):
            place, present = begin + done + ahead, done + ahead < terms
            place = tl.where(place < gap, place, place - gap + resume)
            if sums is None:
                source = stored.pointer(tl.load(sources + place, present, 0), tl.float32, ALIGN)
                term = tl.load(source + columns, present & (columns < dim), 0.0)
                if scales is not None:
                    term *= tl.load(scales + place, present, 0.0)
            else:
                term = tl.load(sums + place.to(tl.int64) * total.shape[1] + columns, present, 0.0)
            total += term
        done += _IN_FLIGHT
    return total


@triton.jit
def _whole_stretches(begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Find where those within a range begin and end. Both are equal if there are none."""
    first = tl.minimum((begin + (FAN - 1)) // FAN * FAN, end)
    return first, tl.maximum(end // FAN * FAN, first)


@triton.jit(do_not_specialize=["count", "end_key", "stretches"])
def sum_hot(
    targets: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    smaller: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    end_key: tl.tensor,
    stretches: tl.tensor,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    GRADIENT_ALIGN: tl.constexpr,
) -> None:
    """Fill `sums` for the stretches with one key: of lookups or, given those, of `smaller` sums."""
    SPAN: tl.constexpr = FAN if smaller is None else FAN * FAN
    stretch = (tl.program_id(0) * LANES + tl.arange(0, LANES))[:, None]
    key = tl.load(keys + stretch * SPAN, stretch < stretches, -1)
    hot = (key >= tl.load(targets + BASE)) & (key < end_key)
    hot = hot & (key == tl.load(keys + stretch * SPAN + (SPAN - 1), hot, -1))
    if tl.max(hot.to(tl.int32)) > 0:
        target = targets + last_at_most(targets + BASE, count, key, TARGET_WIDTH) * TARGET_WIDTH
        dim = stored.aligned(tl.load(target + TARGET_DIM), ALIGN)
        begin = stretch * FAN
        end = tl.where(hot, begin + FAN, begin)
        total = tl.full((LANES, WIDTH), 0, tl.float32)
        total = _add(total, begin, end, end, end, sources, scales, smaller, dim, GRADIENT_ALIGN)
        tl.store(sums + stretch.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :], total, hot)


@triton.jit
def _load_state(
    field: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    KIND: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    if KIND == PER_ELEMENT:
        state = stored.load(tl.load(field), row, dim, columns, live, FLOAT32, ALIGN)
    else:
        wanted = live & (KIND == PER_ROW)
        state = tl.load(stored.pointer(tl.load(field), tl.float32, 1) + row, wanted, 0.0)
    return state


@triton.jit
def _store_state(
    field: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    state: tl.tensor,
    KIND: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    if KIND == PER_ELEMENT:
        stored.store(tl.load(field), row, dim, columns, live, state, FLOAT32, ALIGN)
    elif KIND == PER_ROW:
        tl.store(stored.pointer(tl.load(field), tl.float32, 1) + row, state, live)


@triton.jit(do_not_specialize=["count", "end_key", "seed"])
def apply(
    targets: tl.tensor,
    keys: tl.tensor,
    starts: tl.tensor,
    runs: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    small_sums: tl.tensor,
    large_sums: tl.tensor,
    count: tl.tensor,
    end_key: tl.tensor,
    seed: tl.tensor,
    numbers: tl.tuple,
    RULE: tl.constexpr,
    KIND0: tl.constexpr,
    KIND1: tl.constexpr,
    FORMAT: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    GRADIENT_ALIGN: tl.constexpr,
) -> None:
    """A program takes LANES runs. Those of other launches' tables, and unused keys, are idle."""
    run = (tl.program_id(0) * LANES + tl.arange(0, LANES))[:, None]
    live = run < tl.load(runs)
    begin = tl.load(starts + run, live, 0)
    key = tl.load(keys + begin, live, -1)
    live = (key >= tl.load(targets + BASE)) & (key < end_key)
    end = tl.where(live, tl.load(starts + run + 1, live, 0), begin)
    longest = tl.max(end - begin)
    if longest > 0:
        target = targets + last_at_most(targets + BASE, count, key, TARGET_WIDTH) * TARGET_WIDTH
        row, address = key - tl.load(target + BASE), tl.load(target + WEIGHT)
        dim = stored.aligned(tl.load(target + TARGET_DIM), ALIGN)
        columns = tl.arange(0, WIDTH)[None, :]
        w = stored.load(address, row, dim, columns, live, FORMAT, ALIGN)
        state0 = _load_state(target + STATE0, row, dim, columns, live, KIND0, ALIGN)
        state1 = _load_state(target + STATE1, row, dim, columns, live, KIND1, ALIGN)

        first, last = _whole_stretches(begin, end)
        g = tl.full((LANES, WIDTH), 0, tl.float32)
        g = _add(g, begin, first, last, end, sources, scales, None, dim, GRADIENT_ALIGN)
        if longest >= FAN:
            begin, end = first // FAN, last // FAN
            first, last = _whole_stretches(begin, end)
            g = _add(g, begin, first, last, end, None, None, small_sums, dim, 1)
            end = last // FAN
            g = _add(g, first // FAN, end, end, end, None, None, large_sums, dim, 1)

        w, state0, state1 = RULE(w, g, state0, state1, numbers, dim.to(tl.float32), columns < dim)
        if STOCHASTIC:
            w = stored.round_stochastically(w, row ^ seed ^ tl.load(target + SALT), columns, FORMAT)
        # Several warps may read a row's state, and only one writes it.
        tl.debug_barrier()
        stored.store(address, row, dim, columns, live, w, FORMAT, ALIGN)
        _store_state(target + STATE0, row, dim, columns, live, state0, KIND0, ALIGN)
        _store_state(target + STATE1, row, dim, columns, live, state1, KIND1, ALIGN)
