"""Showing progress on a terminal."""

import importlib
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from recloom.train.hook import Hook
from recloom.train.hooks.log_lines import phase_title
from recloom.train.run import Run

_REFRESH_SECONDS = 0.1


class ProgressBar(Hook):
    """A bar for the current phase, in a terminal or a notebook. It leaves nothing behind."""

    order = -10  # it must be gone before other hooks print a phase's results
    every_rank = False

    def __init__(self) -> None:
        self._console: Console | None = None
        self._bar: Progress | None = None
        self._refreshed, self._in_notebook = 0.0, False
        self._shown: Any = None

    def on_start(self, run: Run) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._console = console if console.is_terminal and not console.is_jupyter else None
        self._in_notebook = console.is_jupyter

    def on_step(self, run: Run) -> None:
        if self._in_notebook and time.monotonic() - self._refreshed >= 5 * _REFRESH_SECONDS:
            counts = f' max="{run.batch_count}" value="{run.batches_done}"' * bool(run.batch_count)
            self._display(f"{phase_title(run)} <progress{counts}></progress> {run.batches_done}")
            self._refreshed = time.monotonic()
        if self._console is None:
            return
        if self._bar is None:
            self._bar = Progress(
                TextColumn(phase_title(run)),
                BarColumn(),
                MofNCompleteColumn(),
                TextColumn("{task.description}"),
                TimeRemainingColumn(),
                console=self._console,
                transient=True,
                auto_refresh=False,  # its thread would compete with training for a core
                redirect_stdout=False,  # which would send a hook's results to standard error
            )
            self._bar.add_task("", total=run.batch_count, completed=run.batches_done)
            self._bar.start()
        elif time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return
        loss = "" if run.last_batch is None else f"loss {float(run.last_batch.loss):.4f}"
        task = self._bar.task_ids[0]
        self._bar.update(task, completed=run.batches_done, description=loss, refresh=True)
        self._refreshed = time.monotonic()

    def on_phase_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _display(self, html: str) -> None:
        """A notebook has one output that changes, and needs no widgets for it."""
        display = importlib.import_module("IPython.display")
        if self._shown is None:
            self._shown = display.display(display.HTML(html), display_id=True)
        else:
            self._shown.update(display.HTML(html))

    def on_end(self, run: Run) -> None:
        if self._shown is not None:
            self._display("")
            self._shown = None

    def on_exception(self, run: Run) -> None:
        self.on_phase_end(run)
        self.on_end(run)
