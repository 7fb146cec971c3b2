"""The metrics of a job."""

import torch

from recloom.errors import UserError
from recloom.job.config import Config
from recloom.job.run_files import METRIC_TITLES
from recloom.metrics import MetricSet, Task

EXACT_ROWS = 4_000_000


def build_metrics(config: Config) -> MetricSet:
    """For validation and `evaluate`."""
    settings, tasks = config.metrics, [Task(label) for label in config.data.labels]
    for name in settings.extra:
        _check(name)
    names = dict.fromkeys([*METRIC_TITLES, *settings.extra])
    return MetricSet(tasks, names, mode=settings.mode, warmup=0, bins=EXACT_ROWS)


def build_train_metrics(config: Config) -> MetricSet | None:
    if not (window := config.metrics.train_window):
        return None
    tasks, names = (
        map(Task, config.data.labels),
        dict.fromkeys([*METRIC_TITLES, *config.metrics.extra]),
    )
    return MetricSet(
        tasks, names, mode=config.metrics.mode, window=window, lifetime=False, warmup=1
    )


def _check(name: str) -> None:
    try:
        metrics = MetricSet([Task("label", segments=1)], [name])
    except ValueError as error:
        raise UserError(f"metrics.extra: {error}") from None
    try:
        metrics.update({"label": torch.zeros(0)}, {"label": torch.zeros(0)})
    except ValueError:
        raise UserError(
            f"metrics.extra: {name!r} needs groups, segments or classes, which a job does not "
            "have. Remove it, or use recloom.metrics on the output of `recloom predict`."
        ) from None
