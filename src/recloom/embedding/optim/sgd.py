"""Gradient descent, plain and with layer-wise rate scaling."""

from types import SimpleNamespace
from typing import Unpack

from torch import nn

from recloom.embedding.kernels.rules import Operand, row_norm, where
from recloom.embedding.optim.base import SparseOptimizer, State
from recloom.embedding.optim.settings import Options


def with_decay(direction: Operand, w: Operand, s: SimpleNamespace) -> Operand:
    return direction if s.weight_decay is None else direction + s.weight_decay * w


class SGD(SparseOptimizer):
    """Plain gradient descent, with L2 decay on the rows that were looked up."""

    _elementwise = True

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.01,
        *,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(module, {"lr": lr, "weight_decay": weight_decay}, **options)

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        return w - s.lr * with_decay(g, w, s)


class LARS(SparseOptimizer):
    """Momentum, with each row's step scaled to `eta` times its norm (You et al., 2017)."""

    _states = (State("momentum_buffer"),)

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.01,
        *,
        momentum: float = 0.9,
        eta: float = 0.001,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "eta": eta, "weight_decay": weight_decay}
        super().__init__(module, defaults, **options)

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        size = row_norm(w)
        rate = s.lr * trust_ratio(s.eta * size, with_decay(row_norm(g), size, s))
        state.momentum_buffer = s.momentum * state.momentum_buffer + rate * with_decay(g, w, s)
        return w - state.momentum_buffer


def trust_ratio(weight_norm: Operand, step_norm: Operand) -> Operand:
    """Their ratio, or 1 where either is 0: a zero row must be able to move, and 0 / 0 is NaN."""
    return where(weight_norm > 0, where(step_norm > 0, weight_norm / step_norm, 1.0), 1.0)
