"""Turning Ctrl-C and SIGTERM into a request that can wait for the end of a step."""

import contextlib
import os
import signal
import threading
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Training ended at a signal's request, between two steps.

    Attributes:
        signal: SIGINT or SIGTERM.
        saved: Whether the checkpoint was written.
    """

    def __init__(self, received: signal.Signals) -> None:
        super().__init__(f"Stopped by {received.name}. Go on with fit(..., resume=True).")
        self.signal, self.saved = received, False


class SignalTrap:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}
        self._process = os.getpid()

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # only that thread gets signals
        for kind in (signal.SIGINT, signal.SIGTERM):
            # An ignored signal, as in a shell's background job, stays ignored.
            if signal.getsignal(kind) not in (signal.SIG_IGN, None):
                self._previous[kind] = signal.signal(kind, self._handle)

    def remove(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _handle(self, number: int, frame: object) -> None:
        kind = signal.Signals(number)
        if os.getpid() != self._process:
            # A forked loader worker. It outlives a Ctrl-C, so that the step can get its batch.
            if kind == signal.SIGTERM:
                self.remove()
                signal.raise_signal(kind)
        elif self.received is None:
            self.received = kind
            # PyTorch's handler would raise in mid-step, if the signal ends a loader's worker.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            with contextlib.suppress(OSError):  # print could be in the middle of another print
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop at once.\n")
        elif kind == signal.SIGINT:  # schedulers repeat SIGTERM, which must not cut the save short
            raise KeyboardInterrupt
