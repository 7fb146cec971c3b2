"""The base of the hooks that log numbers."""

import time

from recloom.errors import whole_number
from recloom.train.hook import Hook
from recloom.train.run import Run


class _Rate:
    def __init__(self) -> None:
        self.rows, self.waited, self.seconds = 0, 0.0, 0.0

    def values(self) -> dict[str, float]:
        if not (self.rows and self.seconds):
            return {}
        return {
            "rows_per_second": self.rows / self.seconds,
            "data_wait": self.waited / self.seconds,
        }


class Records(Hook):
    """Makes a record every so many training steps, and one at the end of each phase."""

    every_rank = False

    def __init__(self, every: int) -> None:
        self._every = whole_number("every", every)
        self._recent, self._phase = _Rate(), _Rate()
        self._last = 0.0

    def _write(self, run: Run, kind: str, values: dict[str, float]) -> None:
        """`kind` is "step", "train" or "valid"."""
        raise NotImplementedError

    def on_start(self, run: Run) -> None:
        self._recent = _Rate()
        self.on_phase_start(run)

    def on_phase_start(self, run: Run) -> None:
        self._phase, self._last = _Rate(), time.perf_counter()  # validation's time is left out

    def on_step(self, run: Run) -> None:
        if run.phase != "train" or (batch := run.last_batch) is None:
            return
        began, self._last = self._last, time.perf_counter()
        for rate in (self._recent, self._phase):
            rate.seconds += self._last - began
            rate.rows += batch.rows
            rate.waited += batch.fetch_seconds
        if run.step % self._every or run.accumulating:
            return
        values = {"loss": float(batch.loss), **self._recent.values()}
        for number, optimizer in enumerate(run.optimizers):
            if "lr" in optimizer.param_groups[0]:
                values[f"lr_{number}"] = float(optimizer.param_groups[0]["lr"])
        self._write(run, "step", values)
        self._recent = _Rate()

    def on_phase_end(self, run: Run) -> None:
        self._write(run, run.phase, {**run.metrics, **self._phase.values()})
