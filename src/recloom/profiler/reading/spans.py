"""A trace's spans as columns of numbers, some 30 bytes each."""

import math
from array import array
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from recloom.errors import UserError
from recloom.profiler.reading.stream import TraceStream
from recloom.profiler.trace_file import FORMAT

Kind = Literal["operator", "annotation", "python", "launch", "device"]
# By Kineto's category, in lower case. The capitalised ones are from 2021.
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(["cpu_op", "operator"], "operator"),
    "user_annotation": "annotation",
    **dict.fromkeys(["python_function", "overhead"], "python"),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "runtime", "xpu_runtime"], "launch"),
    **dict.fromkeys(["kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"], "device"),
}
PARTIAL_STEP = "ProfilerStep#partial"
_FARTHEST = 2**61  # nanoseconds from the first span


class Label(NamedTuple):
    name: str
    kind: Kind


class Thread:
    """Times are in nanoseconds. `links` ties a device's span to the call that launched it."""

    def __init__(self, home: tuple[str, str]) -> None:
        self.home = home  # for a side thread, the one that its spans ran on
        self.starts, self.ends, self.links = array("q"), array("q"), array("q")
        self.labels = array("i")


class Trace:
    def __init__(self, path: Path) -> None:
        self.threads: dict[tuple[str, str], Thread] = {}
        self.windows: list[tuple[int, int]] = []  # of the captures
        self.unfinished: Counter[str] = Counter()
        self._numbers: dict[tuple[str, Kind], int] = {}
        self._origin: int | None = None
        stream = TraceStream(path)
        for number, event in enumerate(stream, 1):
            if event.get("ph") == "X":
                try:
                    self._add(event)
                except (KeyError, TypeError, ValueError, OverflowError, AttributeError):
                    raise stream.foreign(
                        f"event {number:,} lacks a usable ts, dur or args"
                    ) from None
        if not (self.threads or self.windows):
            raise stream.foreign("it has no operators, kernels or annotations")
        self.labels = [Label(*label) for label in self._numbers]

        own, distributed = (_section(stream.header, key) for key in ("recloom", "distributedInfo"))
        if _number(own, "format") > FORMAT:
            raise UserError(f"{path} has trace format {own['format']}. Upgrade Recloom to read it.")
        self.is_ours, self.is_early = bool(own), own.get("early") is True
        self.rank = int(_number(distributed, "rank"))
        self.dropped = int(_number(own, "dropped_events"))
        self.seconds_without_operators = _number(own, "seconds_without_operators")

    def _add(self, event: dict[str, Any]) -> None:
        category = str(event.get("cat")).lower()
        if (kind := _KINDS.get(category)) is None and category != "trace":
            return
        ts = event["ts"]
        if self._origin is None:
            self._origin = math.floor(
                ts
            )  # old traces count from 1970, too far for a float's digits
        start = round((ts - self._origin) * 1000)
        end = start + max(round(event["dur"] * 1000), 0)
        if not -_FARTHEST < start <= end < _FARTHEST:
            raise ValueError
        if kind is None:
            self.windows.append((start, end))
            return
        name, args, link = str(event.get("name")), event.get("args") or {}, -1
        if args.get("finished") is False:
            self.unfinished[name] += 1
        if args.get("partial_step") is True:
            kind, name = "annotation", PARTIAL_STEP
        if kind in ("launch", "device") and type(args.get("correlation")) is int:
            link = args["correlation"] % 2**63
        key = str(event.get("pid")), str(event.get("tid"))
        if (thread := self.threads.get(key)) is None:
            thread = self.threads[key] = Thread((key[0], str(args.get("thread", key[1]))))
        thread.starts.append(start)
        thread.ends.append(end)
        thread.links.append(link)
        thread.labels.append(self._numbers.setdefault((name, kind), len(self._numbers)))


def _section(header: dict[str, Any], key: str) -> dict[str, Any]:
    section = header.get(key)
    return section if isinstance(section, dict) else {}


def _number(section: dict[str, Any], key: str) -> float:
    value = section.get(key)
    return value if isinstance(value, int | float) and abs(value) < 2**63 else 0
