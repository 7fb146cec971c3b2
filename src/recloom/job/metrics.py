"""The metrics of a job."""

import torch

from recloom.errors import UserError
from recloom.job.config import Config
from recloom.job.run_files import METRIC_TITLES
from recloom.metrics import MetricSet, Task

EXACT_ROWS = 4_000_000


def build_metrics(config: Config) -> MetricSet:
    """For validation and `evaluate`."""
    return MetricSet(_tasks(config), mode=config.metrics.mode, warmup=0, bins=EXACT_ROWS)


def build_train_metrics(config: Config) -> MetricSet | None:
    if not (window := config.metrics.train_window):
        return None
    return MetricSet(
        _tasks(config), mode=config.metrics.mode, window=window, lifetime=False, warmup=1
    )


def check_metrics(config: Config) -> None:
    for name in config.metrics.extra:
        try:
            MetricSet([Task("label", segments=1)], [name])
        except ValueError as error:
            raise UserError(f"metrics.extra: {error}") from None
        if not _takes(name, 1.0, grouped=bool(config.data.group)):
            raise UserError(
                f"metrics.extra: {name!r} needs groups. Name their column with data.group."
                if _takes(name, 1.0, grouped=True)
                else f"metrics.extra: {name!r} needs segments or classes, which a job does not "
                "have. Remove it, or use recloom.metrics on the output of `recloom predict`."
            )


def _tasks(config: Config) -> list[Task]:
    check_metrics(config)
    extra, tasks = config.metrics.extra, []
    grouped = ["grouped_auc", "ndcg"] if config.data.group else []
    for name in config.data.labels:
        kind = config.labels[name].kind
        more = (
            [*grouped, *extra] if kind == "binary" else [x for x in extra if _takes(x, 2.5, True)]
        )
        tasks.append(Task(name, list(dict.fromkeys([*METRIC_TITLES[kind], *more]))))
    if unused := set(extra).difference(*(task.metrics or () for task in tasks)):
        raise UserError(f"metrics.extra: {min(unused)!r} needs a binary label. Remove it.")
    return tasks


def _takes(name: str, value: float, grouped: bool) -> bool:
    """Whether the metric accepts this as a score and as a label."""
    rows, groups = {"label": torch.tensor([value])}, torch.tensor([0]) if grouped else None
    try:
        MetricSet([Task("label", segments=1)], [name]).update(rows, rows, groups=groups)
    except ValueError:
        return False
    return True
