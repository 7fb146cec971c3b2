"""The base of the hooks that follow one validation metric."""

import math
from dataclasses import dataclass, field
from typing import Literal

from recloom.errors import suggest
from recloom.train.hook import Hook
from recloom.train.run import Run

Mode = Literal["min", "max"]


@dataclass
class Best:
    """The best validation so far. Before there is one, its epoch is 0."""

    epoch: int = 0
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    validations_since: int = 0


class TracksBest(Hook):
    """NaN is never the best."""

    state: Best

    def __init__(self, metric: str, mode: Mode) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
        self._metric, self._sign = metric, 1 if mode == "min" else -1
        self.state = Best()

    def on_start(self, run: Run) -> None:
        if not run.validates:
            raise ValueError(f"{type(self).__name__} needs validation batches: fit(train, valid).")
        if not run.resumed:
            self.state = Best()

    def on_phase_end(self, run: Run) -> None:
        if run.phase != "valid":
            return
        if self._metric not in run.metrics:
            raise ValueError(
                f"{type(self).__name__} follows {self._metric!r}, which validation does not give. "
                + suggest(self._metric, run.metrics)
            )
        best = self.state.metrics.get(self._metric, self._sign * math.inf)
        if self._sign * run.metrics[self._metric] < self._sign * best:
            self._on_best(run)
            self.state = Best(run.epoch, run.step, dict(run.metrics))
        else:
            self.state.validations_since += 1

    def _on_best(self, run: Run) -> None:
        """When a validation improves on all before it."""
