"""The GPU kernels beside `nn.EmbeddingBag(sparse=True)`, FBGEMM's CUDA build and a plain copy.

python -m benchmarks.gpu [NAME ...] [--seconds N]
"""

import argparse
import importlib.util
import warnings
from functools import partial
from statistics import median
from time import perf_counter

import torch

from benchmarks.embedding import BATCHES, STANDARD, case
from benchmarks.report import print_header, print_row
from recloom.workload.replaying import traffic
from recloom.workload.replaying.peers import Fbgemm, Torch
from recloom.workload.replaying.settings import Model
from recloom.workload.replaying.sides import Recloom

LARGE_BATCH = 65_536
COPY_BYTES = 1 << 30
LEAST_TURNS = 3


def seconds_of(action, device):
    """Until the device has finished, so the slower of host and device decides."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = perf_counter()
    action()
    wait()
    return perf_counter() - start


def medians(actions, device, seconds):
    """The actions take turns. The first turn compiles, and does not count."""
    turns, deadline = [], None
    while len(turns) <= LEAST_TURNS or perf_counter() < deadline:
        turns.append([seconds_of(action, device) for action in actions.values()])
        deadline = deadline or perf_counter() + seconds
    return dict(zip(actions, map(median, zip(*turns[1:], strict=True)), strict=True))


def forwards(side, batches):
    for batch in batches:
        side.forward(batch)


def steps(side, batches, gradients):
    for batch in batches:
        side.update(side.forward(batch), gradients)


def has_fbgemm(device):
    if not importlib.util.find_spec("fbgemm_gpu"):
        return False
    import fbgemm_gpu

    return device.type == "cpu" or fbgemm_gpu.__variant__ == "cuda"


def measure(workload, device, seconds, copy_bytes=COPY_BYTES):
    """The cells of one row."""
    kinds = {"Recloom": Recloom, "PyTorch": Torch} | (
        {"FBGEMM": Fbgemm} if has_fbgemm(device) else {}
    )
    data = [(ids.to(device), ends.to(device), None) for ids, ends, _ in workload.batches(BATCHES)]
    source, target = torch.ones(2, copy_bytes // 4, device=device)
    actions = {"copy": lambda: [target.copy_(source) for _ in range(BATCHES)]}
    for name, kind in kinds.items():
        side = kind(workload, Model(None, "RowwiseAdagrad"), device)
        batches = [side.prepare(batch) for batch in data]
        gradients = [torch.randn_like(output) for output in side.forward(batches[0])]
        actions["forward", name] = partial(forwards, side, batches)
        actions["step", name] = partial(steps, side, batches, gradients)
    ms = {key: 1e3 * x / BATCHES for key, x in medians(actions, device, seconds).items()}

    cells = []
    for part in ("forward", "step"):
        own = ms[part, "Recloom"]
        peers = [ms.get((part, name)) for name in ("PyTorch", "FBGEMM")]
        cells += [f"{own:.3f}", *(f"{x:.3f} ({x / own:.1f}x)" if x else "-" for x in peers)]
    # Every lookup counts, so hot rows that stay in the cache can take this past 100%.
    ids = data[0][0]
    moved = ids.nbytes + 4 * (len(ids) * workload.D + traffic.output_values(workload))
    rate, copy_rate = moved / ms["forward", "Recloom"] / 1e6, 2 * copy_bytes / ms["copy"] / 1e6
    return [*cells, f"{rate:.0f}", f"{copy_rate:.0f}", f"{rate / copy_rate:.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=STANDARD)
    parser.add_argument("--seconds", type=float, default=3, help="the least time per row")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "PyTorch finds no GPU, so there is nothing to measure.\n")
    import triton

    warnings.filterwarnings("ignore", "Sparse invariant checks")
    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    print(f"Milliseconds on {torch.cuda.get_device_name()}, {versions}; in brackets, our speed-up.")
    sides = ("Recloom", "PyTorch", "FBGEMM")
    times = [f"{part}, {side}" for part in ("Forward", "Step") for side in sides]
    print_header("Workload", "Batch", *times, "Forward, GB/s", "Copy, GB/s", "Of copy")
    for name in arguments.names:
        usual, _ = case(name)
        size = usual.batch_params.B
        for batch, workload in (
            (size, usual),
            (LARGE_BATCH, usual.scaled(batch=LARGE_BATCH / size)),
        ):
            print_row(
                name, f"{batch:,}", *measure(workload, torch.device("cuda"), arguments.seconds)
            )


if __name__ == "__main__":
    main()
