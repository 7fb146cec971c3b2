"""What a set of traces says, as plain data."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recloom.errors import UserError
from recloom.profiler.reading.parts import Part
from recloom.profiler.reading.spans import Label, Trace
from recloom.profiler.reading.timing import measure

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_TOP = 15
# Each part's key and title, and what to do when it is the largest.
PARTS = {
    Part.DATA_WAIT: ("data_wait", "data wait", "load ahead, or make the loader faster"),
    Part.EMBEDDINGS: ("embeddings", "embeddings", "try smaller dims or 16-bit tables"),
    Part.DENSE: ("dense", "dense compute", "try a smaller model or a larger batch"),
    Part.OPTIMIZER: ("optimizer", "the optimizer", "try a fused optimizer or a larger batch"),
    Part.COMMUNICATION: ("communication", "communication", "overlap it, or look for a slow rank"),
    Part.OTHER: ("other", "other or unmarked work", "read the top spans, or add annotations"),
}


@dataclass
class _Rank:
    files: list[str] = field(default_factory=list)
    steps: int = 0
    parts: Counter[Part] = field(default_factory=Counter)
    # Of files without steps. They count only if the rank has no others.
    unstepped: Counter[Part] = field(default_factory=Counter)

    def per_step(self) -> dict[Part, float]:
        times = self.parts if self.steps else self.unstepped
        return {part: times[part] / max(self.steps, 1) / 1e6 for part in PARTS}


def summarize(paths: Paths) -> dict[str, Any]:
    """Where the time went in Kineto traces, or folders of them, as `recloom trace --json` says."""
    ranks: defaultdict[int, _Rank] = defaultdict(_Rank)
    self_time: Counter[Label] = Counter()
    calls: Counter[Label] = Counter()
    unfinished: Counter[tuple[int, str]] = Counter()
    dropped, blind, early = 0, 0.0, False
    for path in _files(paths):
        trace = Trace(path)
        timing, rank = measure(trace), ranks[trace.rank]
        rank.files.append(str(path))
        rank.steps += len(timing.steps)
        (rank.parts if timing.steps else rank.unstepped).update(timing.parts)
        for label, time, count in zip(trace.labels, timing.self_time, timing.calls, strict=True):
            if not label.name.startswith("ProfilerStep#"):
                self_time[label] += time
                calls[label] += count
        unfinished.update({(trace.rank, name): n for name, n in trace.unfinished.items()})
        dropped, blind = dropped + trace.dropped, blind + trace.seconds_without_operators
        early |= trace.is_early
        del trace  # before the next is read

    times = {number: ranks[number].per_step() for number in sorted(ranks)}
    mean = {part: sum(each[part] for each in times.values()) / len(times) for part in PARTS}
    # Ranks wait for each other, so the slowest is the one with the most work, not the longest step.
    busy = {number: sum(each.values()) - each[Part.COMMUNICATION] for number, each in times.items()}
    steps = max(rank.steps for rank in ranks.values())
    return {
        **_described(steps, mean),
        "bottleneck": _bottleneck(mean, steps),
        "ranks": [
            {"rank": n, "files": ranks[n].files, **_described(ranks[n].steps, each)}
            for n, each in times.items()
        ],
        "slowest_rank": max(busy, key=busy.__getitem__) if len(busy) > 1 else None,
        "top_spans": [
            {"name": label.name, "kind": label.kind, "calls": calls[label], "self_ms": time / 1e6}
            for label, time in self_time.most_common(_TOP)
        ],
        "unfinished": [
            {"name": name, "rank": rank, "count": n} for (rank, name), n in unfinished.most_common()
        ],
        "dropped_events": dropped,
        "seconds_without_operators": blind,
        "caveats": _caveats(dropped, blind, early),
    }


def _described(steps: int, times: Mapping[Part, float]) -> dict[str, Any]:
    parts = {PARTS[part][0]: time for part, time in times.items()}
    return {"steps": steps, "step_ms": sum(times.values()), "parts_ms": parts}


def _bottleneck(times: Mapping[Part, float], steps: int) -> str:
    part, total = max(times, key=times.__getitem__), sum(times.values())
    if not total:
        return "The trace covers no time."
    whole, (_, title, advice) = "a step" if steps else "the capture", PARTS[part]
    return f"The largest part of {whole} is {title}, at {times[part] / total:.0%}: {advice}."


def _caveats(dropped: int, blind: float, early: bool) -> list[str]:
    possible = {
        f"{dropped:,} events were dropped at a capture's limit, so parts are missing.": dropped,
        f"For {blind:,.1f} s, only annotations were captured.": blind,
        "The job ended before its scheduled capture. These are its first steps, with annotations "
        "only, and they may include compiling kernels.": early,
    }
    return [text for text, applies in possible.items() if applies]


def _files(paths: Paths) -> list[Path]:
    files: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.is_dir():
            files.append(path)
        elif found := sorted([*path.glob("*.json"), *path.glob("*.json.gz")]):
            files += found
        else:
            raise UserError(f"{path} holds no .json or .json.gz trace. Name the files.")
    if not files:
        raise UserError("No trace was given.")
    return list({file.resolve(): file for file in files}.values())
