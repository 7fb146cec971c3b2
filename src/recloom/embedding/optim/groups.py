"""Finding a model's tables, and sorting them into parameter groups."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from recloom.embedding.operator.batched import BatchedEmbedding, operators_in
from recloom.errors import suggest

Group = dict[str, Any]


def find_tables(
    module: nn.Module, names: Collection[str] | None
) -> list[tuple[BatchedEmbedding, frozenset[int]]]:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"A sparse optimizer takes the model itself, not {type(module).__name__}: "
            "pass `model` in place of `model.parameters()`."
        )
    operators = operators_in(module)
    if not operators:
        raise ValueError(f"{type(module).__name__} holds no BatchedEmbedding to train.")
    known = [table.name for operator in operators for table in operator.tables]
    chosen = set(known if names is None else [names] if isinstance(names, str) else names)
    _require_known("tables", chosen, known)
    found = [(op, [i for i, t in enumerate(op.tables) if t.name in chosen]) for op in operators]
    return [(operator, frozenset(numbers)) for operator, numbers in found if numbers]


def make_groups(
    named: list[tuple[str, torch.Tensor]],
    defaults: Group,
    per_table: Mapping[str, Mapping[str, Any]],
) -> list[Group]:
    _require_known("per_table", per_table, [name for name, _ in named])
    groups: dict[str | None, Group] = {None: {}}
    for name, settings in per_table.items():
        _require_known(f"per_table[{name!r}]", settings, list(defaults))
        groups[name] = dict(settings)
    for name, weight in named:
        group = groups[name if name in per_table else None]
        group.setdefault("params", []).append(weight)
        group.setdefault("param_names", []).append(name)
    return [group for group in groups.values() if "params" in group]


def _require_known(argument: str, names: Collection[str], known: list[str]) -> None:
    if unknown := sorted(set(names) - set(known), key=str):
        name = unknown[0]
        raise ValueError(f"{argument} has an unknown name, {name!r}. {suggest(str(name), known)}")
