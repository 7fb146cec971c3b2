"""What each task needs summed and kept, and how a mode divides that work."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch

from recloom.metrics.definitions import (
    ClassMetric,
    CurveMetric,
    Definition,
    Metric,
    Range,
    RowMetric,
    SegmentedMetric,
    Task,
    Term,
)
from recloom.metrics.formulas import catalog, sums

Mode = Literal["unfused", "fused_tasks", "fused_tasks_and_states"]
ROWS = 0  # the column in which every task counts its rows
_ROW_COUNT = Metric("rows", [sums.rows], float)
D = TypeVar("D", bound=Definition)


@dataclass(frozen=True, eq=False)
class Pass:
    """One reading of a batch. Tasks that hold the same object can share that reading."""

    terms: tuple[tuple[int, Term], ...]  # each with its column in the task's sums
    segmented: tuple[tuple[int, Term], ...]  # each with the first of its columns
    segments: int
    predictions: Range
    labels: Range
    first: bool  # a task's first pass also checks and keeps the rows

    def columns(self) -> list[int]:
        spread = (first + offset for first, _ in self.segmented for offset in range(self.segments))
        return [*(column for column, _ in self.terms), *spread]


class Plan:
    """A task's metrics, and where the sums of each lie."""

    def __init__(
        self, task: Task, default: Sequence[str | Metric], mode: Mode, shared: dict[object, Pass]
    ) -> None:
        """`shared` collects the passes of a set's tasks, so that equal ones are one object."""
        self.task, self.name = task, task.name
        self.metrics = _resolve(task, default if task.metrics is None else task.metrics)
        self.predictions = _overlap(metric.predictions for metric in self.metrics)
        self.labels = _overlap(metric.labels for metric in self.metrics)
        self.has_classes = bool(self.of_kind(ClassMetric))
        self.has_curves = bool(self.of_kind(CurveMetric))
        self.has_row_metrics = bool(self.of_kind(RowMetric))
        self.grouped = any(metric.grouped for metric in self.of_kind(RowMetric))
        self.segments = task.segments if self.of_kind(SegmentedMetric) else 0
        self._check()

        self.width = 0
        self.columns: dict[str, list[int]] = {}  # of each metric's terms
        self._placed: dict[tuple[Term, bool], int] = {}
        # Each metric's pass sums the terms that none before it has. The first also counts the rows.
        parts = [self._place(metric) for metric in (_ROW_COUNT, *self.summed)]
        if mode == "fused_tasks_and_states":
            parts = [[key for part in parts for key in part]]
        else:
            parts[:2] = [[key for part in parts[:2] for key in part]]
        self.passes = [self._pass(part, part is parts[0], shared) for part in parts if part]

    def of_kind(self, kind: type[D]) -> list[D]:
        return [metric for metric in self.metrics if isinstance(metric, kind)]

    @property
    def summed(self) -> list[Metric]:
        """By name, so that ranks agree on the columns in whatever order they list them."""
        return sorted(self.of_kind(Metric), key=lambda metric: metric.name)

    def all_columns(self, metric: Metric) -> list[int]:
        count = self.segments if isinstance(metric, SegmentedMetric) else 1
        return [first + offset for first in self.columns[metric.name] for offset in range(count)]

    def _place(self, metric: Metric) -> list[tuple[Term, bool]]:
        segmented = isinstance(metric, SegmentedMetric)
        keys = [(term, segmented) for term in metric.terms]
        added = [key for key in dict.fromkeys(keys) if key not in self._placed]
        for key in added:
            self._placed[key] = self.width
            self.width += self.segments if segmented else 1
        self.columns[metric.name] = [self._placed[key] for key in keys]
        return added

    def _pass(self, keys: list[tuple[Term, bool]], first: bool, shared: dict[object, Pass]) -> Pass:
        plain, segmented = (
            tuple((self._placed[key], key[0]) for key in keys if key[1] == wanted)
            for wanted in (False, True)
        )
        fields = plain, segmented, self.segments, self.predictions, self.labels, first
        return shared.setdefault(fields, Pass(*fields))

    def _check(self) -> None:
        if self.of_kind(SegmentedMetric) and not self.segments:
            raise ValueError(f"segmented_ne needs their number: Task({self.name!r}, segments=N).")
        for metric in self.metrics:
            fits = isinstance(metric, ClassMetric) or metric in (*sums.COUNTS, catalog.TOWER_QPS)
            if self.has_classes and not fits:
                raise ValueError(
                    f"Task {self.name!r} has a score per class, but {metric.name!r} needs one per "
                    "row. Give each task its own list: Task(name, metrics=[...])."
                )
            if isinstance(metric, Metric):
                _try_terms(metric)


def _resolve(task: Task, given: Sequence[str | Metric]) -> list[Definition]:
    if isinstance(given, str | Metric) or not all(
        isinstance(metric, str | Definition) for metric in given
    ):
        raise TypeError(f"Metrics must be a list of names and Metric objects, got {given!r}.")
    metrics = [catalog.find(each, task) if isinstance(each, str) else each for each in given]
    names = [metric.name for metric in metrics]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Task {task.name!r} has two metrics named {repeated[0]!r}. Drop one.")
    return metrics


def _overlap(ranges: Iterable[Range]) -> Range:
    lows, highs = zip((-sys.float_info.max, sys.float_info.max), *ranges, strict=True)
    return float(max(lows)), float(min(highs))


def _try_terms(metric: Metric) -> None:
    """Fail now, and by name, and not in the middle of an update."""
    try:
        metric.value([1.0] * len(metric.terms))
    except TypeError as error:
        raise TypeError(
            f"The formula of {metric.name!r} must take each term's sum: {error}"
        ) from error
    inputs = torch.tensor([[0.3, 0.6], [0, 1], [1, 2]], dtype=torch.float64, device="cpu")
    inputs[0].clamp_(*metric.predictions)
    inputs[1].clamp_(*metric.labels)
    for term in metric.terms:
        given = inputs[:, None].clone()
        try:
            values = term(*given)
        except Exception as error:
            error.add_note(f"This came from a term of the metric {metric.name!r}, given tensors.")
            raise
        per_row = isinstance(values, torch.Tensor) and values.shape == (1, 2)
        if not per_row or not given[:, 0].equal(inputs):
            raise ValueError(
                f"Each term of {metric.name!r} must return a tensor with a value for each row, and "
                "leave p, y and w unchanged. The sum is taken for you."
            )
