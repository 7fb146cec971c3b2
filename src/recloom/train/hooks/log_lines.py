"""Plain lines on standard error."""

import sys
import time
from collections.abc import Iterable, Mapping

from recloom.errors import positive_number, suggest
from recloom.train.hook import Hook
from recloom.train.run import Run


class LogLines(Hook):
    """A line for each epoch or validation and, where there is no terminal, lines of progress.

    Args:
        metrics: The validation metrics to show; by default, all.
        seconds: The time between lines of progress.
    """

    every_rank = False

    def __init__(self, metrics: Iterable[str] | None = None, *, seconds: float = 30) -> None:
        self._shown = None if metrics is None else list(metrics)
        self._seconds = positive_number("seconds", seconds)
        self._parts: list[str] = []
        self._began = self._printed = 0.0
        self._has_terminal = False

    def on_start(self, run: Run) -> None:
        self._parts, self._has_terminal = [], sys.stderr is not None and sys.stderr.isatty()
        if run.resumed and run.epoch:
            self._print(f"Resuming in epoch {run.epoch}, after step {run.step}.")
        elif run.resumed:
            self._print("Resuming before the first step.")
        self._began = self._printed = time.monotonic()

    def on_step(self, run: Run) -> None:
        if self._has_terminal or time.monotonic() - self._printed < self._seconds:
            return
        total = "" if run.batch_count is None else f" of {run.batch_count}"
        loss = "" if run.last_batch is None else f", loss {float(run.last_batch.loss):.4f}"
        self._print(f"{phase_title(run)}: batch {run.batches_done}{total}{loss}")

    def on_phase_end(self, run: Run) -> None:
        if run.phase == "train":
            self._parts.append(f"train {_listed(run.metrics, ['loss'])}")
        else:
            self._parts.append(f"valid {_listed(run.metrics, self._shown or run.metrics)}")
        if not run.validation_due:
            step = "" if run.epoch_done else f", step {run.step}"
            seconds = time.monotonic() - self._began
            when = f"Epoch {run.epoch}{step}" if run.epoch else "Before training"
            self._print(f"{when}: {'; '.join(self._parts)} ({seconds:.1f} s)")
            self._parts, self._began = [], time.monotonic()

    def _print(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)
        self._printed = time.monotonic()


def phase_title(run: Run) -> str:
    return f"Epoch {run.epoch} {run.phase}" if run.epoch else "Validating before training"


def _listed(metrics: Mapping[str, float], names: Iterable[str]) -> str:
    for name in names:
        if name not in metrics:
            raise ValueError(f"Validation does not give {name!r}. {suggest(name, metrics)}")
    return ", ".join(
        f"{name if name.isprintable() else repr(name)} {metrics[name]:.4f}" for name in names
    )
