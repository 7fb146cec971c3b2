"""How long a new process takes to reach its first step, and to print the help."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.reading import write_criteo
from benchmarks.report import print_header, print_row

PROGRAM = """
import time, numba, torch
start = time.perf_counter()
from recloom.embedding import BatchedEmbedding, RowwiseAdagrad, Table
op = BatchedEmbedding([Table(f"t{dim}", 1000, dim) for dim in (16, 32, 64, 128)])
optimizer = RowwiseAdagrad(op, lr=0.05)
op(torch.arange(8), torch.arange(9)).sum().backward()
optimizer.step()
print(time.perf_counter() - start)
"""

EXIT_HOOK = """
import os, recloom.train
class Exit(recloom.train.Hook):
    def on_step(self, run):
        os._exit(0)
"""


def command_seconds(*arguments, **options):
    start, command = perf_counter(), [sys.executable, "-m", "recloom", *arguments]
    subprocess.run(command, check=True, capture_output=True, **options)
    return perf_counter() - start


def operator_alone(folder, **options):
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM], **options))


def train(folder, **options):
    hook, out = '--set=run.hooks=["hook:Exit"]', tempfile.mkdtemp(dir=folder)
    return command_seconds("train", "rows", "--label=c0", hook, "--out", out, cwd=folder, **options)


def main():
    print_header("Until the end of", "Empty caches, s", "Warm")
    for name, measure in {
        "`recloom --help`": lambda folder, **options: command_seconds("--help", **options),
        "The first step of `recloom train`, on 100,000 rows": train,
        "The operator's first step, after its imports": operator_alone,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            write_criteo(Path(folder, "rows"), 100_000)
            Path(folder, "hook.py").write_text(EXIT_HOOK)
            environment = os.environ | {"NUMBA_CACHE_DIR": folder, "XDG_CACHE_HOME": folder}
            cold, *warm = (measure(folder, env=environment) for _ in range(6))
        print_row(name, f"{cold:.2f}", f"{median(warm):.2f}")


if __name__ == "__main__":
    main()
