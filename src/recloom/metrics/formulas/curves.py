"""The metrics that sweep a threshold over the scores."""

import math

import numpy as np

from recloom._native.compiler import loop
from recloom.metrics.definitions import Array, Curve, Value

_GRID = 999  # TorchRec tries 1,000 even thresholds from 0 to 1


def auc(curve: Curve) -> float:
    return float(_auc(curve.negative, curve.positive))


@loop
def _auc(negative: Array, positive: Array) -> float:
    area = negatives = positives = 0.0
    for place in range(len(negative)):
        area += positive[place] * (negatives + negative[place] / 2)  # a tie counts for half
        negatives += negative[place]
        positives += positive[place]
    return area / (positives * negatives)


def _from_the_top(curve: Curve) -> tuple[Array, Array]:
    """The true positives and the precision with each score as the threshold, highest first."""
    hits = curve.positive[::-1].cumsum()
    return hits, hits / (hits + curve.negative[::-1].cumsum())


def auprc(curve: Curve) -> float:
    _, precision = _from_the_top(curve)
    return float((curve.positive[::-1] * precision).sum() / curve.positive.sum())


def threshold(curve: Curve, target: float) -> Value:
    """The lowest threshold whose precision reaches the target, and what it gives."""
    hits, precision = _from_the_top(curve)
    reached = np.flatnonzero(precision >= target * (1 - 1e-12))  # 9 of 10 must reach 0.9
    if not len(reached):
        return dict.fromkeys(("", "precision", "recall"), math.nan)
    last, scores = reached[-1], curve.scores[::-1].astype(np.float64)
    # Any threshold down to the next lower score picks the same rows.
    lower = scores[last + 1] if last + 1 < len(scores) else -math.inf
    on_grid = max(0, np.floor(lower * _GRID) + 1) / _GRID
    return {
        "": on_grid if lower < on_grid <= scores[last] else scores[last],
        "precision": precision[last],
        "recall": hits[last] / hits[-1],
    }
