"""Adam (Kingma and Ba, 2015) and LAMB (You et al., 2020), with full or rowwise second moments."""

from types import SimpleNamespace
from typing import Unpack

from torch import nn

from recloom.embedding.kernels.rules import Operand, Setting, row_mean, row_norm
from recloom.embedding.optim.base import SparseOptimizer, State
from recloom.embedding.optim.groups import Group
from recloom.embedding.optim.settings import Options
from recloom.embedding.optim.sgd import trust_ratio, with_decay

_PARTIAL_ROWWISE = (State("exp_avg"), State("exp_avg_sq", rowwise=True))


def _direction(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
    square = row_mean(g * g) if s.rowwise else g * g
    state.exp_avg = s.beta1 * state.exp_avg + s.rest1 * g
    state.exp_avg_sq = s.beta2 * state.exp_avg_sq + s.rest2 * square
    rate = s.unbias1 / ((state.exp_avg_sq * s.unbias2).sqrt() + s.eps)
    return with_decay(state.exp_avg * rate, w, s)


class Adam(SparseOptimizer):
    """Adam with decoupled decay, as in AdamW. Moments move only when their row is looked up."""

    _states = (State("exp_avg"), State("exp_avg_sq"))
    _elementwise = True

    def __init__(
        self,
        module: nn.Module,
        lr: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(module, defaults, **options)

    def _settings(self, group: Group, step: int) -> dict[str, Setting]:
        settings = super()._settings(group, step) | {"rowwise": self._states[1].rowwise}
        # Worked out here in float64: in float32, 1 - 0.999 keeps only four digits.
        for number, beta in enumerate(map(float, group["betas"]), start=1):
            settings[f"beta{number}"] = beta
            settings[f"rest{number}"] = 1 - beta
            settings[f"unbias{number}"] = 1 / (1 - beta**step)
        return settings

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        return w - s.lr * _direction(w, g, state, s)


class PartialRowwiseAdam(Adam):
    """Adam with one second moment per row, which halves the state."""

    _elementwise = False
    _states = _PARTIAL_ROWWISE


class LAMB(Adam):
    """Adam's direction, with each row's step scaled to `lr` times its norm."""

    _elementwise = False

    @staticmethod
    def _rule(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
        direction = _direction(w, g, state, s)
        return w - direction * (s.lr * trust_ratio(row_norm(w), row_norm(direction)))


class PartialRowwiseLAMB(LAMB):
    """LAMB with one second moment per row."""

    _states = _PARTIAL_ROWWISE
