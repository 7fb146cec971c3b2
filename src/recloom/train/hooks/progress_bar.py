"""Showing progress on standard error."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from recloom.train.hook import Hook
from recloom.train.run import Run

_REFRESH_SECONDS = 0.1


class ProgressBar(Hook):
    """A bar for the current phase, on a terminal, and everywhere a line for each epoch.

    Args:
        metrics: The validation metrics to put on that line; by default, all.
    """

    def __init__(self, metrics: list[str] | None = None) -> None:
        self._shown = metrics
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar: Progress | None = None
        self._line = ""
        self._started = self._refreshed = 0.0

    def on_phase_start(self, run: Run) -> None:
        if run.phase == "train":
            self._finish_line()
            self._started = time.monotonic()
        if self._console.is_terminal:
            self._bar = Progress(
                TextColumn(f"Epoch {run.epoch} {run.phase}"),
                BarColumn(),
                MofNCompleteColumn(),
                TextColumn("{task.description}"),
                TimeRemainingColumn(),
                console=self._console,
                transient=True,
                auto_refresh=False,  # its thread would compete with training for a core
            )
            self._bar.add_task("", total=run.batch_count)
            self._bar.start()

    def on_step(self, run: Run) -> None:
        if self._bar is None or time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return
        loss = "" if run.last_batch is None else f"loss {float(run.last_batch.loss):.4f}"
        task = self._bar.task_ids[0]
        self._bar.update(task, completed=run.batches_done, description=loss, refresh=True)
        self._refreshed = time.monotonic()

    def on_phase_end(self, run: Run) -> None:
        self._close_bar()
        if run.phase == "train":
            self._line = f"Epoch {run.epoch}: train loss {run.metrics['loss']:.4f}"
            return
        names = run.metrics if self._shown is None else self._shown
        self._line += "; valid " + ", ".join(f"{name} {run.metrics[name]:.4f}" for name in names)
        self._finish_line()

    def on_end(self, run: Run) -> None:
        self._finish_line()

    def on_exception(self, run: Run) -> None:
        self._close_bar()
        self._line = ""

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _finish_line(self) -> None:
        if self._line:
            seconds = time.monotonic() - self._started
            self._console.print(f"{self._line} ({seconds:.1f} s)", soft_wrap=True)
            self._line = ""
