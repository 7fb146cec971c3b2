"""Several metrics for several tasks, updated together."""

from collections.abc import Iterable, Mapping
from typing import get_args

from torch import Tensor, distributed

from recloom._distributed.group import ProcessGroup
from recloom._torch.uncompiled import uncompiled
from recloom.errors import is_whole_number, suggest
from recloom.metrics import batch, results, saving
from recloom.metrics.batch import PerTask
from recloom.metrics.definitions import Metric, Task
from recloom.metrics.formulas.catalog import THROUGHPUT
from recloom.metrics.plan import Mode, Pass, Plan
from recloom.metrics.state import Settings, State
from recloom.profiler import annotate

_MAPPING = (dict, Mapping)  # the first is much quicker to test for


class MetricSet:
    """Accumulates metrics over a stream of batches.

        metrics = MetricSet([Task("click")], ["auc", "ne"], window=1_000_000)
        metrics.update(predictions={"click": p}, labels={"click": y})
        metrics.compute()  # {"click/auc": 0.79, "click/window_auc": 0.80, ...}

    Args:
        tasks: The tasks.
        metrics: Names and `Metric` objects, for each task that does not list its own.
        window: Also report each metric over this many of the newest rows of all ranks.
        mode: How much is done in one pass and one collective. The values are the same.
        lifetime: False reports only the window, which bounds the memory of every metric.
        warmup: How many updates tower_qps and throughput leave out, after a reset or a load.
        bins: Lifetime auc, auprc and threshold are exact for up to this many distinct scores.
            Beyond that, the nearest scores count as tied.
        process_group: The ranks that `compute` covers; by default all.
    """

    def __init__(
        self,
        tasks: Iterable[Task],
        metrics: Iterable[str | Metric] = (),
        *,
        window: int | None = None,
        mode: Mode = "fused_tasks_and_states",
        lifetime: bool = True,
        warmup: int = 100,
        bins: int = 131_072,
        process_group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        tasks = [tasks] if isinstance(tasks, Task) else list(tasks)
        if not tasks or not all(isinstance(task, Task) for task in tasks):
            raise ValueError('Pass a non-empty list of Task objects, such as [Task("click")].')
        # Ranks must agree on the tasks' numbers, in whatever order they list them.
        self._numbers = {name: n for n, name in enumerate(sorted(task.name for task in tasks))}
        self._order = [self._numbers[task.name] for task in tasks]
        if len(self._numbers) < len(tasks):
            raise ValueError(f"Give each task its own name; got {[task.name for task in tasks]}.")
        if mode not in get_args(Mode):
            raise ValueError(f"There is no mode {mode!r}. {suggest(str(mode), get_args(Mode))}")
        counts = ("window", 1 if window is None else window, 1), ("warmup", warmup, 0)
        for name, value, least in (*counts, ("bins", bins, 2)):
            if not is_whole_number(value, least, or_scalar=True):
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
        if not lifetime and window is None:
            raise ValueError("With lifetime=False there is nothing to report. Pass a window.")

        given = [metrics] if isinstance(metrics, str | Metric) else list(metrics)
        shared = [metric for metric in given if metric != THROUGHPUT]
        passes: dict[object, Pass] = {}
        by_name = sorted(tasks, key=lambda task: task.name)
        self._plans = [Plan(task, shared, mode, passes) for task in by_name]
        if not given and not any(plan.metrics for plan in self._plans):
            raise ValueError('Name at least one metric, as in MetricSet(tasks, ["auc", "ne"]).')
        self._settings = Settings(
            int(window or 0), bool(lifetime), mode, int(warmup), int(bins), THROUGHPUT in given
        )
        self._group = process_group
        self.reset()

    def reset(self) -> None:
        """Forget every row, and start the warm-up again."""
        self._state = State(self._plans, self._settings)

    @uncompiled
    def update(
        self,
        predictions: PerTask,
        labels: PerTask,
        weights: PerTask | Tensor | None = None,
        groups: PerTask | Tensor | None = None,
        segments: PerTask | Tensor | None = None,
    ) -> None:
        """Add a batch, for any of the tasks. On an error, nothing is added for any.

        Args:
            predictions: By task, a value for each row; for multiclass_recall, [rows, classes].
            labels: Likewise. NaN masks the row for that task.
            weights: By task, or one tensor for all; by default 1. Zero masks the row.
            groups: Likewise, each row's user or session as an integer, for the grouped metrics.
            segments: Likewise, each row's segment, from 0, for segmented_ne.
        """
        self._check_names(predictions, labels, (weights, groups, segments))
        with annotate("recloom.metrics_update"):
            batches = {}
            for name, values in predictions.items():
                number = self._numbers[name]
                plan = self._plans[number]
                batches[number] = batch.read(plan, values, labels[name], weights, segments, groups)
            self._state.add(batches)

    def _check_names(self, predictions: PerTask, labels: PerTask, others: Iterable[object]) -> None:
        if not isinstance(predictions, _MAPPING) or not isinstance(labels, _MAPPING):
            example = f"{{{self._plans[0].name!r}: tensor}}"
            raise TypeError(f"Pass predictions and labels by task, as in {example}.")
        for given in (predictions, labels, *others):
            if given is None or not isinstance(given, _MAPPING):
                continue
            if not given.keys() <= self._numbers.keys():
                name = next(name for name in given if name not in self._numbers)
                raise ValueError(f"There is no task {name!r}. {suggest(str(name), self._numbers)}")
        if predictions.keys() != labels.keys():
            name = min(predictions.keys() ^ labels.keys())
            raise ValueError(f"Task {name!r} needs both predictions and labels.")

    @uncompiled
    @annotate("recloom.metrics_compute")
    def compute(self, *, local: bool = False) -> dict[str, float]:
        """Return each `"<task>/<metric>"` and `"<task>/window_<metric>"`, or NaN if undefined.

        Under `torch.distributed`, every rank must call this, and each gets the values over the rows
        of all. With `local`, it covers this rank's rows and involves no other.
        """
        ranks = ProcessGroup() if local else ProcessGroup.borrowed(self._group)
        return results.compute(self._state, ranks, self._order)

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of all that this rank has accumulated, on the CPU."""
        return saving.save(self._state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the state of a set with the same tasks, metrics and window, in any mode."""
        loaded = State(self._plans, self._settings)
        saving.load(loaded, state)
        self._state = loaded
