"""The language of row rules.

A row rule says how one row changes, given its summed gradient:

    def rule(weight, gradient, state, settings):
        state.total = state.total + row_mean(gradient * gradient)
        return weight - gradient * (settings.lr / (state.total.sqrt() + settings.eps))

The reference kernels call it on tensors that hold many rows. The tuned kernels call it once, on
stand-ins that emit code. So a rule may use only `+ - * /`, `>`, `.sqrt()`, `.clamp()` and
the functions here. Float settings are read at run time and cannot steer an `if`; settings that
are None, a bool or text can, and each of their combinations is compiled separately.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

Operand = Any  # a row or a per-row number: a tensor, or a code generator's stand-in
Setting = float | bool | str | None
Rule = Callable[[Operand, Operand, SimpleNamespace, SimpleNamespace], Operand]
MAX_STATES = 2


class Recipe(NamedTuple):
    """A rule, and what of its settings is fixed when it is compiled."""

    rule: Rule
    numbers: tuple[str, ...]  # the settings that are read at run time, in order
    switches: tuple[tuple[str, Setting], ...]  # the others

    @classmethod
    def of(cls, rule: Rule, settings: Mapping[str, Setting]) -> tuple["Recipe", list[float]]:
        """Return the recipe with the values of its numbers."""
        numbers = {name: value for name, value in settings.items() if isinstance(value, float)}
        switches = tuple([item for item in settings.items() if item[0] not in numbers])
        return cls(rule, tuple(numbers), switches), list(numbers.values())


def row_sum(x: Operand) -> Operand:
    return x.sum(-1, keepdim=True) if isinstance(x, torch.Tensor) else x.sum()


def row_mean(x: Operand) -> Operand:
    return row_sum(x) * (1 / x.shape[-1])


def row_norm(x: Operand) -> Operand:
    return row_sum(x * x).sqrt()


def where(condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
    """Choose between per-row numbers."""
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, chosen, otherwise)
    return condition.select(chosen, otherwise)
