"""The metrics of a job."""

import torch

from recloom.errors import UserError
from recloom.job.config.sections import MetricsSettings
from recloom.job.config.stages import KnownModel
from recloom.metrics import MetricSet, Task

EXACT_ROWS = 4_000_000


def build_metrics(config: KnownModel) -> MetricSet:
    """These serve validation and `evaluate`."""
    return MetricSet(_tasks(config), mode=config.metrics.mode, warmup=0, bins=EXACT_ROWS)


def build_train_metrics(config: KnownModel) -> MetricSet | None:
    if not (window := config.metrics.train_window):
        return None
    return MetricSet(
        _tasks(config), mode=config.metrics.mode, window=window, lifetime=False, warmup=1
    )


def check_metrics(settings: MetricsSettings, grouped: bool) -> None:
    for name in settings.extra:
        try:
            MetricSet([Task("label", segments=1)], [name])
        except ValueError as error:
            raise UserError(f"metrics.extra: {error}") from None
        if not _takes(name, 1.0, grouped):
            raise UserError(
                f"metrics.extra: {name!r} needs groups. Name their column with data.group."
                if _takes(name, 1.0, grouped=True)
                else f"metrics.extra: {name!r} needs segments or classes, which a job does not "
                "have. Remove it, or use recloom.metrics on the output of `recloom predict`."
            )


def _tasks(config: KnownModel) -> list[Task]:
    extra, grouped, tasks = config.metrics.extra, bool(config.data.group), []
    check_metrics(config.metrics, grouped)
    for task in config.tasks:
        names = [*task.metrics, *(task.grouped_metrics if grouped else ())]
        names += [name for name in extra if _takes(name, task.typical, grouped=True)]
        tasks.append(Task(task.column, list(dict.fromkeys(names))))
    if unused := set(extra).difference(*(task.metrics or () for task in tasks)):
        raise UserError(f"metrics.extra: {min(unused)!r} needs a binary label. Remove it.")
    return tasks


def _takes(name: str, value: float, grouped: bool) -> bool:
    """Say whether the metric accepts this as a score and as a label."""
    rows, groups = {"label": torch.tensor([value])}, torch.tensor([0]) if grouped else None
    try:
        MetricSet([Task("label", segments=1)], [name]).update(rows, rows, groups=groups)
    except ValueError:
        return False
    return True
