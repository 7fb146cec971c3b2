"""Capturing traces of training steps."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from recloom.profiler import Profiler, Schedule
from recloom.profiler.profiler import enter_step, leave_step
from recloom.train.hook import Hook
from recloom.train.run import Run

REQUEST = "profile.request"
USUAL_STEPS = Schedule(skip=8, warmup=2, active=20)  # after kernels have been compiled
_POLL_SECONDS = 1.0
_POLL_STEPS = 10


class Profile(Hook):
    """Writes a trace to a folder for each capture, also when the run fails.

    Args:
        folder: For the traces.
        schedule: By the steps of this `fit`. None captures only on request.
        request: A file to watch; by default `profile.request` in the folder. When it appears it is
            removed, and the next 20 steps are captured, or as many as it says.
    """

    order = 200  # so that a step includes every other hook's work

    def __init__(
        self,
        folder: str | os.PathLike[str],
        schedule: Schedule | None = USUAL_STEPS,
        *,
        request: str | os.PathLike[str] | None = None,
    ) -> None:
        self._request = Path(folder) / REQUEST if request is None else Path(request)
        self._profiler = Profiler(schedule or Schedule(active=0), folder=folder)
        self._next_poll = 0.0

    def on_start(self, run: Run) -> None:
        self._request.parent.mkdir(parents=True, exist_ok=True)
        self._profiler.start(run.step)

    def on_phase_start(self, run: Run) -> None:
        leave_step(self._profiler)
        if run.phase == "train":
            enter_step(self._profiler)

    def on_step(self, run: Run) -> None:
        if run.phase != "train" or run.accumulating:
            return
        if steps := self._requested(run):
            self._profiler.request(steps)
        _unless_unwritable(self._profiler.step)

    def on_phase_end(self, run: Run) -> None:
        leave_step(self._profiler)  # validation is no part of a step

    def on_end(self, run: Run) -> None:
        leave_step(self._profiler)
        _unless_unwritable(self._profiler.stop)

    def on_exception(self, run: Run) -> None:
        self._profiler.__exit__(None, run.exception, None)

    def _requested(self, run: Run) -> int:
        if run.ranks > 1:  # One rank takes the file, and all must capture the same steps.
            if run.step % _POLL_STEPS:
                return 0
            return int(run.process_group.maximum(0 if run.rank else self._take_request())[0])
        if (now := time.monotonic()) < self._next_poll:
            return 0
        self._next_poll = now + _POLL_SECONDS
        return self._take_request()

    def _take_request(self) -> int:
        try:
            text = self._request.read_bytes()[:99].decode(errors="replace").strip()
            self._request.unlink()
        except OSError:
            return 0
        if not (counted := text.isdecimal() and int(text) > 0) and text:
            warnings.warn(f"{self._request} holds {text!r}, not a number of steps.", stacklevel=1)
        return int(text) if counted else USUAL_STEPS.active


def _unless_unwritable(action: Callable[[], None]) -> None:
    try:
        action()
    except OSError as error:
        warnings.warn(f"A trace could not be written, and the run goes on: {error}", stacklevel=1)
