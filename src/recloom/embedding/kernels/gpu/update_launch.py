"""Launching an optimizer step: one sort for all tables, then the rule for each dim class."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.gpu import keys as key_kernels
from recloom.embedding.kernels.gpu import launching, updates
from recloom.embedding.kernels.gpu.launching import launch, programs
from recloom.embedding.kernels.gpu.tracing import traced_rule
from recloom.embedding.kernels.interface import Gradient, Targets
from recloom.embedding.kernels.rules import MAX_STATES, Recipe, Rule, Setting

NARROW_KEYS = 2**31 - 1  # the most rows that 32-bit keys can number, with one key left unused
_MAX_LOOKUPS = 2**31 - 2**20  # positions are int32, and the last program's go past the end


class _Group(NamedTuple):
    """Tables of one width and dtype. Their keys are consecutive."""

    targets: torch.Tensor
    end_key: int
    dtype: torch.dtype
    tile: dict[str, int]


class _Plan(NamedTuple):
    bases: torch.Tensor  # each table's first key, or -1 if it is not updated
    groups: list[_Group]


class _Sorted(NamedTuple):
    keys: torch.Tensor
    starts: torch.Tensor  # of each run of one key, and then the end of the last
    runs: torch.Tensor  # how many
    sources: torch.Tensor
    scales: torch.Tensor | None


def update(
    gradients: Sequence[Gradient],
    targets: Targets,
    rule: Rule,
    settings: Mapping[str, Setting],
    seed: int | None,
) -> None:
    total = sum(gradient.lookups.rows.numel() for gradient in gradients)
    if total > _MAX_LOOKUPS:
        raise ValueError(
            f"One step on a GPU takes at most {_MAX_LOOKUPS:,} ids. Use smaller batches or step "
            "more often."
        )
    if not total:
        return
    values = [gradient.values for gradient in gradients]
    plan = launching.cached(targets.cache, "plan", values[0].device, lambda: _plan(targets))
    found = _sort(gradients, plan, total)
    recipe, numbers = Recipe.of(rule, settings)
    states = targets.states[0]
    kinds = [updates.PER_ROW if x.dim() == 1 else updates.PER_ELEMENT for x in states.values()]
    kinds += [updates.ABSENT] * MAX_STATES
    gradient_align = launching.output_alignment(targets.tables.features, values)
    for group in plan.groups:
        tile = group.tile | {"GRADIENT_ALIGN": math.gcd(gradient_align, group.tile["ALIGN"])}
        small = _sum_hot(found, group, None, tile)
        large = _sum_hot(found, group, small, tile)
        launch(
            updates.apply,
            (programs(min(total, group.end_key), tile["LANES"]),),
            group.targets,
            *found,
            small,
            large,
            len(group.targets),
            group.end_key,
            ((seed or 0) ^ 2**31) - 2**31,  # as int32, or half of all seeds would compile again
            (*numbers, 0.0),
            RULE=traced_rule(recipe, tuple(states)),
            KIND0=kinds[0].value,
            KIND1=kinds[1].value,
            FORMAT=launching.FORMATS[group.dtype],
            STOCHASTIC=seed is not None and group.dtype != torch.float32,
            **tile,
        )


def _plan(targets: Targets) -> _Plan:
    tables, weights = targets.tables.features.tables, targets.tables.weights
    states = dict(zip(targets.numbers, targets.states, strict=True))
    bases, groups, key, device = [-1] * len(tables), [], 0, weights[0].device

    def kind(number: int) -> tuple[int, int]:
        return launching.width_of(tables[number]), launching.FORMATS[weights[number].dtype]

    for (width, _), members in itertools.groupby(sorted(targets.numbers, key=kind), kind):
        records, dims, tensors = [], [], []
        for number in members:
            table, weight, own = tables[number], weights[number], [*states[number].values()]
            addresses = [state.data_ptr() for state in own] + [0] * (MAX_STATES - len(own))
            records.append(
                (key, table.dim, weight.data_ptr(), rounding.salt(table.name), *addresses)
            )
            bases[number], key = key, key + table.rows
            dims.append(table.dim)
            tensors += [weight, *(state for state in own if state.dim() > 1)]
        tile = launching.tile(width, dims, tensors)
        groups.append(_Group(launching.upload(records, device), key, weight.dtype, tile))
    return _Plan(launching.upload(bases, device), groups)


def _sort(gradients: Sequence[Gradient], plan: _Plan, total: int) -> _Sorted:
    def empty(dtype: torch.dtype, size: int = total) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    device, unused, block = plan.bases.device, plan.groups[-1].end_key, launching.BLOCK
    calls = [gradient.lookups for gradient in gradients]
    scaled = any(call.weights is not None or call.layout.features.has_mean for call in calls)
    keys, sources = empty(torch.int32 if unused <= NARROW_KEYS else torch.int64), empty(torch.int64)
    scales, at = empty(torch.float32) if scaled else None, 0
    for call, values in gradients:
        if call.deferred is None:
            raise RuntimeError("The kernels were changed after the lookup. Call zero_grad().")
        (fault_log, status, divisors), ids = call.deferred, call.rows.numel()
        launch(
            key_kernels.make_keys,
            (programs(ids, block),),
            launching.features_on(device, call.layout),
            plan.bases,
            *(call.rows, call.offsets, call.weights, divisors, values),
            *(status, fault_log.record, fault_log.hold),
            *(keys, sources, scales),
            *(ids, len(call.offsets) - 1, len(call.layout.records), at, unused),
            BLOCK=block,
        )
        at += ids
    keys, order = keys.sort(stable=True)  # so that a row's terms are always added in one order
    changes = (keys[1:] != keys[:-1]).cumsum(0, dtype=torch.int32)
    found = _Sorted(
        keys,
        empty(torch.int32, total + 1),
        empty(torch.int32, 1),
        empty(torch.int64),
        empty(torch.float32) if scaled else None,
    )
    launch(
        key_kernels.arrange,
        (programs(total, block),),
        *(order, changes, sources, scales),
        *(found.sources, found.scales, found.starts, found.runs, total),
        BLOCK=block,
    )
    return found


def _sum_hot(
    found: _Sorted, group: _Group, smaller: torch.Tensor | None, tile: dict[str, int]
) -> torch.Tensor:
    stretches = len(found.keys if smaller is None else smaller) // updates.FAN.value
    sums = torch.empty(stretches, tile["WIDTH"], dtype=torch.float32, device=found.keys.device)
    launch(
        updates.sum_hot,
        (programs(stretches, tile["LANES"]),),
        *(group.targets, found.keys, found.sources, found.scales, smaller, sums),
        *(len(group.targets), group.end_key, stretches),
        **tile,
    )
    return sums
