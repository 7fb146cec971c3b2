"""The base of the hooks that follow one validation metric."""

import math
from collections.abc import Mapping
from typing import Literal

from recloom.errors import suggest
from recloom.train.hook import Hook
from recloom.train.run import Run


class TracksBest(Hook):
    """Knows which validation has been the best so far. NaN is never the best."""

    def __init__(self, metric: str, mode: Literal["min", "max"]) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
        self._metric, self._sign = metric, 1 if mode == "min" else -1
        self._forget()

    def _forget(self) -> None:
        self._best, self._validated = math.inf, False
        self.best_epoch = 0
        self.best_metrics: Mapping[str, float] = {}

    def on_start(self, run: Run) -> None:
        self._forget()

    def on_phase_start(self, run: Run) -> None:
        if run.epoch > 1:
            self.on_end(run)

    def on_end(self, run: Run) -> None:
        if run.epoch and not self._validated:
            raise ValueError(f"{type(self).__name__} needs validation batches: fit(train, valid).")

    def on_phase_end(self, run: Run) -> None:
        if run.phase != "valid":
            return
        self._validated = True
        if self._metric not in run.metrics:
            raise ValueError(
                f"{type(self).__name__} follows {self._metric!r}, which validation does not give. "
                + suggest(self._metric, run.metrics)
            )
        value = self._sign * run.metrics[self._metric]
        improved = value < self._best
        self._on_validation(run, improved)
        if improved:
            self._best, self.best_epoch, self.best_metrics = value, run.epoch, dict(run.metrics)

    def _on_validation(self, run: Run, improved: bool) -> None:
        raise NotImplementedError
