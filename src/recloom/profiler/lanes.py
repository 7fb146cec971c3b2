"""Keeping each thread's spans properly nested, since Perfetto drops those that are not."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Event = dict[str, Any]
_FIRST_SIDE_THREAD = 10_000_000  # above any real thread's id on Linux
_ANNOTATION, _OPERATOR, _STEP = range(3)  # of two that cross, the lower leaves its thread


def thread_name(pid: object, tid: object, name: str) -> Event:
    return {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}


def separate(ours: Sequence[Event], theirs: Sequence[Event]) -> list[Event]:
    """Move spans that partly overlap another to side threads. Returns those threads' names."""
    threads: defaultdict[tuple[Any, Any], list[tuple[Event, int]]] = defaultdict(list)
    for event in ours:
        rank = _STEP if event["name"].startswith("ProfilerStep#") else _ANNOTATION
        threads[event["pid"], event["tid"]].append((event, rank))
    for event in theirs:
        threads[event["pid"], event["tid"]].append((event, _OPERATOR))
    names: list[Event] = []
    for (pid, tid), spans in threads.items():
        side: list[list[int]] = []  # the ends of each side thread's open spans
        first = _FIRST_SIDE_THREAD + len(names)
        for event in sorted(_crossing(spans), key=_outermost_first):
            event.setdefault("args", {})["thread"] = tid
            event["tid"] = first + _place(side, event["ts"], event["ts"] + event["dur"])
        names += [thread_name(pid, first + n, f"{tid}, overlapping") for n in range(len(side))]
    return names


def _outermost_first(event: Event) -> tuple[int, int]:
    return event["ts"], -event["dur"]


def _crossing(spans: list[tuple[Event, int]]) -> list[Event]:
    """Those that must leave for the rest to nest."""
    leaving: list[Event] = []
    stack: list[tuple[int, int, Event]] = []
    for event, rank in sorted(spans, key=lambda span: _outermost_first(span[0])):
        start, end = event["ts"], event["ts"] + event["dur"]
        while stack and stack[-1][0] <= start:
            stack.pop()
        kept = len(stack)
        while kept and stack[kept - 1][0] < end:
            kept -= 1
        if any(other >= rank for _, other, _ in stack[kept:]):
            leaving.append(event)
        else:
            leaving += [crossed for _, _, crossed in stack[kept:]]
            stack[kept:] = [(end, rank, event)]
    return leaving


def _place(side: list[list[int]], start: int, end: int) -> int:
    """Add a span to the first side thread on which it nests."""
    for number, ends in enumerate(side):
        while ends and ends[-1] <= start:
            ends.pop()
        if not ends or end <= ends[-1]:
            ends.append(end)
            return number
    side.append([end])
    return len(side) - 1
