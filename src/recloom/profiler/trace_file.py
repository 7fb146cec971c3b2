"""Writing Kineto's JSON."""

import gzip
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from recloom._io.files import atomic
from recloom.profiler.reading.stream import TraceStream

FORMAT = 1
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)


def write(path: Path, header: Mapping[str, Any], events: Iterable[Mapping[str, Any]]) -> None:
    """The header goes first and keeps its spaces, since HTA finds the rank by a text search."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch:
        zipped = path.suffix.lower() == ".gz"
        # Perfetto shows escapes as they are, so only a lone surrogate gets one.
        text = "utf-8", "backslashreplace"
        with gzip.open(scratch, "wt", 1, *text) if zipped else scratch.open("w", -1, *text) as file:
            file.write(json.dumps(header)[:-1] + ',\n"traceEvents": [')
            encode, separator = _ENCODER.encode, "\n"
            for event in events:
                file.write(separator + encode(event))
                separator = ",\n"
            file.write("\n]}\n")


def merge(traces: Sequence[Path], path: Path) -> None:
    """Of files that `write` made."""
    headers = []
    for trace in traces:
        stream = TraceStream(trace)
        next(iter(stream))
        headers.append(stream.header)
    base = headers[0]["baseTimeNanoseconds"]
    counts = ("dropped_events", "seconds_without_operators")
    own = {key: sum(header["recloom"][key] for header in headers) for key in counts}

    def events() -> Iterator[Mapping[str, Any]]:
        for number, (trace, header) in enumerate(zip(traces, headers, strict=True)):
            shift = (header["baseTimeNanoseconds"] - base) // 1000
            for event in TraceStream(trace):
                if "ts" in event:
                    event["ts"] = round(event["ts"] + shift, 3)
                if isinstance(event.get("id"), int):  # each capture numbers its arrows from 1
                    event["id"] += number << 32
                yield event

    write(path, headers[0] | {"recloom": headers[0]["recloom"] | own}, events())
