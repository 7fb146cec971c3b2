"""Stopping when validation no longer improves."""

from typing import Literal

from recloom.train.hooks.best import TracksBest
from recloom.train.run import Run


class EarlyStopping(TracksBest):
    """Stops after `patience` epochs in a row that do not improve on the best `metric`."""

    def __init__(
        self, metric: str = "loss", *, mode: Literal["min", "max"] = "min", patience: int = 2
    ) -> None:
        super().__init__(metric, mode)
        if patience < 1:
            raise ValueError(f"patience must be at least 1, got {patience}.")
        self._patience = patience

    def _on_validation(self, run: Run, improved: bool) -> None:
        if not improved and run.epoch - self.best_epoch >= self._patience:
            run.stop()
