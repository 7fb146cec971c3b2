"""Stopping before a deadline."""

import time

from recloom.errors import positive_number
from recloom.train.hook import Hook
from recloom.train.run import Run


class TimeLimit(Hook):
    """Stops training so many seconds into `fit`. A resume goes on, with as long again.

    The checkpoint comes after that, as does the run's first validation if it has had none.
    """

    every_rank = False

    def __init__(self, seconds: float) -> None:
        self._seconds = positive_number("seconds", seconds)
        self._deadline = 0.0
        self.reached = False

    def on_start(self, run: Run) -> None:
        self._deadline, self.reached = time.monotonic() + self._seconds, False

    def on_step(self, run: Run) -> None:
        if time.monotonic() >= self._deadline and not run.stopping:
            self.reached = True
            run.stop(resumable=True)
