"""One stretch of recording, and the trace made from it."""

import itertools
import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from recloom.profiler import annotations, lanes, trace_file
from recloom.profiler.annotations import Ended, Recorder
from recloom.profiler.operators import Operators

Event = dict[str, Any]
_DAY = 86_400 * 10**9


class Limits(NamedTuple):
    events: int
    operator_seconds: float


def _unix_offset() -> int:
    """Unix time less the monotonic counter, from the tightest of a few readings."""
    readings = [(time.perf_counter_ns(), time.time_ns(), time.perf_counter_ns()) for _ in range(9)]
    before, unix, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return unix - (before + after) // 2


class Capture:
    """It starts when it is made."""

    def __init__(
        self, limits: Limits, operators: Operators | None, first_step: int, *, early: bool = False
    ) -> None:
        """An `early` one covers the steps before a schedule's first cycle."""
        self.first_step, self.early = first_step, early
        self._limits, self._operators = limits, operators
        self._recorder = Recorder(limits.events)
        self._open: list[Ended] = []
        self._paused_at: int | None = None
        self._dropped = 0
        if operators is not None:
            operators.start()
        self._offsets = [_unix_offset()]
        self._start = self._end = time.perf_counter_ns()
        # Midnight: near enough for exact nanoseconds in a float, and the same on every rank.
        self._base = (self._start + self._offsets[0]) // _DAY * _DAY
        if operators is not None:
            self._recorder.alarm = self._start + int(min(limits.operator_seconds, 1e9) * 1e9)
            self._recorder.on_alarm = self._pause_operators
        annotations.attach(self._recorder)

    def _pause_operators(self) -> None:
        if self._operators is not None and self._operators.pause():
            self._recorder.alarm, self._paused_at = 2**63, time.perf_counter_ns()

    @property
    def has_annotations(self) -> bool:
        """Whether any has ended in it, other than a step."""
        return any(not str(s.name).startswith("ProfilerStep#") for s in self._recorder.ended())

    def stop(self) -> None:
        self._end, self._open = annotations.detach()
        self._end = max(self._end, self._start + 1)
        self._recorder.on_alarm = lambda: None
        self._offsets.append(_unix_offset())
        if self._operators is not None:
            self._operators.stop()

    def write(self, folder: Path) -> Path:
        """To a new file, named for the rank and the first step."""
        theirs = (
            [] if self._operators is None else self._limited(self._operators.events(self._base))
        )
        own = self._spans()
        ours, threads = list(self._events(own)), dict(span.thread for span in own)
        names = [lanes.thread_name(os.getpid(), tid, name) for tid, name in threads.items()]
        spans = [event for event in theirs if event["ph"] == "X"]
        side_threads = lanes.separate(ours, spans)
        window = {"ph": "X", "cat": "Trace", "name": "Recloom capture", "pid": "Spans"}
        window |= {"tid": "Recloom"}
        times = {"ts": self._time(self._start), "dur": self._end - self._start, "args": {}}
        events = itertools.chain(theirs, names, side_threads, ours, [window | times])

        header = self._header()
        stem = f"rank{header['distributedInfo']['rank']}-step{self.first_step}"
        files = (f"{stem}{f'-{n}' if n > 1 else ''}.json.gz" for n in itertools.count(1))
        path = next(folder / name for name in files if not (folder / name).exists())
        trace_file.write(path, header, map(_in_microseconds, events))
        return path

    def _limited(self, events: Iterator[Event]) -> list[Event]:
        kept: list[Event] = []
        spans = 0
        for event in events:
            spans += event["ph"] == "X"
            if spans <= self._limits.events or event["ph"] == "M":
                kept.append(event)
        self._dropped = max(spans - self._limits.events, 0)
        return kept

    def _time(self, counter: int) -> int:
        """Nanoseconds since the base. Like Kineto, it spreads any drift over the capture."""
        first, last = self._offsets
        drift = (last - first) * (counter - self._start) // (self._end - self._start)
        # More than that is no drift: the clock was set, and Kineto's events cannot be matched.
        return counter + first - self._base + (drift if abs(last - first) < 10**7 else 0)

    def _spans(self) -> list[Ended]:
        """One that ended just as the capture stopped is on both lists."""
        ended = self._recorder.ended()
        still_open = {(span.start, span.thread, id(span.name)): span for span in self._open}
        for span in ended:
            still_open.pop((span.start, span.thread, id(span.name)), None)
        return [span for span in (*ended, *still_open.values()) if span.start < self._end]

    def _events(self, spans: list[Ended]) -> Iterator[Event]:
        pid = os.getpid()
        for name, given, start, thread, end, end_thread, error in spans:
            args = {key: _plain(value) for key, value in (given or {}).items()}
            if "finished" in args:  # readers take that key for Kineto's
                args["finished_argument"] = args.pop("finished")
            if start < self._start:
                args["began_before_capture"] = True
            if end > self._end:
                args["finished"] = False
            elif error is not None and error is not GeneratorExit:
                args["exception"] = error.__name__
            if end_thread != thread:
                args["ended_on_thread"] = end_thread[0]
            ts = self._time(max(start, self._start))
            duration = max(self._time(min(end, self._end)) - ts, 1)
            event = {"ph": "X", "cat": "user_annotation", "name": str(name), "pid": pid}
            yield event | {"tid": thread[0], "ts": ts, "dur": duration, "args": args}

    def _header(self) -> dict[str, Any]:
        kineto = {} if self._operators is None else self._operators.header
        paused = self._paused_at
        return {
            "schemaVersion": 1,
            "distributedInfo": kineto.get("distributedInfo") or _distributed_info(),
            "deviceProperties": kineto.get("deviceProperties", []),
            "host_name": socket.gethostname(),
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": self._base,
            "recloom": {
                "format": trace_file.FORMAT,
                "early": self.early,
                "dropped_events": self._dropped + self._recorder.dropped,
                "seconds_without_operators": 0 if paused is None else (self._end - paused) / 1e9,
            },
        }


def _distributed_info() -> dict[str, Any]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return {"rank": 0, "world_size": 1}
    return {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}


def _in_microseconds(event: Event) -> Event:
    return event | {key: event[key] / 1000 for key in ("ts", "dur") if key in event}


def _plain(value: Any, depth: int = 4) -> Any:
    """As strict JSON. Nothing that a user passes may cost them the trace."""
    try:
        if type(value).__module__ == "numpy" and value.shape == ():
            value = value.item()
        if (
            value is None
            or isinstance(value, str)
            or (isinstance(value, int) and abs(value) < 1e99)
        ):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if depth and isinstance(value, list | tuple):
            return [_plain(item, depth - 1) for item in value]
        if depth and isinstance(value, dict):
            return {str(key): _plain(item, depth - 1) for key, item in value.items()}
        return str(value)[:200]
    except Exception:
        return f"<{type(value).__name__}>"
