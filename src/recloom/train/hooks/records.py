"""The base of the hooks that log numbers."""

import time

from recloom.train.arguments import count
from recloom.train.hook import Hook
from recloom.train.run import Run


class Records(Hook):
    """Makes a record every so many training steps, and one at the end of each phase."""

    def __init__(self, every: int) -> None:
        self._every = count("every", every)
        self._rows, self._waited, self._since = 0, 0.0, 0.0

    def _write(self, run: Run, kind: str, values: dict[str, float]) -> None:
        """`kind` is "step", "train" or "valid"."""
        raise NotImplementedError

    def _restart_rates(self) -> None:
        self._rows, self._waited, self._since = 0, 0.0, time.perf_counter()

    def on_start(self, run: Run) -> None:
        self._restart_rates()

    def on_step(self, run: Run) -> None:
        if run.phase != "train" or (batch := run.last_batch) is None:
            return
        self._rows += batch.rows
        self._waited += batch.fetch_seconds
        if run.step % self._every or run.accumulating:
            return
        seconds = time.perf_counter() - self._since
        values = {"loss": float(batch.loss), "rows_per_second": self._rows / seconds}
        values["data_wait"] = self._waited / seconds
        for number, optimizer in enumerate(run.optimizers):
            if "lr" in optimizer.param_groups[0]:
                values[f"lr_{number}"] = float(optimizer.param_groups[0]["lr"])
        self._write(run, "step", values)
        self._restart_rates()

    def on_phase_end(self, run: Run) -> None:
        self._write(run, run.phase, dict(run.metrics))
        self._restart_rates()
