"""Several metrics for several tasks, updated together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from recloom.errors import suggest
from recloom.metrics.auc import Auc
from recloom.metrics.sums import FORMULAS, Sums, batch_sums

PerTask = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Task:
    """One thing that a model predicts."""

    name: str


class MetricSet:
    """Accumulates metrics over a stream of batches.

        metrics = MetricSet([Task("click")], ["auc", "ne"])
        metrics.update(predictions={"click": p}, labels={"click": y})
        metrics.compute()  # {"click/auc": 0.79, "click/ne": 0.81}

    Args:
        tasks: The tasks.
        metrics: Any of "auc", "logloss" (in nats), "ne" and "calibration".
    """

    def __init__(self, tasks: Iterable[Task], metrics: Iterable[str]) -> None:
        self.tasks, self.metrics = tuple(tasks), tuple(metrics)
        if not self.tasks or not all(isinstance(task, Task) for task in self.tasks):
            raise ValueError("Pass a non-empty list of Task objects.")
        self._names = [task.name for task in self.tasks]
        if len(set(self._names)) < len(self._names):
            raise ValueError(f"Give each task its own name; got {self._names}.")
        for metric in self.metrics:
            if metric not in (known := ["auc", *FORMULAS]):
                raise ValueError(f"There is no metric {metric!r}. {suggest(metric, known)}")
        self.reset()

    def reset(self) -> None:
        self._sums = {name: [0.0] * len(Sums._fields) for name in self._names}
        self._aucs = {name: Auc() for name in self._names if "auc" in self.metrics}

    def update(self, predictions: PerTask, labels: PerTask, weights: PerTask | None = None) -> None:
        """Add a batch. A NaN label or a zero weight leaves a row out of that task.

        Predictions are probabilities. On an error, nothing is added for any task.
        """
        weights = weights or {}
        for name in (*predictions, *labels, *weights):
            if name not in self._names:
                raise ValueError(f"There is no task {name!r}. {suggest(name, self._names)}")
            if name not in predictions or name not in labels:
                raise ValueError(f"Task {name!r} needs both predictions and labels.")
        checked = {
            name: _counted_rows(name, predictions[name], labels[name], weights.get(name))
            for name in predictions
        }
        for name, rows in checked.items():
            added = zip(self._sums[name], batch_sums(*rows).tolist(), strict=True)
            self._sums[name] = [total + value for total, value in added]
            if name in self._aucs:
                self._aucs[name].update(*rows)

    def compute(self) -> dict[str, float]:
        """Each `"<task>/<metric>"` since the last reset. An undefined value is NaN."""
        return {
            f"{name}/{metric}": self._aucs[name].compute()
            if metric == "auc"
            else FORMULAS[metric](Sums(*self._sums[name]))
            for name in self._names
            for metric in self.metrics
        }


def _counted_rows(
    task: str, predictions: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Float64 copies of the rows that count."""
    given = [predictions, labels, torch.ones_like(labels) if weights is None else weights]
    p, y, w = (tensor.detach().double().flatten() for tensor in given)
    if not len(p) == len(y) == len(w):
        raise ValueError(
            f"Task {task!r} has {len(p)} predictions, {len(y)} labels and {len(w)} weights. "
            "Pass one of each per row."
        )
    counted = ~y.isnan() & (w != 0)
    p, y, w = p[counted], y[counted], w[counted]
    for values, top, what in (
        (p, 1, "predictions must be probabilities (apply a sigmoid to logits)"),
        (y, 1, "labels must be between 0 and 1, or NaN"),
        (w, torch.finfo(w.dtype).max, "weights must be finite and at least 0"),
    ):
        if (bad := ~((values >= 0) & (values <= top))).any():
            raise ValueError(f"Task {task!r}: {what}, got {float(values[bad][0])}.")
    return p, y, w
