"""What all sparse optimizers share: finding tables, keeping state and running a step."""

import copy
import functools
import zlib
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from recloom.embedding import storage
from recloom.embedding.batched import BatchedEmbedding, operators_in
from recloom.embedding.kernels import rounding, select
from recloom.embedding.kernels.interface import TableUpdate
from recloom.embedding.kernels.rules import Operand, Rule, Setting
from recloom.embedding.optim.settings import check_settings
from recloom.embedding.table import Table
from recloom.errors import suggest

Group = dict[str, Any]


class State(NamedTuple):
    """Numbers that an optimizer keeps: one per element of a table, or one per row."""

    name: str
    rowwise: bool = False

    def shape(self, table: Table) -> tuple[int, ...]:
        return (table.rows,) if self.rowwise else (table.rows, table.dim)


class SparseOptimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that updates only the rows that were looked up.

    A subclass gives a `_rule` (see `recloom.embedding.kernels.rules`) and names its `_states`.

    Args:
        module: Any module. Every `BatchedEmbedding` in it is found.
        defaults: The subclass's settings.
        clip_value: Clamp each element of a row's summed gradient to ± this.
        stochastic_rounding: Round 16-bit tables so that small updates survive on average.
        seed: Seeds that rounding. The default is `torch.initial_seed()`.
        tables: Train only the tables with these names.
        per_table: Settings that differ, by table name. Each entry becomes a parameter group.
    """

    _states: ClassVar[tuple[State, ...]] = ()

    def __init__(
        self,
        module: nn.Module,
        defaults: Group,
        *,
        clip_value: float | None = None,
        stochastic_rounding: bool = True,
        seed: int | None = None,
        tables: Collection[str] | None = None,
        per_table: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        defaults = defaults | {
            "clip_value": clip_value,
            "stochastic_rounding": stochastic_rounding,
            "seed": torch.initial_seed() if seed is None else seed,
        }
        self._trained = _find_tables(module, tables)
        named = [
            (op.tables[i].name, op.weight(op.tables[i].name))
            for op, numbers in self._trained
            for i in numbers
        ]
        super().__init__(_groups(named, defaults, per_table or {}), defaults)
        self._claim_tables()

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        """The new value of row `w`, whose summed gradient is `g`, under settings `s`."""
        raise NotImplementedError

    def _settings(self, group: Group, step: int) -> dict[str, Setting]:
        """What the rule reads on a table's `step`-th update."""
        settings: dict[str, Setting] = {}
        for name in self.defaults.keys() - {"seed", "stochastic_rounding", "betas"}:
            value = group.get(name)
            settings[name] = value if isinstance(value, bool | str | None) else float(value)
        settings["weight_decay"] = settings.get("weight_decay") or None  # compiles it away
        return dict(sorted(settings.items()))

    def _claim_tables(self) -> None:
        for operator, numbers in self._trained:
            operator._pending.owners[self] = frozenset(numbers)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trained": self._trained}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_tables()

    def add_param_group(self, param_group: Group) -> None:
        # PyTorch's version imports TorchDynamo, which doubles the time to a first step.
        own = {id(op.weight(op.tables[i].name)) for op, numbers in self._trained for i in numbers}
        own -= {id(weight) for group in self.param_groups for weight in group["params"]}
        if not own.issuperset(map(id, param_group["params"])):
            raise ValueError(
                "A sparse optimizer's tables are fixed when it is created. Use per_table= for "
                "other settings, and a torch.optim optimizer for dense parameters."
            )
        group = self.defaults | param_group
        check_settings(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that no step has used."""
        for operator, numbers in self._trained:
            operator._pending.clear(numbers)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply, and use up, the gradients of every backward pass since the last step."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step = self._step
        (torch.compiler.disable(step) if torch.compiler.is_compiling() else step)()
        return loss

    def _step(self) -> None:
        for group in self.param_groups:
            check_settings(group)
        with torch.no_grad():
            for operator, numbers in self._trained:
                with operator._pending.lock:
                    self._step_operator(operator, numbers)

    def _step_operator(self, operator: BatchedEmbedding, numbers: list[int]) -> None:
        weights, tables = operator._checked_weights(), operator.tables
        kernels = select(operator.kernels, weights[0].device)
        groups = {id(weight): group for group in self.param_groups for weight in group["params"]}
        settings: dict[tuple[int, int], dict[str, Setting]] = {}
        for gradients, waiting in operator._pending.waiting_for(numbers):
            if any(gradient.blocks.device != weights[0].device for gradient in gradients):
                raise RuntimeError("The tables moved after backward. Call zero_grad() first.")
            updates, states = [], []
            for number in waiting:
                table, weight = tables[number], weights[number]
                if (group := groups.get(id(weight))) is None:
                    raise RuntimeError(
                        f"Table {table.name!r} was replaced after this optimizer was created. "
                        "Create the optimizer after loading or replacing tables."
                    )
                state, tensors = self._checked_state(table, weight)
                step = state["step"] + 1
                if (key := (id(group), step)) not in settings:
                    settings[key] = self._settings(group, step)
                seed = None
                if weight.dtype != torch.float32 and group["stochastic_rounding"]:
                    seed = _rounding_seed(group["seed"], table.name, step)
                updates.append(TableUpdate(number, weight, tensors, settings[key], seed))
                states.append(state)
            kernels.update(operator._features, gradients, _with_clipping(self._rule), updates)
            operator._pending.clear(waiting, applied=True)
            torch.autograd.graph.increment_version([update.weight for update in updates])
            for state in states:
                state["step"] += 1

    def _checked_state(
        self, table: Table, weight: torch.Tensor
    ) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """A table's state, created on first use, and the tensors in it."""
        state = self.state[weight]
        state.setdefault("step", 0)
        tensors = {}
        for kind in self._states:
            name, shape = kind.name, kind.shape(table)
            if name not in state:
                state[name] = storage.create_state(table, shape, weight.device)
            if state[name].device != weight.device:
                state[name] = state[name].to(weight.device)
            tensor = tensors[name] = state[name]
            if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
                raise ValueError(
                    f"The state {name!r} of table {table.name!r} must be a contiguous float32 "
                    f"tensor of shape {list(shape)}. Change its values with copy_()."
                )
        return state, tensors

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch's version would round the state to a 16-bit table's dtype, share memory with
        # `state_dict`, and leave a file-backed table's state in RAM.
        saved_groups, saved_state = state_dict["param_groups"], state_dict["state"]
        names = [group["param_names"] for group in self.param_groups]
        if (saved := [group.get("param_names") for group in saved_groups]) != names:
            raise ValueError(
                f"The saved state is for the table groups {saved}, not {names}. "
                "Create the optimizer with the same tables and per_table."
            )
        tables = {id(op.weight(t.name)): t for op, _ in self._trained for t in op.tables}
        entries = []
        for group, stored in zip(self.param_groups, saved_groups, strict=True):
            if missing := self.defaults.keys() - stored.keys():
                raise ValueError(
                    f"The saved state lacks the settings {sorted(missing)}. "
                    f"It must come from a {type(self).__name__}."
                )
            check_settings(stored)
            for weight, key in zip(group["params"], stored["params"], strict=True):
                self._check_saved(tables[id(weight)], saved_state.get(key))
                entries.append((weight, saved_state.get(key)))
        for weight, entry in entries:
            if not entry:
                self.state.pop(weight, None)
                continue
            state, tensors = self._checked_state(tables[id(weight)], weight)
            state["step"] = int(entry["step"])
            for name, tensor in tensors.items():
                tensor.copy_(entry[name])
        for group, stored in zip(self.param_groups, saved_groups, strict=True):
            group.update(copy.deepcopy({k: v for k, v in stored.items() if k != "params"}))

    def _check_saved(self, table: Table, entry: dict[str, Any] | None) -> None:
        if entry:
            found = {name: tuple(value.shape) for name, value in entry.items() if name != "step"}
            wanted = {kind.name: kind.shape(table) for kind in self._states}
            if found != wanted or "step" not in entry:
                raise ValueError(
                    f"The saved state of table {table.name!r} holds {found}, but "
                    f"{type(self).__name__} needs {wanted} and a step count."
                )


def _find_tables(
    module: nn.Module, names: Collection[str] | None
) -> list[tuple[BatchedEmbedding, list[int]]]:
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
    return [(operator, numbers) for operator, numbers in found if numbers]


def _groups(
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


@functools.cache
def _with_clipping(rule: Rule) -> Rule:
    def clipped(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        return rule(w, g if s.clip_value is None else g.clamp(-s.clip_value, s.clip_value), state, s)

    return clipped


def _rounding_seed(seed: int, table: str, step: int) -> int:
    # By name, so that a table's noise does not depend on which others it is batched with.
    return int(rounding.mix(zlib.crc32(f"{seed} {table} {step}".encode())))
