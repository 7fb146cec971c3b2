"""A snapshot in parts, one for each rank, that any other number of ranks can load."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from recloom.embedding import SparseOptimizer
from recloom.embedding.internals import dynamic_modules, state_kinds, table_modules, table_state
from recloom.embedding.operator.base import TableModule
from recloom.embedding.store.region import Region
from recloom.train.gradients import Optimizers

Tree = dict[str, Any]
_RANKS_OWN = ("hooks", "batches", "train_metrics")


def whole_weights(model: nn.Module) -> Tree:
    """Return the `state_dict`, in which a shard is replaced by a meta tensor of its whole table."""
    weights = dict(model.state_dict())
    for key, module in table_modules(model).items():
        if module.is_shard:
            weights[key] = _stand_in((module.whole.rows, module.whole.dim), module.weight.dtype)
    return weights


def of_fixed_shape(weights: Tree, model: nn.Module) -> Tree:
    """Leave out the entries of dynamic tables."""
    prefixes = tuple(dynamic_modules(model))
    return {key: value for key, value in weights.items() if not key.startswith(prefixes)}


def saved_weights(saved: Tree) -> Tree:
    """Return a checkpoint's weights, in the form that `whole_weights` gives a model's."""
    tables = saved.get("tables", {}).items()
    stand_ins = {key: _stand_in(shape, getattr(torch, dtype)) for key, (shape, dtype) in tables}
    return dict(saved["model"]) | stand_ins


def _stand_in(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def region_as_lists(region: Region) -> list[list[int]]:
    return [[each.start, each.stop, each.step] for each in region]


def region_from_lists(lists: Sequence[Sequence[int]]) -> Region:
    return Region(*(range(*each) for each in lists))


def split(snapshot: Tree, model: nn.Module, optimizers: Optimizers) -> tuple[Tree, Tree]:
    """Divide a snapshot into what is the same on all ranks, and this rank's part."""
    tables = table_modules(model)
    held = {key: m.region for key, m in tables.items() if m.weight.numel() and not m.is_copy}
    common, part = _split(snapshot, model, held, optimizers)
    common["tables"] = {
        key: [[m.whole.rows, m.whole.dim], str(m.weight.dtype).removeprefix("torch.")]
        for key, m in tables.items()
    }
    return common, part


def _split(
    snapshot: Tree,
    model: nn.Module,
    held: Mapping[str, Region],
    optimizers: Optimizers,
) -> tuple[Tree, Tree]:
    tables, dynamic = table_modules(model), dynamic_modules(model)
    common = {key: value for key, value in snapshot.items() if key not in _RANKS_OWN}
    common["model"] = of_fixed_shape(
        {k: x for k, x in snapshot["model"].items() if k not in tables}, model
    )
    common["optimizers"] = [
        own | {"state": {}} if isinstance(optimizer, SparseOptimizer) else own
        for optimizer, own in zip(optimizers, snapshot["optimizers"], strict=True)
    ]
    shards: Tree = {
        key: {"region": region_as_lists(region), "weight": snapshot["model"][key], "states": {}}
        for key, region in held.items()
    }
    for number, index, key in _trained(tables, optimizers):
        if key in held and (state := snapshot["optimizers"][number]["state"].get(index)):
            shards[key]["states"][number] = state
    own: Tree = {x: {"table": entries_under(snapshot["model"], x), "states": {}} for x in dynamic}
    for number, index, prefix in _trained(dynamic, optimizers):
        if state := snapshot["optimizers"][number]["state"].get(index):
            own[prefix]["states"][number] = state
    return common, {"shards": shards, "dynamic": own, **{key: snapshot[key] for key in _RANKS_OWN}}


def _trained(
    tables: Mapping[str, TableModule], optimizers: Optimizers
) -> Iterator[tuple[int, int, str]]:
    """Yield each sparse optimizer's number with the index and the key of each of its tables."""
    keys = {id(module.weight): key for key, module in tables.items()}
    for number, optimizer in enumerate(optimizers):
        if isinstance(optimizer, SparseOptimizer):
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            yield from ((number, n, keys[id(x)]) for n, x in enumerate(weights) if id(x) in keys)


def entries_under(weights: Mapping[str, Any], prefix: str) -> Tree:
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


def _join_dynamic(
    joined: Tree, parts: Sequence[Tree], model: nn.Module, optimizers: Optimizers
) -> None:
    for prefix, module in dynamic_modules(model).items():
        from recloom.embedding.operator.indexed import owner_of, resharded

        saved = [part["dynamic"][prefix] for part in parts]
        same = [own for own in saved if owner_of(own["table"]) == module.owner][:1]
        saved = same or [own for own in saved if owner_of(own["table"])[0] >= 0]
        table, gathered = saved[0]["table"], None
        if not same:
            table, gathered = resharded(
                [x["table"] for x in saved], module.owner, module.index.capacity
            )
        joined["model"] |= {prefix + name: tensor for name, tensor in table.items()}
        for number, index, _ in _trained({prefix: module}, optimizers):
            if all(states := [own["states"].get(number) for own in saved]):
                joined["optimizers"][number]["state"][index] = {
                    name: first
                    if gathered is None or name == "step"
                    else gathered([x[name] for x in states])
                    for name, first in states[0].items()
                }


def join(saved: Tree, model: nn.Module, optimizers: Optimizers, rank: int) -> Tree:
    """Return the snapshot as this rank would have taken it.

    The tables and their state are filled in place, and stand in the result for themselves, so that
    nothing is held twice.
    """
    tables = table_modules(model)
    if (parts := saved.get("parts")) is None:
        wholes = {key: Region.whole(module.whole) for key, module in tables.items()}
        saved, part = _split(saved, model, wholes, optimizers)
        parts = [part]
    joined = saved | {key: parts[rank if rank < len(parts) else 0][key] for key in _RANKS_OWN}
    shards: dict[str, list[Tree]] = {key: [] for key in tables}
    for part in parts:
        for key, shard in part["shards"].items():
            shards[key].append(shard | {"region": region_from_lists(shard["region"])})
    for key, module in tables.items():
        for shard in shards[key]:
            module.region.fill(module.weight, shard["region"], shard["weight"])
        joined["model"][key] = module.weight.detach()
    for number, index, key in _trained(tables, optimizers):
        module, optimizer = tables[key], optimizers[number]
        assert isinstance(optimizer, SparseOptimizer)
        for shard in shards[key] if module.weight.numel() else ():
            if state := shard["states"].get(number):
                own = table_state(optimizer, module)
                joined["optimizers"][number]["state"][index] = own
                own["step"] = state["step"]
                for kind in state_kinds(type(optimizer)):
                    module.region.fill(own[kind.name], shard["region"], state[kind.name])
    _join_dynamic(joined, parts, model, optimizers)
    return joined
