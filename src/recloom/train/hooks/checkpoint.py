"""Saving the whole run."""

import os
from pathlib import Path
from signal import Signals
from typing import Any

from recloom._distributed.group import ProcessGroup
from recloom.errors import UserError, whole_number
from recloom.profiler import annotate
from recloom.train.hook import Hook
from recloom.train.run import Run
from recloom.train.signals import Interrupted, SignalTrap
from recloom.train.storage import shards
from recloom.train.storage.folder import CheckpointFolder, checkpoints_in


class Checkpoint(Hook):
    """Saves all that `fit(..., resume=True)` needs.

    It saves after each validation (without those, each epoch) and before the first. On Ctrl-C or
    SIGTERM it lets the step finish, saves, and raises `Interrupted`.

    Args:
        folder: For this run alone.
        every: Also save after each so many steps.
        keep: How many of the newest to keep.
    """

    order = 100  # it must see what every other hook has done

    def __init__(
        self, folder: str | os.PathLike[str], *, every: int | None = None, keep: int = 2
    ) -> None:
        self._path, self._keep = Path(folder), whole_number("keep", keep)
        self._every = None if every is None else whole_number("every", every)
        self._folder: CheckpointFolder | None = None
        self._trap = SignalTrap()
        self._paused = False  # and saved; a resume must not see what happens after that
        self._interruption: Interrupted | None = None

    def _open(self, resume: bool, process_group: ProcessGroup) -> dict[str, Any] | None:
        """The trainer calls this before any hook's `on_start`."""
        self._trap, self._paused, self._interruption = SignalTrap(), False, None
        self._folder = CheckpointFolder(self._path, self._keep, process_group)
        if resume:
            return self._folder.newest()
        process_group.on_first(self._require_empty)
        return None

    def _require_empty(self) -> None:
        if checkpoints_in(self._path):
            raise UserError(
                f"{self._path} holds an earlier run. Pass resume=True, or choose another folder."
            )

    def on_start(self, run: Run) -> None:
        self._trap.install()

    def on_step(self, run: Run) -> None:
        if run.accumulating:
            return
        due = run._state.paused or (self._every and run.step % self._every == 0)
        if due and run.phase == "train" and self._signal(run) is None:
            self._save(run)
            self._paused = run._state.paused
        self._obey_signal(run)

    def on_phase_end(self, run: Run) -> None:
        # Before the first validation too: it is where mistakes show, and it writes the first model.
        if self._signal(run) is None and not (
            run.validation_due and run._state.position.validated_step
        ):
            self._save(run)
        self._obey_signal(run)

    def on_end(self, run: Run) -> None:
        self._obey_signal(run)
        self._close()

    def on_exception(self, run: Run) -> None:
        # A signal to the whole job also ends a loader's workers, and the next fetch then fails.
        between_steps = isinstance(run.exception, Exception) and (
            run._train.failed_in_place or run._state.hooks_before_validation is not None
        )
        try:
            if isinstance(run.exception, Interrupted):
                self._interruption = run.exception
            elif between_steps and run.ranks == 1 and self._trap.received is not None:
                self._interruption = Interrupted(self._trap.received)
            if self._interruption is not None and self._folder is not None:
                self._save(run)  # the other hooks have undone what a validation had changed
                self._interruption.saved = True
        finally:
            self._close()

    def _signal(self, run: Run) -> Signals | None:
        return self._trap.received if run.ranks == 1 else run._state.signal

    def _obey_signal(self, run: Run) -> None:
        if (received := self._signal(run)) is not None:
            raise Interrupted(received)

    @annotate("recloom.checkpoint")
    def _save(self, run: Run) -> None:
        if self._folder is None or self._paused:
            return
        if run.ranks == 1:
            self._folder.save(run.step, run._snapshot())
        else:
            parts = shards.split(run._snapshot(), run.model, run.optimizers)
            self._folder.save_parts(run.step, *parts)

    def _close(self) -> None:
        self._trap.remove()
        if self._folder is not None:
            self._folder.close()
            self._folder = None
