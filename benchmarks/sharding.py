"""A DLRM step on two ranks beside TorchRec's `DistributedModelParallel`, and each rank's memory.

python -m benchmarks.sharding [speed] [memory] [planner]
"""

import argparse
import os
import resource
from time import perf_counter

import numpy as np
import torch
from torch import distributed

from benchmarks.dlrm import JOBS, Recloom, TorchRec, on_ranks, own_batches, step_seconds
from benchmarks.report import print_header, print_row
from recloom import train
from recloom.embedding import RowwiseAdagrad, Table
from recloom.sharding import planner

RANKS, JOB = 2, JOBS["dlrm-multihot"]


def speed(folder):
    data = own_batches(JOB)
    sides = {
        "Recloom": Recloom(JOB, data),
        "Recloom, by Gloo alone": Recloom(JOB, data, shortcut=False),
        "Recloom, by Gloo in bfloat16": Recloom(
            JOB, data, shortcut=False, wire_dtype=torch.bfloat16
        ),
        "Recloom, every table by rows": Recloom(JOB, data, pins=dict.fromkeys(JOB.names, "row")),
        "TorchRec": TorchRec(JOB, data, pipelined=False),
        "TorchRec, TrainPipelineSparseDist": TorchRec(JOB, data, pipelined=True),
    }
    steps = step_seconds(sides)
    if not distributed.get_rank():
        peer = min(own for name, own in steps.items() if name.startswith("TorchRec"))
        print_header("Side", "Step, ms", "Speed against TorchRec's best")
        for name, own in steps.items():
            print_row(name, f"{1e3 * own:.1f}", f"{peer / own:.2f}x")


def memory(folder):
    def peak():
        own = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
        distributed.all_reduce(own, distributed.ReduceOp.MAX)
        return own.item()

    data, ranks = own_batches(JOB), distributed.get_world_size()
    before = peak()
    hooks = train.Checkpoint(folder / "checkpoints"), train.BestWeights(folder / "best.safetensors")
    side = Recloom(JOB, data, *hooks)
    built = peak()
    side.turn(validate=True)
    after, tables = peak(), sum(4 * table.rows * table.dim for table in JOB.workload.tables) / 1e6
    if not distributed.get_rank():
        added = (f"{x - before:,.0f} ({(x - before) / tables:.0%})" for x in (built, after))
        print_row(str(ranks), f"{tables:,.0f}", f"{before:,.0f}", *added)


def planning():
    rng = np.random.default_rng(0)
    sizes = (10 ** rng.uniform(1, 8.5, 1000)).astype(int).tolist()
    tables = [Table(f"t{n}", rows, int(rng.choice([16, 64, 128]))) for n, rows in enumerate(sizes)]
    traffic = {table.name: (65536, 65536 * int(rng.integers(1, 40))) for table in tables}
    start = perf_counter()
    plan = planner.place(tables, traffic, 128, RowwiseAdagrad, None, None, torch.float32)
    seconds, ranks = perf_counter() - start, plan.describe()["ranks"]
    print(f"1,000 tables on 128 ranks: {seconds:.2f} s. The busiest rank against the mean:")
    for key in ("memory_bytes", "lookups", "traffic_bytes"):
        values = [rank[key] for rank in ranks]
        print(f"  {key}: {max(values) / np.mean(values):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "memory", "planner"])
    parts = parser.parse_args().parts
    os.environ["OMP_NUM_THREADS"] = "1"
    if "speed" in parts:
        on_ranks(speed, RANKS)
    if "memory" in parts:
        print("Peak resident megabytes of the largest rank; in brackets, the share of the tables.")
        print_header(
            "Ranks", "Tables", "Before the model", "Added by building", "And by training and saving"
        )
        for ranks in (1, RANKS):
            on_ranks(memory, ranks)
    if "planner" in parts:
        planning()


if __name__ == "__main__":
    main()
