"""The language of row rules.

A row rule says how one row changes, given its summed gradient:

    def rule(weight, gradient, state, settings):
        state.total = state.total + row_mean(gradient * gradient)
        return weight - gradient * (settings.lr / (state.total.sqrt() + settings.eps))

The reference kernels call it on tensors that hold many rows. The tuned kernels call it once, on
stand-ins that emit machine code. So a rule may use only `+ - * /`, `>`, `.sqrt()`, `.clamp()` and
the functions here. Float settings are read at run time and cannot steer an `if`; settings that
are None, a bool or text can, and each of their combinations is compiled separately.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

Operand = Any  # a row or a per-row number: a tensor, or a code generator's stand-in
Setting = float | bool | str | None
Rule = Callable[[Operand, Operand, SimpleNamespace, SimpleNamespace], Operand]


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
