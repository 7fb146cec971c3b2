"""How an optimizer groups a model's tables.

A parameter group is PyTorch's: tables that share their settings. An update group is the part of one
that a single kernel launch can update.
"""

import itertools
import warnings
import zlib
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from recloom._torch import private
from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.interface import Tables, Targets
from recloom.embedding.operator.batched import BatchedEmbedding, operators_in
from recloom.errors import suggest

Group = dict[str, Any]

_STEP = itemgetter("step")
_WATCHED_STEPS = 16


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


class UpdateGroup:
    """One kernel launch updates these tables, which have the same settings and step count.

    It is kept between steps: checking it is far cheaper than preparing each table again.
    """

    def __init__(
        self,
        group: Group,
        tables: Tables,
        states: dict[int, dict[str, Any]],
        names: list[str],
    ) -> None:
        self.group, self._steps = group, 0
        self._states, self._names = list(states.values()), names
        self._weights = [tables.weights[number] for number in states]
        self._parameters = [tables.parameters[number] for number in states]
        self._addresses = self._state_addresses()
        self._rounds = any(weight.dtype != torch.float32 for weight in self._weights)
        tensors = [{name: state[name].detach() for name in names} for state in self._states]
        self.targets = Targets(tables, list(states), tensors)

    def _state_addresses(self) -> list[int]:
        tensors = (map(itemgetter(name), self._states) for name in self._names)
        return [*map(torch.Tensor.data_ptr, itertools.chain(*tensors))]

    def is_current(self) -> bool:
        """Whether the optimizer's state, which users may edit, is still what this was made from."""
        try:
            steps = {*map(_STEP, self._states)}
            return len(steps) == 1 and self._state_addresses() == self._addresses
        except KeyError:
            return False

    @property
    def next_step(self) -> int:
        return int(self._states[0]["step"]) + 1

    @property
    def seed(self) -> int | None:
        """The next step's seed for stochastic rounding."""
        if not (self._rounds and self.group["stochastic_rounding"]):
            return None
        return int(rounding.mix(zlib.crc32(f"{self.group['seed']} {self.next_step}".encode())))

    def advance(self) -> None:
        """Record that the kernels have updated the tables."""
        private.increment_versions(self._weights)
        step = self.next_step
        for state in self._states:
            state["step"] = step
        # Asking every table on every step would be a twentieth of a small one.
        self._steps += 1
        is_due = self._steps < _WATCHED_STEPS or not self._steps % _WATCHED_STEPS
        if is_due and any(parameter.grad is not None for parameter in self._parameters):
            warnings.warn(
                "A table has a dense .grad, from using its weight outside a lookup. Sparse "
                "optimizers do not apply that: give the table to a torch.optim optimizer too.",
                stacklevel=1,
            )

    def retreat(self) -> None:
        """Take back the count of a step that a GPU withheld."""
        for state in self._states:
            state["step"] -= 1
