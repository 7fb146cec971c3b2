"""An annotation beside `record_function`, and reading a large trace.

python -m benchmarks.profiler [annotations | reading]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.report import print_header, print_row

SPANS, ROUNDS, TRACE_BYTES = 5000, 21, 500e6


def annotations():
    import torch

    from recloom.profiler import Profiler, annotate

    def cost(span, profiler):
        with profiler():
            start = perf_counter()
            for _ in range(SPANS):
                with span("name"):
                    pass
            return (perf_counter() - start) / SPANS * 1e6

    print("Microseconds for one empty with block.")
    print_header("Profiler", "annotate", "record_function", "Share")
    states = {"Off": [contextlib.nullcontext] * 2, "On": [Profiler, torch.profiler.profile]}
    for state, (ours, theirs) in states.items():
        pairs = [
            (cost(annotate, ours), cost(torch.profiler.record_function, theirs))
            for _ in range(ROUNDS)
        ]
        own, peer = map(median, zip(*pairs, strict=True))
        print_row(state, f"{own:.2f}", f"{peer:.2f}", f"{median(a / b for a, b in pairs):.0%}")


def write_large_trace(path):
    """Steps of operators that each launch a kernel, in events of Kineto's usual size."""

    def span(cat, name, pid, ts, dur, link):
        args = {"External id": link, "correlation": link, "Record function id": 0, "Ev Idx": link}
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": 7, "ts": ts + 7e12}
        return json.dumps(event | {"dur": dur, "args": args}) + ",\n"

    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        step = 0
        while file.tell() < TRACE_BYTES:
            file.write(span("user_annotation", f"ProfilerStep#{step}", 1, step * 1e4, 1e4, 0))
            for link in range(step * 1000, (step := step + 1) * 1000):
                file.write(span("cpu_op", f"aten::op{link % 50}", 1, link * 10, 8.125, link))
                file.write(span("cuda_runtime", "cudaLaunchKernel", 1, link * 10 + 1, 3.5, link))
                file.write(
                    span("kernel", f"void kernel<{link % 50}>()", 0, link * 10 + 5, 4.25, link)
                )
        file.write("{}]}")
    return step * 3001


def reading():
    with tempfile.TemporaryDirectory() as folder:
        spans = write_large_trace(path := Path(folder) / "large.json")
        start = perf_counter()
        command = [sys.executable, "-m", "recloom", "trace", path]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        print(
            f"\n`recloom trace` read {path.stat().st_size / 1e6:.0f} MB, {spans:,} spans, in "
            f"{perf_counter() - start:.0f} s, with a peak of {usage.ru_maxrss * 1024 / 1e6:.0f} MB."
        )


def main():
    parts = {"reading": reading, "annotations": annotations}  # the first before PyTorch is loaded
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        parts[name]()


if __name__ == "__main__":
    main()
