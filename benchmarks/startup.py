"""How long a new process takes to finish its first embedding step, beyond importing its needs."""

import os
import subprocess
import sys
import tempfile
from statistics import median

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


def main():
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", PROGRAM]
        cold, *warm = (float(subprocess.check_output(command, env=environment)) for _ in range(6))
    print(
        f"\nFirst step with four dims: {cold:.2f} s compiling, {median(warm):.2f} s from the cache."
    )


if __name__ == "__main__":
    main()
