"""Adagrad (Duchi et al., 2011), per element and per row."""

from types import SimpleNamespace
from typing import Unpack

from torch import nn

from recloom.embedding.kernels.rules import Operand, row_mean, row_norm
from recloom.embedding.optim.base import SparseOptimizer, State
from recloom.embedding.optim.settings import Options
from recloom.embedding.optim.sgd import with_decay


class Adagrad(SparseOptimizer):
    """Adagrad with an accumulator for every element, and L2 decay."""

    _states = (State("sum"),)
    _elementwise = True

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(module, {"lr": lr, "eps": eps, "weight_decay": weight_decay}, **options)

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        g = with_decay(g, w, s)
        state.sum = state.sum + g * g
        return w - s.lr * g / (state.sum.sqrt() + s.eps)


class RowwiseAdagrad(SparseOptimizer):
    """Adagrad with one accumulator per row: the usual choice for large tables.

    Args:
        weight_decay: L2 decay or, with `decoupled_weight_decay`, the share of `lr` by which a
            row shrinks whenever it is updated.
        max_norm: Scale an updated row down to at most this norm.
    """

    _states = (State("sum", rowwise=True),)

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_norm: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "max_norm": max_norm,
        }
        super().__init__(module, defaults, **options)

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        if not s.decoupled_weight_decay:
            g = with_decay(g, w, s)
        elif s.weight_decay is not None:
            w = w * (1 - s.lr * s.weight_decay)
        state.sum = state.sum + row_mean(g * g)
        w = w - g * (s.lr / (state.sum.sqrt() + s.eps))
        if s.max_norm is not None:
            w = w * (s.max_norm / row_norm(w)).clamp(max=1.0)
        return w
