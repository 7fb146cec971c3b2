"""Dividing a trace's steps among the parts of a step, and its time among its spans."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recloom.profiler.reading.parts import STEP, Part, nested, part_of
from recloom.profiler.reading.spans import Thread, Trace

Intervals = NDArray[np.int64]  # [count, 2]
_BLOCK = 1 << 16
_WORK = (Part.EMBEDDINGS, Part.OPTIMIZER, Part.DENSE, Part.OTHER)


class Timing(NamedTuple):
    """In nanoseconds."""

    steps: list[int]  # each one's length; empty if the trace marks none
    parts: dict[Part, int]  # they add up to the steps or, without those, to the captures
    self_time: list[int]  # by label
    calls: list[int]


class _Sweep:
    """Walks a host thread, and notes what its innermost span is doing at each moment."""

    def __init__(self, thread: Thread, parts: list[int], self_time: list[int]) -> None:
        self.stretches = [array("q") for _ in Part]
        self.links, self.link_parts = array("q"), array("b")
        self._self_time, self._now = self_time, 0
        self._stack: list[tuple[int, int, int]] = []  # end, label and part
        for start, end, label, link in _in_order(thread):
            self._advance(start)
            part = nested(parts[label], self._stack[-1][2] if self._stack else 0)
            self._stack.append((end, label, part))
            if link >= 0:
                self.links.append(link)
                self.link_parts.append(part)
        self._advance(2**62)

    def _advance(self, to: int) -> None:
        stack, now = self._stack, self._now
        while stack:
            end, label, part = stack[-1]
            if (stop := min(end, to)) > now:
                self._self_time[label] += stop - now
                edges = self.stretches[part]
                if edges and edges[-1] == now:
                    edges[-1] = stop
                else:
                    edges.extend((now, stop))
                now = stop
            if end > to:
                break
            stack.pop()
        self._now = to

    def of(self, part: Part) -> Intervals:
        return np.asarray(self.stretches[part]).reshape(-1, 2)


def _in_order(thread: Thread) -> Iterator[tuple[int, int, int, int]]:
    columns = [np.asarray(c) for c in (thread.starts, thread.ends, thread.labels, thread.links)]
    order = np.lexsort((-columns[1], columns[0]))
    for first in range(0, len(order), _BLOCK):
        block = order[first : first + _BLOCK]
        yield from zip(*(column[block].tolist() for column in columns), strict=True)


def measure(trace: Trace) -> Timing:
    parts = [int(part_of(label)) for label in trace.labels]
    self_time, calls = [0] * len(parts), np.zeros(len(parts), np.int64)
    hosts, devices = {}, []
    for thread in trace.threads.values():
        calls += np.bincount(thread.labels, minlength=len(parts))
        if trace.labels[thread.labels[0]].kind == "device":
            devices.append(thread)
            for label, time in enumerate(np.bincount(thread.labels, _lengths(_intervals(thread)))):
                self_time[label] += int(time)
        else:
            hosts[thread] = _Sweep(thread, parts, self_time)
    steps, main = _steps(trace, list(hosts))
    if not len(scope := steps):
        everything = np.concatenate([*map(_intervals, trace.threads.values()), steps])
        scope = np.array(trace.windows or [(everything.min(), everything.max())], np.int64)

    # Each moment goes to the first of these that covers it. So communication counts only where
    # nothing hides it, and the host only where the GPU is idle.
    kernels = _kernels(devices, parts, list(hosts.values()))
    layers = [(part, kernels[part]) for part in (*_WORK, Part.COMMUNICATION, Part.DATA_WAIT)]
    if main is not None:
        own, rest = hosts[main], [sweep for thread, sweep in hosts.items() if thread is not main]
        beside = [sweep for thread, sweep in hosts.items() if thread.home == main.home]
        for sweep in (own, *(sweep for sweep in beside if sweep is not own)):
            layers += [(part, sweep.of(part)) for part in Part if part >= Part.DENSE]
        # Another thread that loads data is not a wait.
        layers += [
            (part, sweep.of(part)) for part in (*_WORK, Part.COMMUNICATION) for sweep in rest
        ]
        layers.append((Part.DENSE, own.of(Part.PASS)))
    return Timing(_lengths(steps).tolist(), _divide(scope, layers), self_time, calls.tolist())


def _steps(trace: Trace, hosts: list[Thread]) -> tuple[Intervals, Thread | None]:
    """The whole steps, and the thread that runs them; failing that, the busiest."""
    is_step = np.array([bool(STEP.fullmatch(label.name)) for label in trace.labels], bool)
    counts = {thread: int(is_step[thread.labels].sum()) for thread in hosts}
    main = max(hosts, key=lambda thread: (counts[thread], len(thread.labels)), default=None)
    if main is None or not counts[main]:
        return np.empty((0, 2), np.int64), main
    steps = _intervals(main)[is_step[main.labels]]
    steps = steps[np.argsort(steps[:, 0])]
    # PyTorch's profiler, stopped just after a step, leaves a sliver of the next. Ours marks it.
    if (
        not trace.is_ours
        and len(steps) > 1
        and _lengths(steps)[-1] < 0.1 * _lengths(steps)[:-1].min()
    ):
        steps = steps[:-1]
    return steps, main


def _kernels(devices: list[Thread], parts: list[int], hosts: list[_Sweep]) -> dict[Part, Intervals]:
    """A kernel whose name tells nothing belongs to whatever launched it."""

    def joined(columns: list[Any], last: Any) -> Any:
        return np.concatenate([*columns, last])

    links = joined([sweep.links for sweep in hosts], [2**63 - 1])
    launchers = joined([sweep.link_parts for sweep in hosts], [0]).astype(np.int8)
    order = np.argsort(links, kind="stable")
    wanted = joined([thread.links for thread in devices], np.empty(0, np.int64))
    found = order[np.searchsorted(links, wanted, sorter=order)]
    inherited = np.where(links[found] == wanted, launchers[found], 0)
    own = np.array(parts, np.int8)[joined([t.labels for t in devices], np.empty(0, np.int32))]
    part = np.where(own > Part.DENSE, own, np.maximum(own, inherited))
    intervals = joined([*map(_intervals, devices)], np.empty((0, 2), np.int64))
    return {each: intervals[part == each] for each in Part}


def _divide(scope: Intervals, layers: list[tuple[Part, Intervals]]) -> dict[Part, int]:
    scope = _union(scope)
    # Cover all that is out of scope first. Then each layer gets what it adds to the cover.
    covered = np.concatenate([[-(2**62) + 1], scope.ravel(), [2**62]]).reshape(-1, 2)
    times, left = dict.fromkeys([part for part in Part if part >= Part.DENSE], 0), _total(scope)
    for part, intervals in layers:
        if len(intervals):
            covered = _union(np.concatenate([covered, intervals]))
            gaps = int((covered[1:, 0] - covered[:-1, 1]).sum())
            times[part], left = times[part] + left - gaps, gaps
    times[Part.OTHER] += left
    return times


def _union(intervals: Intervals) -> Intervals:
    starts, ends = intervals[np.argsort(intervals[:, 0], kind="stable")].T
    reach = np.maximum.accumulate(ends)
    first = np.append(True, starts[1:] > reach[:-1])
    return np.stack([starts[first], reach[np.append(first[1:], True)]], axis=1)


def _intervals(thread: Thread) -> Intervals:
    return np.stack([thread.starts, thread.ends], axis=1)


def _lengths(intervals: Intervals) -> NDArray[np.int64]:
    return intervals[:, 1] - intervals[:, 0]


def _total(intervals: Intervals) -> int:
    return int(_lengths(intervals).sum())
