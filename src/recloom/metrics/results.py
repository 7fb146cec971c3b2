"""From the state of every rank to the metrics' values."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from recloom._distributed.group import ProcessGroup
from recloom.metrics import sketch, timeline
from recloom.metrics.batch import Batch, complaint
from recloom.metrics.definitions import (
    Array,
    Curve,
    CurveMetric,
    Definition,
    Metric,
    RowMetric,
    Rows,
    SegmentedMetric,
    Value,
)
from recloom.metrics.formulas import catalog, curves
from recloom.metrics.kernels import launch, sorting
from recloom.metrics.kernels.reference import Job
from recloom.metrics.plan import ROWS, Plan
from recloom.metrics.sketch import Sketch
from recloom.metrics.state import State, TaskState


class _Scope(NamedTuple):
    """One rank's lifetime, or its part of the window."""

    prefix: str
    sums: Array  # [tasks, columns]
    timed_rows: Array  # of each task, and last of the whole set
    seconds: Array  # likewise
    rows: list[list[Batch]]  # of the tasks whose metrics need them, in pieces
    sketches: list[list[Sketch]]  # of each task, one or none


def compute(state: State, ranks: ProcessGroup, order: Sequence[int]) -> dict[str, float]:
    """`order` is that of the tasks in the result."""
    scopes = [_lifetime(state)] if state.settings.lifetime else []
    if state.settings.window:
        scopes.append(_window(state, ranks))
    scopes = _summed_over_ranks(state, scopes, ranks)

    # What cannot be summed goes in one exchange: each scope's rows and bins, for each task.
    own = {
        (scope.prefix, task, kind): _arrays(part[task])
        for scope in scopes
        for kind, part in (("rows", scope.rows), ("bins", scope.sketches))
        for task in range(len(state.plans))
    }
    gathered = iter(ranks.gather_arrays([array for arrays in own.values() for array in arrays]))
    everyone = {key: [next(gathered) for _ in arrays] for key, arrays in own.items()}

    def evaluate(work: tuple[int, _Scope]) -> dict[str, float]:
        task, scope = work
        rows, bins = (everyone[scope.prefix, task, kind] for kind in ("rows", "bins"))
        with np.errstate(all="ignore"):
            return dict(_Evaluation(state, scope, task, rows, bins, ranks.size == 1).items())

    results: dict[str, float] = {}
    for values in state.map(evaluate, [(task, scope) for task in order for scope in scopes]):
        results |= values
    for scope in scopes if state.settings.throughput else ():
        results[scope.prefix + catalog.THROUGHPUT] = _rate(scope, -1)
    return results


def _lifetime(state: State) -> _Scope:
    state.map(TaskState.catch_up, state.tasks)
    sums = state.sums.cpu().numpy()
    timed_rows = np.append(sums[:, ROWS] - state.warmup_rows.cpu().numpy(), state.timed_rows)
    rows = [
        task.history.newest(task.history.size) if plan.has_row_metrics else []
        for plan, task in zip(state.plans, state.tasks, strict=True)
    ]
    sketches = [[task.sketch] * task.sketched for task in state.tasks]
    seconds = np.full(len(timed_rows), state.clock.seconds)
    return _Scope("", sums, timed_rows, seconds, rows, sketches)


def _window(state: State, ranks: ProcessGroup) -> _Scope:
    own = [*(task.timeline.entries() for task in state.tasks), state.timeline.entries()]
    *shares, overall = (
        timeline.share(entries, ranks.rank, state.settings.window, state.clock.seconds)
        for entries in ranks.gather_arrays([[entries] for entries in own])
    )
    batches = [
        task.history.newest(share.rows) for task, share in zip(state.tasks, shares, strict=True)
    ]
    jobs = [[Job(task, piece, None) for piece in pieces] for task, pieces in enumerate(batches)]
    totals = state.window_sums(jobs).cpu().numpy()
    timed_rows = np.append(totals[:, ROWS], overall.taken[overall.timed].sum())
    for task, (pieces, share) in enumerate(zip(batches, shares, strict=True)):
        if catalog.TOWER_QPS in state.plans[task].metrics and not share.timed.all():
            timed_rows[task] -= _untimed_rows(pieces, share)
    rows = [
        pieces if plan.has_curves or plan.has_row_metrics else []
        for plan, pieces in zip(state.plans, batches, strict=True)
    ]
    seconds = np.array([share.seconds for share in (*shares, overall)])
    return _Scope("window_", totals, timed_rows, seconds, rows, [[]] * len(rows))


def _untimed_rows(pieces: Sequence[Batch], share: timeline.Share) -> int:
    """Count the rows from a warm-up that are not masked. They are nearly always the oldest."""
    updates = np.flatnonzero(~share.timed)[-1] + 1
    untimed, count = (~share.timed[:updates]).repeat(share.taken[:updates]), 0
    for _, labels, weights, *_ in pieces:
        assert weights is not None
        y, w = (column[: len(untimed)].cpu().numpy() for column in (labels, weights))
        count += int(np.count_nonzero(untimed[: len(y)] & (y == y) & (w != 0)))
        untimed = untimed[len(y) :]
    return count


def _summed_over_ranks(state: State, scopes: list[_Scope], ranks: ProcessGroup) -> list[_Scope]:
    """This also raises, on every rank, for a faulty update that any rank's device noted."""
    # Each rank has its own slot for its time, so that a sum can also find the slowest.
    seconds = np.zeros((ranks.size, len(scopes), len(state.plans) + 1))
    seconds[ranks.rank] = [scope.seconds for scope in scopes]
    digests = np.zeros(ranks.size)
    digests[ranks.rank] = zlib.crc32(repr(state.description()).encode())
    parts = [
        np.stack([scope.sums for scope in scopes]),
        np.stack([scope.timed_rows for scope in scopes]),
        seconds,
        state.faults.cpu().numpy(),
        digests,
    ]
    flat = np.concatenate([part.ravel() for part in parts])
    for places in _collectives(state, parts[0].shape, len(flat)):
        flat[places] = ranks.sum_array(flat[places])
    pieces = np.split(flat, np.cumsum([part.size for part in parts[:-1]]))
    sums, timed_rows, seconds, faults, digests = (
        piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)
    )
    if len(set(digests)) > 1:
        raise ValueError(
            "The ranks' tasks, metrics or settings differ. Build the same set on each."
        )
    for task, kind in np.argwhere(faults)[:1]:
        state.faults = torch.zeros_like(state.faults)
        detail = "an earlier update broke that rule, and was left out"
        raise ValueError(complaint(state.plans[task], kind, detail))
    return [
        scope._replace(sums=sums[n], timed_rows=timed_rows[n], seconds=seconds[:, n].max(0))
        for n, scope in enumerate(scopes)
    ]


def _collectives(state: State, shape: tuple[int, ...], size: int) -> list[Array]:
    """Return the places that each all-reduce covers.

    The sums, of this shape, come first in the state.
    """
    if state.settings.mode == "fused_tasks_and_states":
        return [np.arange(size)]
    places = np.arange(math.prod(shape)).reshape(shape)
    parts: dict[tuple[int, int], list[Array]] = {}
    for task, plan in enumerate(state.plans):
        for number, step in enumerate(plan.passes):
            key = number, task if state.settings.mode == "unfused" else 0
            parts.setdefault(key, []).append(places[:, task, step.columns()].ravel())
    return [*map(np.concatenate, parts.values()), np.arange(places.size, size)]


def _arrays(pieces: Sequence[Batch] | Sequence[Sketch]) -> list[list[Array]]:
    """Return the pieces of each field that is present."""
    fields: Iterator[tuple[Any, ...]] = zip(*pieces, strict=True)
    return [[part.cpu().numpy() for part in parts] for parts in fields if parts[0] is not None]


def _rate(scope: _Scope, place: int) -> float:
    seconds = scope.seconds[place]
    return float(scope.timed_rows[place] / seconds) if seconds > 0 else math.nan


class _Evaluation:
    """One task's metrics in one scope. `rows` and `bins` hold each rank's part of each array."""

    def __init__(
        self,
        state: State,
        scope: _Scope,
        task: int,
        rows: list[Sequence[Array]],
        bins: list[Sequence[Array]],
        is_alone: bool,
    ) -> None:
        self._plan: Plan = state.plans[task]
        self._scope, self._task = scope, task
        self._rows, self._bins, self._limit, self._packed = rows, bins, state.settings.bins, None
        if self._plan.has_curves and not bins and is_alone and launch.is_native(state.device):
            own = state.tasks[task]
            self._packed = own.sorted_window.packed(own.history, sum(map(len, rows[0])))
        self._known_curve: Curve | None = None
        if self._plan.has_row_metrics:
            columns = [_joined(parts) for parts in rows]
            kept = ~np.isnan(columns[1]) & (columns[2] != 0)
            p, y, w = (column[kept].astype(np.float64) for column in columns[:3])
            self._ungrouped = Rows(p, y, w, np.zeros(len(p), np.int64))
            self._grouped = Rows(p, y, w, columns[-1][kept])

    def _curve(self) -> Curve:
        if self._known_curve is not None:
            return self._known_curve
        if self._bins:
            self._known_curve = _merged(self._bins, self._limit)
        elif self._packed is not None:
            self._known_curve = sorting.curve_of(self._packed)
        else:
            self._known_curve = sorting.exact_curve(*map(_joined, self._rows[:3]))
        return self._known_curve

    def items(self) -> Iterator[tuple[str, float]]:
        for metric in self._plan.metrics:
            value = self._value(metric)
            for suffix, number in value.items() if hasattr(value, "items") else [("", value)]:
                key = f"{self._plan.name}/{self._scope.prefix}{metric.name}"
                yield (
                    f"{key}/{suffix}" if suffix != "" else key,
                    float(number) if math.isfinite(number) else math.nan,
                )

    def _value(self, metric: Definition) -> Value:
        if isinstance(metric, Metric):
            sums, columns = self._scope.sums[self._task], np.array(self._plan.columns[metric.name])
            if not isinstance(metric, SegmentedMetric):
                return metric.value(sums[columns])
            values: list[Any] = [
                metric.value(sums[columns + segment]) for segment in range(self._plan.segments)
            ]
            return {str(segment): value for segment, value in enumerate(values)}
        if isinstance(metric, CurveMetric):
            if metric.formula is curves.auc and self._packed is not None:
                return float(sorting.auc_of(self._packed))
            return metric.formula(self._curve())
        if isinstance(metric, RowMetric):
            rows = self._grouped if metric.grouped else self._ungrouped
            return metric.formula(rows) if len(rows.p) else math.nan
        return _rate(self._scope, self._task)


def _merged(bins: list[Sequence[Array]], limit: int) -> Curve:
    sketches = [Sketch(*map(torch.from_numpy, parts)) for parts in zip(*bins, strict=True)]
    return (sketches[0] if len(sketches) == 1 else sketch.merge(sketches, limit)).curve()


def _joined(pieces: Sequence[Array]) -> Array:
    """A single piece is not copied, as it would be by NumPy."""
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
