"""Deciding when to capture, and keeping every capture."""

import atexit
import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Self

from recloom.profiler import annotations, trace_file
from recloom.profiler.annotations import Span, annotate
from recloom.profiler.capture import Capture, Limits
from recloom.profiler.operators import Operators
from recloom.profiler.schedule import Schedule


class Profiler:
    """Captures annotations on all threads, and PyTorch's operators and GPU kernels.

        with Profiler() as profiler:
            with annotate("load batch"):
                ...
        profiler.export("trace.json")

    Start, step and stop it on one thread: the one whose operators you want. If the program ends
    first, it is stopped then.

    Args:
        schedule: Which steps to capture, as counted by `step()`. By default, everything.
        folder: Each capture is written here when it ends. By default they go to a temporary one.
        operators: False captures only annotations, which costs far less.
        max_events: The most annotations, and the most of PyTorch's events, that a capture keeps.
        max_operator_seconds: PyTorch's buffer has no limit of its own. So a capture stops
            collecting operators at the first step, or end of an annotation, after this long.

    Attributes:
        traces: The file of each capture so far.
    """

    def __init__(
        self,
        schedule: Schedule | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        operators: bool = True,
        max_events: int = 500_000,
        max_operator_seconds: float = 10,
    ) -> None:
        if not (schedule is None or isinstance(schedule, Schedule)):
            raise TypeError(f"schedule must be a recloom.profiler.Schedule, got {schedule!r}.")
        if not (max_events >= 1 and max_operator_seconds > 0):
            raise ValueError("max_events and max_operator_seconds must be above 0.")
        self._schedule, self._wants_operators = schedule, operators
        self._limits = Limits(int(max_events), max_operator_seconds)
        self._folder = None if folder is None else Path(folder).absolute()
        self.traces: list[Path] = []
        self._thread: int | None = None  # while it runs
        self._process = 0
        self._capture: Capture | None = None
        # The annotations from before the first cycle, in case the job ends without a captured step.
        self._early: Capture | None = None
        self._warm: Operators | None = None
        self._step_span: Span | None = None
        self._first_step = self._steps = 0
        self._requested = self._requested_left = 0

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self._stop(error)
        except OSError as failure:
            if error is None:
                raise
            error.add_note(f"Its trace could not be written: {failure}")

    def start(self, first_step: int = 0) -> Self:
        """`first_step` is the number that the first step gets in traces."""
        if self._thread is not None:
            raise RuntimeError("This Profiler is running already.")
        self._first_step, self._steps, self._requested_left = first_step, 0, 0
        self._follow_schedule()
        if self._capture is None and self._schedule and self._schedule.active:
            self._capture = Capture(self._limits, None, first_step, early=True)
        self._thread = threading.get_ident()
        self._process = os.getpid()
        atexit.register(self._stop_at_exit)
        self._begin_step()
        return self

    def step(self) -> None:
        """Call this at the end of each step."""
        if self._thread is None:
            raise RuntimeError("The Profiler is not running. Use it in a with block.")
        self._check_thread()
        if self._step_span is not None:
            self._step_span.end()
        self._step_span, self._early = None, None
        self._steps, self._requested_left = self._steps + 1, max(self._requested_left - 1, 0)
        self._follow_schedule()
        self._begin_step()

    def request(self, steps: int = 10) -> None:
        """Capture so many steps, from the next. Any thread or signal handler may call this."""
        if steps < 1:
            raise ValueError(f"steps must be at least 1, got {steps}.")
        self._requested = steps

    def stop(self) -> None:
        self._stop(None)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write all the finished captures as one trace, gzipped if the name ends in .gz."""
        if not self.traces:
            raise RuntimeError(
                "No capture has finished. Export after the with block, and call step() in it if "
                "there is a schedule."
            )
        trace_file.merge(self.traces, Path(path))

    def _check_thread(self) -> None:
        if self._wants_operators and self._thread != threading.get_ident():
            raise RuntimeError("Step and stop a Profiler on the thread that started it.")

    def _stop_at_exit(self) -> None:
        """Kineto would crash a process that ends while it collects."""
        if self._process == os.getpid():
            self._thread = threading.get_ident()
            self._stop(None)

    def _stop(self, error: BaseException | None) -> None:
        if self._thread is None:
            return
        self._check_thread()
        atexit.unregister(self._stop_at_exit)
        # Without a schedule or a call of step(), there are no steps.
        if self._step_span is not None and (self._steps or self._schedule):
            self._step_span.args["partial_step"] = True
            self._step_span.__exit__(None if error is None else type(error), None, None)
        self._drop_step()
        early, last, warm = self._early, self._end_capture(), self._warm
        self._thread = self._early = self._warm = None
        if warm is not None:
            warm.discard()
        if early is not None:
            self._write(early)
        if last is not None:
            # The last step() may have started a cycle in which nothing then happened.
            just_begun = self._steps > 0 and last.first_step == self._first_step + self._steps
            if not just_begun or error is not None or last.has_annotations or not self.traces:
                self._write(last)

    def _follow_schedule(self) -> None:
        """End and start captures for the step that comes next."""
        stage = "active" if self._schedule is None else self._schedule.stage(self._steps)
        if requested := self._requested:
            self._requested, self._requested_left = 0, max(requested, self._requested_left)
        wanted = self._requested_left > 0 or stage in ("first", "active")
        goes_on = self._requested_left > 0 or stage == "active"

        if self._capture is not None and self._capture.early:
            self._early = self._end_capture() if wanted else None
        elif not goes_on and (done := self._end_capture()) is not None:
            self._write(done)

        if wanted and self._capture is None:
            if annotations.is_capturing():
                raise RuntimeError("Another Profiler is capturing. Stop it first.")
            operators, self._warm = self._warm or self._prepare(), None
            self._capture = Capture(self._limits, operators, self._first_step + self._steps)
        elif stage == "warmup" and not wanted and self._warm is None:
            self._warm = self._prepare()

    def _prepare(self) -> Operators | None:
        return Operators.prepare() if self._wants_operators else None

    def _end_capture(self) -> Capture | None:
        capture, self._capture = self._capture, None
        if capture is not None:
            capture.stop()
        return capture

    def _write(self, capture: Capture) -> None:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="recloom-"))
            weakref.finalize(self, _remove, self._folder, os.getpid())
        self._folder.mkdir(parents=True, exist_ok=True)
        self.traces.append(capture.write(self._folder))

    def _begin_step(self) -> None:
        if self._capture is not None and self._step_span is None:
            self._step_span = annotate(f"ProfilerStep#{self._first_step + self._steps}").begin()

    def _drop_step(self) -> None:
        """What follows is no part of a step, until `_begin_step`."""
        if self._step_span is not None:
            annotations.forget(self._step_span)
            self._step_span = None


def leave_step(profiler: Profiler) -> None:
    """Keep what follows out of every step, as the training loop does with a validation."""
    profiler._drop_step()


def enter_step(profiler: Profiler) -> None:
    """Begin the next step now, after `leave_step`."""
    profiler._begin_step()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked child
        shutil.rmtree(folder, ignore_errors=True)
