"""How tasks and metrics are described."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Term = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Range = tuple[float, float]
Array = NDArray[Any]
# A metric with several results names each; "" stands for the metric itself.
Value = float | Mapping[str, float]

FINITE: Range = (-math.inf, math.inf)
NOT_NEGATIVE: Range = (0, math.inf)
UNIT: Range = (0, 1)


@dataclass(frozen=True)
class Definition:
    """What all kinds of metric have: a name, and the inputs for which they are meaningful."""

    name: str
    _: KW_ONLY
    predictions: Range = FINITE
    labels: Range = FINITE


@dataclass(frozen=True)
class Metric(Definition):
    """A metric that is a formula over sums.

        brier = Metric(
            "brier",
            [lambda p, y, w: w * (p - y) ** 2, lambda p, y, w: w],
            lambda error, weight: error / weight,
        )

    Args:
        name: Its part of the result's key.
        terms: Pure functions from float64 tensors of predictions, labels and weights to a value for
            each row. Masked rows come with harmless values, and are left out of the sum.
        formula: Takes the sum of each term. Division by zero, and the like, gives NaN.
        predictions: The lowest and highest prediction to accept.
        labels: Likewise for labels.
    """

    terms: Sequence[Term]
    formula: Callable[..., Value]

    def __post_init__(self) -> None:
        _check_name("metric", self.name)
        if "/" in self.name or self.name.startswith("window_"):
            raise ValueError(f"Rename {self.name!r}: '/' and 'window_' are parts of result keys.")
        terms = tuple(self.terms) if isinstance(self.terms, Sequence) else ()
        if not terms or not all(map(callable, (*terms, self.formula))):
            raise TypeError(
                f"Metric {self.name!r} needs a list of functions of (p, y, w), and then a function "
                "of their sums."
            )
        if not all(low <= high for low, high in (self.predictions, self.labels)):
            raise ValueError(f"Metric {self.name!r}: give each range as (lowest, highest).")
        object.__setattr__(self, "terms", terms)

    def value(self, sums: Sequence[float] | Array) -> Value:
        try:
            with np.errstate(all="ignore"):
                return self.formula(*np.asarray(sums))
        except (ArithmeticError, ValueError):  # such as math.log(0)
            return math.nan


class SegmentedMetric(Metric):
    """Its sums are kept for each segment."""


class ClassMetric(Metric):
    """Its task has a score per class. Its terms see what `batch.rank_classes` makes of them."""


class Curve(NamedTuple):
    """The distinct scores in rising order, and each class's weight at each."""

    scores: Array
    negative: Array
    positive: Array


@dataclass(frozen=True)
class CurveMetric(Definition):
    """A function of how the two classes are spread over the scores."""

    formula: Callable[[Curve], Value]


class Rows(NamedTuple):
    """Rows that count, as float64. `groups` is all zeros for a metric that is not grouped."""

    p: Array
    y: Array
    w: Array
    groups: Array


@dataclass(frozen=True)
class RowMetric(Definition):
    """A function of the rows themselves, for what no summary of fixed size can give."""

    formula: Callable[[Rows], Value]
    grouped: bool = True


class RateMetric(Definition):
    """Rows per second."""


@dataclass(frozen=True)
class Task:
    """One thing that a model predicts.

    Args:
        name: Its key in the dictionaries given to `update`.
        metrics: Its own metrics, in place of the set's.
        threshold: For accuracy, precision and recall, the lowest prediction that means "positive".
        negative_rate: For the recalibrated metrics, the share of negatives that sampling kept.
        segments: For segmented_ne, how many segments there are.
    """

    name: str
    metrics: Sequence[str | Metric] | None = None
    _: KW_ONLY
    threshold: float = 0.5
    negative_rate: float = 1.0
    segments: int = 0

    def __post_init__(self) -> None:
        _check_name("task", self.name)
        # NumPy's and PyTorch's scalars, and generators, would fail only when they are used again.
        plain: dict[str, Any] = {
            "threshold": float,
            "negative_rate": float,
            "segments": operator.index,
        }
        if self.metrics is not None and not isinstance(self.metrics, str | Metric):
            plain["metrics"] = tuple
        for option, convert in plain.items():
            object.__setattr__(self, option, convert(getattr(self, option)))
        for valid, rule in (
            (math.isfinite(self.threshold), "threshold must be finite"),
            (0 < self.negative_rate < math.inf, "negative_rate must be finite and above 0"),
            (self.segments >= 0, "segments must be a count"),
        ):
            if not valid:
                raise ValueError(f"Task {self.name!r}: {rule}.")


def _check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A {kind}'s name must be a non-empty string, got {name!r}.")
