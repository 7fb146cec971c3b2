"""Watching an operator's calls."""

import threading
import warnings
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from recloom.embedding import internals
from recloom.embedding.kernels.interface import Lookups
from recloom.embedding.operator.base import Operator
from recloom.errors import whole_number
from recloom.profiler import annotate
from recloom.workload.describing import describe
from recloom.workload.tally import Tally
from recloom.workload.workload import Workload


class WorkloadRecorder:
    """Summarises the batches that an operator looks up, in memory that does not grow.

        with WorkloadRecorder(op) as recorder:
            op(indices, offsets)
        recorder.workload().save("workload.json")

    A batch that cannot be recorded gives a warning, and is looked up all the same.

    Args:
        module: An operator, a collection, or any module that holds exactly one operator.
        start: The first call to record, counted from 0.
        end: The last call that may be recorded. By default there is none.
        interval: Record one call in so many.
        burst: Record so many calls in a row each time, which shows what neighbours have in common.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        start: int = 0,
        end: int | None = None,
        interval: int = 1,
        burst: int = 1,
    ) -> None:
        check_timing(start, end, interval, burst)
        if not isinstance(module, nn.Module):
            raise TypeError(f"Expected an operator or a module, got {type(module).__name__}.")
        operators = [child for child in module.modules() if isinstance(child, Operator)]
        if len(operators) != 1:
            raise ValueError(
                f"{type(module).__name__} holds {len(operators)} embedding operators. Pass the one "
                "BatchedEmbedding or EmbeddingCollection to record."
            )
        [self._operator] = operators
        self._start, self._end, self._interval, self._burst = start, end, interval, burst
        self._tally = Tally(self._operator.feature_table_map)
        self._calls = 0
        self._warned = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self.attach()

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __getstate__(self) -> dict[str, Any]:
        """A model may hold its recorder and be copied. A lock cannot be."""
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def attach(self) -> Self:
        """Start watching, or go on. Only calls that are watched are counted."""
        self.detach()
        internals.add_observer(self._operator, self._observe)
        return self

    def detach(self) -> None:
        internals.remove_observer(self._operator, self._observe)

    @property
    def recorded(self) -> int:
        """How many batches have been recorded."""
        return self._tally.batches

    def workload(self) -> Workload:
        """Return the summary of all the batches so far."""
        with self._lock:
            if not self.recorded:
                fix = "Call the operator while the recorder is attached."
                if 0 < self._calls <= self._start:
                    fix = "Lower start, which a config calls run.record_start."
                raise RuntimeError(
                    f"No batch was recorded in {self._calls} calls, with start={self._start}. {fix}"
                )
            return describe(self._tally, self._operator.tables, self._operator.feature_table_map)

    def _observe(self, lookups: Lookups, indices: torch.dtype, offsets: torch.dtype) -> None:
        with self._lock:
            call, self._calls = self._calls, self._calls + 1
            due = call >= self._start and (call - self._start) % self._interval < self._burst
            has_bags = len(lookups.offsets) > 1
            if not (due and has_bags) or (self._end is not None and call > self._end):
                return
            try:
                with annotate("recloom.record_workload"):
                    self._tally.add(lookups, indices, offsets)
            except Exception as error:
                if not self._warned:
                    self._warned = True
                    warnings.warn(
                        f"Call {call} could not be recorded, and the workload will lack it and any "
                        f"others that fail: {error!r}",
                        stacklevel=1,
                    )


def recorder_state(recorder: WorkloadRecorder) -> dict[str, Any]:
    """Return what a checkpoint keeps of a recorder. It is no method, as its form is not public."""
    return {"calls": recorder._calls, **recorder._tally.state_dict()}


def restore_recorder(recorder: WorkloadRecorder, state: Mapping[str, Any]) -> None:
    recorder._tally.load_state_dict(state)
    recorder._calls = state["calls"]


def check_timing(start: int, end: int | None, interval: int, burst: int) -> None:
    whole_number("start", start, 0)
    whole_number("interval", interval)
    whole_number("burst", burst)
    if end is not None:
        whole_number("end", end, start)
