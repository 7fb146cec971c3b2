"""What all sparse optimizers share: finding tables, keeping state and running a step."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from recloom._torch import private
from recloom._torch.uncompiled import uncompiled
from recloom.embedding.kernels import select
from recloom.embedding.kernels.interface import Tables
from recloom.embedding.kernels.rules import Operand, Rule, Setting
from recloom.embedding.operator.base import TableModule
from recloom.embedding.operator.batched import BatchedEmbedding
from recloom.embedding.optim.groups import Group, UpdateGroup, find_tables, make_groups
from recloom.embedding.optim.norms import NormMeter
from recloom.embedding.optim.settings import check_settings, unchangeable
from recloom.embedding.store.table import Table
from recloom.profiler import annotate

# PyTorch adds "differentiable" to the defaults of an optimizer that is copied.
_NOT_FOR_RULES = frozenset({"seed", "stochastic_rounding", "betas", "differentiable"})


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
    _elementwise: ClassVar[bool] = False  # whether the rule treats each column by itself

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
        self._trained = find_tables(module, tables)
        self._check_rows_are_whole()
        if seed is None:
            seed = self._trained[0][0]._default_seed() if self._trained else 0
        defaults = defaults | {
            "clip_value": clip_value,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        named = [
            (op.tables[i].name, op.weight(op.tables[i].name))
            for op, numbers in self._trained
            for i in sorted(numbers)
        ]
        super().__init__(make_groups(named, defaults, per_table or {}), defaults)
        self._claim_tables()

    def _check_rows_are_whole(self) -> None:
        for operator, numbers in [] if self._elementwise else self._trained:
            for number in sorted(numbers & operator._split_by_column):
                raise ValueError(self._needs_whole_rows(operator.tables[number].name))

    @classmethod
    def _needs_whole_rows(cls, table: str) -> str:
        return (
            f"Table {table!r} cannot be split by columns, because {cls.__name__} works on whole "
            "rows. Split it by rows, or train it with SGD, Adagrad or Adam."
        )

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        """Return the new value of row `w`, whose summed gradient is `g`, under settings `s`."""
        raise NotImplementedError

    def _settings(self, group: Group, step: int) -> dict[str, Setting]:
        """Return what the rule reads on a table's `step`-th update."""
        settings: dict[str, Setting] = {}
        for name in self.defaults:
            if name not in _NOT_FOR_RULES:
                value = group[name]
                settings[name] = value if value is None or isinstance(value, bool) else float(value)
        settings["weight_decay"] = settings.get("weight_decay") or None  # compiles it away
        return settings

    def _claim_tables(self) -> None:
        self._last_update_groups: dict[BatchedEmbedding, tuple[object, list[UpdateGroup]]] = {}
        self._norm_meter = NormMeter()
        self._sound_groups: list[Group | None] = []  # These copies have passed `check_settings`.
        ids = frozenset(id(weight) for group in self.param_groups for weight in group["params"])
        for operator, _ in self._trained:
            operator._pending.owners[self] = ids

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

    @uncompiled
    def grad_norm(self) -> torch.Tensor:
        """Return the 2-norm that the tables' gradients would have as dense tensors.

        It costs about a step, a pass over four bytes for each row of the tables, and that memory.
        """
        totals = []
        for operator, numbers in self._trained:
            squares: dict[int, torch.Tensor] = {}
            with operator._pending.lock:
                for gradients, waiting in operator._pending.waiting_for(numbers):
                    squares |= self._norm_meter.squared(operator, gradients, waiting)
            totals.append(operator._squared_norm(squares))
        return torch.stack([total.to(totals[0].device) for total in totals]).sum().sqrt()

    @uncompiled
    def scale_grad(self, factor: float | torch.Tensor) -> None:
        """Multiply the gradients that wait for the next step."""
        for operator, numbers in self._trained:
            operator._pending.scale(numbers, factor)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply, and use up, the gradients of every backward pass since the last step."""
        if private.has_step_hooks(self) or private.is_profiling():
            return self.profile_hook_step(SparseOptimizer._step)(self, closure)
        return self._step(closure)

    # Stops PyTorch wrapping every step in a profiler range, which is a tenth of a small step.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self.param_groups != self._sound_groups:
            for group in self.param_groups:
                check_settings(group)
            self._sound_groups = [*map(unchangeable, self.param_groups)]
        rule = _with_clipping(self._rule)
        for operator, numbers in self._trained:
            pending = operator._pending
            with pending.lock:
                for gradients, waiting in pending.waiting_for(numbers):
                    tables = operator._checked_tables()
                    device = tables.weights[0].device
                    kernels, lookups = select(operator.kernels, device), 0
                    for gradient in gradients:
                        lookups += gradient.lookups.rows.numel()
                        if gradient.values.device != device:
                            raise RuntimeError("The tables moved after backward. Call zero_grad().")
                    for update in self._update_groups(operator, tables, waiting):
                        settings = self._settings(update.group, update.next_step)
                        with annotate("recloom.embedding_update", lookups=lookups):
                            kernels.update(gradients, update.targets, rule, settings, update.seed)
                        update.advance()
                        operator._fault_log.note_update(update.retreat)
                        pending.clear(update.targets.numbers, applied=True)
        return loss

    def _update_groups(
        self, operator: BatchedEmbedding, tables: Tables, numbers: frozenset[int]
    ) -> list[UpdateGroup]:
        """Group these tables for the kernels, or reuse the last grouping if nothing has changed."""

        known, update_groups = self._last_update_groups.get(operator, (None, []))
        if known == (tables, numbers, self._layout()) and all(
            map(UpdateGroup.is_current, update_groups)
        ):
            return update_groups
        groups = {id(w): i for i, group in enumerate(self.param_groups) for w in group["params"]}
        members: dict[tuple[int, int], dict[int, dict[str, Any]]] = {}
        for number in sorted(numbers):
            table, weight = operator.tables[number], tables.parameters[number]
            if id(weight) not in groups:
                raise RuntimeError(
                    f"Table {table.name!r} was replaced after this optimizer was created. "
                    "Create the optimizer after loading or replacing tables."
                )
            state = self._checked_state(operator._table_module(table.name))
            members.setdefault((groups[id(weight)], state["step"]), {})[number] = state
        names = [kind.name for kind in self._states]
        update_groups = [
            UpdateGroup(self.param_groups[group], tables, states, names)
            for (group, _), states in members.items()
        ]
        self._last_update_groups[operator] = (tables, numbers, self._layout()), update_groups
        return update_groups

    def _layout(self) -> list[int]:
        return [*map(id, self.param_groups), *map(id, self.state.values())]

    def _checked_state(self, module: TableModule) -> dict[str, Any]:
        """Return a table's state, which is created on first use."""
        table, weight = module.table, module.weight
        state: dict[str, Any] = self.state[weight]
        state.setdefault("step", 0)
        for kind in self._states:
            name, shape = kind.name, kind.shape(table)
            if name not in state:
                state[name] = module.store.allocate_state(shape, weight.device)
            if state[name].device != weight.device:
                state[name] = state[name].to(weight.device)
            tensor = state[name]
            if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
                raise ValueError(
                    f"The state {name!r} of table {table.name!r} must be a contiguous float32 "
                    f"tensor of shape {list(shape)}. Change its values with copy_()."
                )
        return state

    def _row_states(self, module: TableModule) -> list[torch.Tensor]:
        """Return what is kept for each row of a table, which is nothing before its first step."""
        state = self.state.get(module.weight, {})
        return [state[kind.name] for kind in self._states if kind.name in state]

    def state_dict(self) -> dict[str, Any]:
        for operator, _ in self._trained:
            operator.synchronize()  # or the step counts could include withheld steps
        # As in `add_param_group`, PyTorch's wrapper would import TorchDynamo.
        state: dict[str, Any] = inspect.unwrap(torch.optim.Optimizer.state_dict)(self)
        modules, names, own = self._modules(), [kind.name for kind in self._states], state["state"]
        weights = (weight for group in self.param_groups for weight in group["params"])
        for key, weight in enumerate(weights):
            if own.get(key) and id(weight) in modules:
                own[key] = modules[id(weight)].state_to_save(own[key], names)
        return state

    def _modules(self) -> dict[int, TableModule]:
        """Give the tables by the `id` of their weights."""
        modules = (op._table_module(table.name) for op, _ in self._trained for table in op.tables)
        return {id(module.weight): module for module in modules}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch's version would round the state to a 16-bit table's dtype, share memory with
        # `state_dict`, and leave a file-backed table's state in RAM.
        state_dict = dict(state_dict)
        for hook in private.hooks_before_load(self):
            state_dict = hook(self, state_dict) or state_dict
        saved_groups, saved_state = state_dict["param_groups"], state_dict["state"]
        names = [group["param_names"] for group in self.param_groups]
        if (saved := [group.get("param_names") for group in saved_groups]) != names:
            raise ValueError(
                f"The saved state is for the table groups {saved}, not {names}. "
                "Create the optimizer with the same tables and per_table."
            )
        tables, entries = self._modules(), []
        for group, stored in zip(self.param_groups, saved_groups, strict=True):
            if missing := self.defaults.keys() - stored.keys() - {"differentiable"}:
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
            state = self._checked_state(tables[id(weight)])
            state["step"] = int(entry["step"])
            tables[id(weight)].load_state(state, entry, [kind.name for kind in self._states])
        for group, stored in zip(self.param_groups, saved_groups, strict=True):
            group.update(copy.deepcopy({k: v for k, v in stored.items() if k != "params"}))
        for after in private.hooks_after_load(self):
            after(self)

    def _check_saved(self, module: TableModule, entry: dict[str, Any] | None) -> None:
        if entry:
            found = {name: tuple(value.shape) for name, value in entry.items() if name != "step"}
            table = module.table
            rows = module.saved_rows(max((x[0] for x in found.values() if x), default=0))
            wanted = {kind.name: (rows, *kind.shape(table)[1:]) for kind in self._states}
            if found != wanted or "step" not in entry:
                raise ValueError(
                    f"The saved state of table {table.name!r} holds {found}, but "
                    f"{type(self).__name__} needs {wanted} and a step count."
                )


@functools.cache
def _with_clipping(rule: Rule) -> Rule:
    def clipped(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        return rule(
            w, g if s.clip_value is None else g.clamp(-s.clip_value, s.clip_value), state, s
        )

    return clipped
