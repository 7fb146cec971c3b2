"""The metrics of a job."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.errors import UserError, suggest
from recloom.features.dataset import Prepared
from recloom.job.config.sections import MetricsSettings
from recloom.job.config.stages import KnownModel
from recloom.metrics import MetricSet, Task
from recloom.metrics.formulas.catalog import only_ranks
from recloom.tasks.objective import Objective

EXACT_ROWS = 4_000_000
_ROWS_AT_ONCE = 1 << 18
_LOWER_IS_BETTER = r"(^|_)(logloss|ne|[rn]?mse|mae)$"
Mode = Literal["min", "max"]
ByLabel = Mapping[str, torch.Tensor]


class _Part(NamedTuple):
    labels: list[str]
    metrics: MetricSet


class JobMetrics:
    """Gives the metrics that only rank a model's logits, and the others its scores.

    Even in float64, every logit above 37 has a probability of exactly 1, and so they would all tie.

    Args:
        names: Each label's metrics.
        options: Those of `MetricSet`.
    """

    def __init__(self, names: Mapping[str, Sequence[str]], **options: Any) -> None:
        self._names, self._options = names, options
        split: dict[str, dict[str, list[str]]] = {}
        for label, own in names.items():
            for name in own:
                kind = "logits" if only_ranks(name) else "scores"
                split.setdefault(kind, {}).setdefault(label, []).append(name)
        self._parts = self._usual_parts = {kind: self._part(x) for kind, x in split.items()}

    def _part(self, names: Mapping[str, Sequence[str]]) -> _Part:
        tasks = [Task(label, own) for label, own in names.items()]
        return _Part(list(names), MetricSet(tasks, **self._options))

    def reset(self) -> None:
        self._parts = self._usual_parts
        for part in self._parts.values():
            part.metrics.reset()

    def update(
        self, scores: ByLabel, labels: ByLabel, /, logits: ByLabel | None = None, **more: Any
    ) -> None:
        predictions = {"scores": scores, "logits": logits or scores}
        for kind, (own, metrics) in self._parts.items():
            given = {label: predictions[kind][label] for label in own}
            try:
                metrics.update(given, {label: labels[label] for label in own}, **more)
            except ValueError as error:
                raise UserError(f"{error} If the labels are right, change metrics.extra.") from None

    def compute(self, *, local: bool = False) -> dict[str, float]:
        """The values come by label, and then in the order in which the metrics were named."""
        parts = (part.metrics.compute(local=local) for part in self._parts.values())
        values = {key: value for part in parts for key, value in part.items()}
        prefix = "window_" if self._options.get("window") else ""
        starts = [f"{label}/{prefix}{x}" for label, own in self._names.items() for x in own]
        return {k: values[k] for x in starts for k in values if x in (k, k.rpartition("/")[0])}

    def state_dict(self) -> dict[str, Any]:
        return {kind: part.metrics.state_dict() for kind, part in self._parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state.keys() <= {"logits", "scores"}:
            state = {"scores": state}
        if state.keys() != self._parts.keys():
            # Format 1 gave every metric the scores, and that goes on until the next reset.
            self._parts = {"scores": self._part(self._names)}
        for kind, part in self._parts.items():
            part.metrics.load_state_dict(state[kind])


def build_metrics(config: KnownModel) -> JobMetrics:
    """These serve validation and `evaluate`."""
    return JobMetrics(_names(config), mode=config.metrics.mode, warmup=0, bins=EXACT_ROWS)


def build_train_metrics(config: KnownModel) -> JobMetrics | None:
    if not (window := config.metrics.train_window):
        return None
    mode = config.metrics.mode
    return JobMetrics(_names(config), mode=mode, window=window, lifetime=False, warmup=1)


def check_labels(config: KnownModel, labels: NDArray[np.float32]) -> None:
    """Refuse, before any time is spent on training, labels that a metric would refuse."""
    if not config.metrics.extra:
        return
    extremes = torch.from_numpy(np.stack([np.fmin.reduce(labels), np.fmax.reduce(labels)], 1))
    scores = {task.column: torch.full([2], task.typical) for task in config.tasks}
    groups = torch.zeros(2, dtype=torch.int64)
    build_metrics(config).update(scores, dict(zip(scores, extremes, strict=True)), groups=groups)


def check_metrics(settings: MetricsSettings, grouped: bool) -> None:
    for name in settings.extra:
        try:
            MetricSet([Task("label", [name], segments=1)])
        except ValueError as error:
            raise UserError(f"metrics.extra: {error}") from None
        if not _takes(name, 1.0, grouped):
            raise UserError(
                f"metrics.extra: {name!r} needs groups. Name their column with data.group."
                if _takes(name, 1.0, grouped=True)
                else f"metrics.extra: {name!r} needs segments or classes, which a job does not "
                "have. Remove it, or use recloom.metrics on the output of `recloom predict`."
            )


def _names(config: KnownModel) -> dict[str, list[str]]:
    extra, grouped, by_label = config.metrics.extra, bool(config.data.group), {}
    check_metrics(config.metrics, grouped)
    for task in config.tasks:
        names = [*task.metrics, *(task.grouped_metrics if grouped else ())]
        names += [name for name in extra if _takes(name, task.typical, grouped=True)]
        by_label[task.column] = list(dict.fromkeys(names))
    if unused := set(extra).difference(*by_label.values()):
        raise UserError(f"metrics.extra: {min(unused)!r} needs a binary label. Remove it.")
    return by_label


def _takes(name: str, value: float, grouped: bool) -> bool:
    """Say whether the metric accepts this as a score and as a label."""
    rows, groups = {"label": torch.tensor([value])}, torch.tensor([0]) if grouped else None
    try:
        MetricSet([Task("label", segments=1)], [name]).update(rows, rows, groups=groups)
    except ValueError:
        return False
    return True


def monitored(config: KnownModel, monitor: str) -> tuple[str, Mode]:
    """Give the key of `training.monitor` among the metrics, and which way is better."""
    if monitor == "loss":
        return monitor, "min"
    keys = {f"{label}/{name}": name for label, own in _names(config).items() for name in own}
    # A bare name means the first label that has it.
    key = next((key for key, name in keys.items() if monitor in (key, name)), None)
    if key is None:
        raise UserError(
            f"training.monitor: validation does not give {monitor!r}. Add it to metrics.extra, or "
            f"name data.group if it needs groups. {suggest(monitor, ['loss', *keys])}"
        )
    if "calibration" in keys[key] or keys[key].startswith("threshold"):
        raise UserError(f"training.monitor: {monitor!r} is no better for being high or low.")
    return key, "min" if re.search(_LOWER_IS_BETTER, keys[key]) else "max"


def constant_metrics(config: KnownModel, data: Prepared) -> dict[str, float | None]:
    """Validate the model that always gives the training rows' mean, in a form that suits JSON."""
    metrics, objective = build_metrics(config), Objective(config.tasks, data.encoder.scales)
    valid = data.valid
    for window in valid.windows(_ROWS_AT_ONCE):
        labels = torch.tensor(valid.labels[window])
        scores = objective.scores(torch.zeros_like(labels))
        extras: dict[str, Any] = {"weights": valid.weights[window], "groups": valid.groups[window]}
        more: dict[str, Any] = {k: torch.tensor(x[:, 0]) for k, x in extras.items() if x.shape[1]}
        metrics.update(
            *(dict(zip(objective.labels, x.unbind(1), strict=True)) for x in (scores, labels)),
            **more,
        )
    return {key: x if math.isfinite(x) else None for key, x in metrics.compute(local=True).items()}
