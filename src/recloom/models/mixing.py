"""Choosing how much each member of a blend counts, and calibrating the result, on held-out rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A prior draws the weights to equal shares. It grows with the rows, since those of a log are less
# independent than their number says: a day's clicks may be on a handful of items.
_PRECISION, _PRECISION_BY_CURVATURE, _SHIFT_PRECISION = 30.0, 0.1, 1.0
_SURPRISE = 3.0  # This is in standard errors.
_STEPS, _HALVINGS = 6, 8


def fit_mix(
    members: Array,
    derivatives: Callable[[Array], Array],
    losses: Callable[[Array], Array],
    labels: Array | None = None,
) -> Array:
    """Give `[members + 1, tasks]`: the weights of `[members, rows, tasks]`, and then a shift.

    The functions are as in `trees.boosting.Examples`. `labels` numbers each task's label. The
    classes of one label share their weights, since only the differences of their logits matter.
    """
    count = len(members)
    labels = np.arange(members.shape[2]) if labels is None else labels
    together = (labels[:, None] == labels).astype(float)
    are_tied = together.sum(0) > 1
    # Each member is centered, so that changing the weights does not also shift the mean.
    curvatures = derivatives(members.mean(0))[..., 1].astype(np.float64)
    total = curvatures.sum(0) + 1e-9
    centers = (members * curvatures).sum(1) / total
    inputs = np.concatenate([members - centers[:, None], np.ones_like(members[:1])])
    prior = np.concatenate([np.full_like(centers, 1 / count), centers.mean(0, keepdims=True)])
    precision = np.full_like(prior, _SHIFT_PRECISION)
    precision[:-1] = _PRECISION + _PRECISION_BY_CURVATURE * total
    lowest = np.append(np.zeros(count), -np.inf)[:, None]  # No member counts against itself.

    def outputs(mix: Array) -> Array:
        sums: Array = np.einsum("mrt,mt->rt", inputs, mix).astype(np.float32)
        return sums

    def cost(mix: Array) -> Array:
        costs: Array = losses(outputs(mix)) + together @ (precision * (mix - prior) ** 2).sum(0) / 2
        return costs

    mix, best = prior.copy(), cost(prior)
    for _ in range(_STEPS):
        gradients, curvatures = np.moveaxis(derivatives(outputs(mix)), 2, 0)
        slope = np.einsum("mrt,rt->tm", inputs, gradients) + ((mix - prior) * precision).T
        bend = np.einsum("mrt,nrt->tmn", inputs * curvatures, inputs)
        # A weight that is pressed against its bound is held there.
        stiffness = precision.T + 1e12 * ((mix <= lowest).T & (slope > 0))
        bend += stiffness[..., None] * np.eye(count + 1)
        slope[:, :-1] = together @ slope[:, :-1]
        bend[:, :-1, :-1] = np.einsum("st,tmn->smn", together, bend[:, :-1, :-1])
        bend[are_tied, -1, :-1] = bend[are_tied, :-1, -1] = 0
        step = np.linalg.solve(bend, slope[..., None])[..., 0].T
        for _ in range(_HALVINGS):
            costs = cost(moved := np.maximum(mix - step, lowest))
            if (better := costs <= best + 1e-5 * np.abs(best)).all():
                break
            step[:, ~better] /= 2
        mix[:, better], best[better] = moved[:, better], costs[better]
    mix[-1] += _toward_base_rate(derivatives(outputs(mix)), derivatives(0 * members[0]))
    mix[-1] -= (mix[:-1] * centers).sum(0)
    return mix


def _toward_base_rate(fitted: Array, at_baseline: Array) -> Array:
    """Give the shift that takes the held-out labels' luck out of the calibration.

    Their mean differs from the training rows' by chance. As much of that is luck as the model
    leaves unexplained of their variance. A difference of many standard errors is real, and stays.
    """
    errors, plain = (each[..., 0].astype(np.float64) for each in (fitted, at_baseline))
    gap, variance = plain.sum(0), (plain**2).sum(0) + 1e-12
    unexplained = np.minimum((errors**2).sum(0) / variance, 1)
    by_chance = 1 / (1 + (gap**2 / variance / _SURPRISE**2) ** 3)
    shift: Array = by_chance * unexplained * gap / (fitted[..., 1].sum(0) + _SHIFT_PRECISION)
    return shift
