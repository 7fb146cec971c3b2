"""Stopping when validation no longer improves."""

from recloom.errors import whole_number
from recloom.train.hooks.best import Mode, TracksBest
from recloom.train.run import Run


class EarlyStopping(TracksBest):
    """Stops after `patience` validations in a row that do not improve on the best `metric`."""

    def __init__(self, metric: str = "loss", *, mode: Mode = "min", patience: int = 2) -> None:
        super().__init__(metric, mode)
        self._patience = whole_number("patience", patience)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._decide(run)

    def on_phase_end(self, run: Run) -> None:
        super().on_phase_end(run)
        self._decide(run)

    def _decide(self, run: Run) -> None:
        if self.state.validations_since >= self._patience:
            run.stop(resumable=True)  # a resume decides again, perhaps with more patience
