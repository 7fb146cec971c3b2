"""The metrics that are a formula over sums. Metrics that share a term share its sum."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from recloom.metrics.definitions import UNIT, ClassMetric, Metric, SegmentedMetric, Term

_SMALLEST_PROBABILITY = 1e-12  # bounds the loss of one confident mistake at 27.6
# A variance below this share of the labels' mean square is rounding error in their float64 sums.
_SMALLEST_VARIANCE = 1e-12


def rows(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w > 0


def missing(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    """The one term that is summed over masked rows too."""
    return torch.where(y.isnan() & (w > 0) & (w < math.inf), w, 0)


def weight(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w


def labels(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * y


def unweighted_labels(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return y


def squared_labels(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * y * y


def predictions(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * p


def squared_error(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * (p - y) ** 2


def squared_error_of_one(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * (1 - y) ** 2


def absolute_error(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * (p - y).abs()


def _floored(chance: Tensor) -> Tensor:
    return chance.clamp(min=_SMALLEST_PROBABILITY)


def unweighted_loss(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    # By the likelier label and the other. With labels of 0 and 1, the second logarithm is skipped.
    yes = y > 0.5
    likelier = torch.where(yes, y, 1 - y) * _floored(torch.where(yes, p, 1 - p)).log()
    return -likelier - torch.xlogy(torch.where(yes, 1 - y, y), _floored(torch.where(yes, 1 - p, p)))


def loss(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * unweighted_loss(p, y, w)


def positive_loss(p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return -w * y * _floored(p).log()


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator


def root_of_ratio(numerator: float, denominator: float) -> float:
    return math.sqrt(numerator / denominator)


def normalized_entropy(loss: float, positives: float, weight: float) -> float:
    """The loss, over that of always predicting the average label."""
    rate = positives / weight
    return float(loss / weight / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)))


def r_squared(error: float, labels: float, squares: float, weight: float) -> float:
    spread = squares - labels * labels / weight
    return 1 - error / spread if spread > _SMALLEST_VARIANCE * squares else math.nan


_probabilistic = functools.partial(Metric, predictions=UNIT, labels=UNIT)

COUNTS = (
    Metric("rows", [rows], float),
    Metric("weight", [weight], float),
    Metric("missing_labels", [missing], float),
)
PLAIN = (
    *COUNTS,
    _probabilistic("ne", [loss, labels, weight], normalized_entropy),
    _probabilistic("positive_ne", [positive_loss, labels, weight], normalized_entropy),
    _probabilistic("unweighted_ne", [unweighted_loss, unweighted_labels, rows], normalized_entropy),
    _probabilistic("logloss", [loss, weight], ratio),
    _probabilistic("calibration", [predictions, labels], ratio),
    SegmentedMetric(
        "segmented_ne", [loss, labels, weight], normalized_entropy, predictions=UNIT, labels=UNIT
    ),
    Metric("ctr", [labels, weight], ratio),
    Metric("positives", [labels], float, labels=UNIT),
    Metric("weighted_avg", [predictions, weight], ratio),
    Metric("mse", [squared_error, weight], ratio),
    Metric("rmse", [squared_error, weight], root_of_ratio),
    Metric("nmse", [squared_error, squared_error_of_one], ratio),
    Metric("mae", [absolute_error, weight], ratio),
    Metric("r2", [squared_error, labels, squared_labels, weight], r_squared),
)


def _chosen(lowest: float, p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return torch.where(p >= lowest, w, 0)


def _hits(lowest: float, p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return _chosen(lowest, p, y, w) * y


def _correct(lowest: float, p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return w * torch.where(p >= lowest, y, 1 - y)


def _corrected(term: Term, negative_rate: float, p: Tensor, y: Tensor, w: Tensor) -> Tensor:
    return term(p / (p + (1 - p) / negative_rate), y, w)


def _in_top(k: int, higher: Tensor, tied: Tensor, w: Tensor) -> Tensor:
    return w * ((k - higher) / tied).clamp(min=0, max=1)


# These are cached so that tasks with equal settings get the same terms, and are summed together.
@functools.cache
def at_threshold(threshold: float) -> tuple[Metric, ...]:
    # A float32 0.7 is a little less than 0.7, and must reach it all the same.
    lowest = min(threshold, float(np.float32(threshold)))
    chosen, hits, correct = (functools.partial(term, lowest) for term in (_chosen, _hits, _correct))
    return (
        _probabilistic("accuracy", [correct, weight], ratio),
        _probabilistic("precision", [hits, chosen], ratio),
        _probabilistic("recall", [hits, labels], ratio),
    )


@functools.cache
def recalibrated(negative_rate: float) -> tuple[Metric, ...]:
    losses, scores = (functools.partial(_corrected, t, negative_rate) for t in (loss, predictions))
    return (
        _probabilistic("recalibrated_ne", [losses, labels, weight], normalized_entropy),
        _probabilistic("recalibrated_calibration", [scores, labels], ratio),
    )


@functools.cache
def multiclass_recall(name: str, k: int) -> Metric:
    return ClassMetric(name, [functools.partial(_in_top, k), weight], ratio, labels=(1, math.inf))
