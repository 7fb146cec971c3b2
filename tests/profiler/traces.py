"""Reading and making small traces."""

import gzip
import itertools
import json


def load(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    data = path.read_bytes()
    return json.loads(
        gzip.decompress(data) if path.suffix == ".gz" else data, parse_constant=refuse
    )


def spans(path, category="user_annotation"):
    """In order of their start. It also checks what Perfetto needs: each thread's spans nest."""
    events = [event for event in load(path)["traceEvents"] if event["ph"] == "X"]
    for _, own in itertools.groupby(sorted(events, key=thread), thread):
        ends = []
        for start, end in sorted(map(edges, own), key=lambda pair: (pair[0], -pair[1])):
            ends = [other for other in ends if other > start]
            assert all(other >= end for other in ends)
            ends.append(end)
    return sorted((event for event in events if event["cat"] == category), key=edges)


def thread(event):
    return str(event["pid"]), str(event["tid"])


def edges(event):
    start = round(event["ts"] * 1000)
    return start, start + round(event["dur"] * 1000)


def span(name, start, end, cat="user_annotation", tid=1, **args):
    """Times are in milliseconds."""
    times = {"ts": 1000 * start, "dur": 1000 * (end - start)}
    return {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": tid, **times, "args": args}


def write(path, events, **header):
    path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": events, **header}))
    return path
