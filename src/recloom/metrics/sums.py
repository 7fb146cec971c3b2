"""The metrics that are a formula over a few running sums."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

_SMALLEST_PROBABILITY = 1e-12  # bounds the loss of one confident mistake at 27.6


class Sums(NamedTuple):
    """One task's weighted totals."""

    weight: float
    positives: float
    predictions: float
    loss: float


def batch_sums(p: torch.Tensor, y: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """The `Sums` of float64 predictions, labels and weights."""
    hit, miss = (chance.clamp(min=_SMALLEST_PROBABILITY).log() for chance in (p, 1 - p))
    return torch.stack([torch.ones_like(p), y, p, -(y * hit + (1 - y) * miss)]) @ w


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.nan


def _normalized_entropy(sums: Sums) -> float:
    """The loss, over that of always predicting the average label."""
    rate = ratio(sums.positives, sums.weight)
    if not 0 < rate < 1:
        return math.nan
    return sums.loss / sums.weight / -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))


FORMULAS: dict[str, Callable[[Sums], float]] = {
    "logloss": lambda sums: ratio(sums.loss, sums.weight),
    "ne": _normalized_entropy,
    "calibration": lambda sums: ratio(sums.predictions, sums.positives),
}
