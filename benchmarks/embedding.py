"""The embedding operator beside FBGEMM and `nn.EmbeddingBag(sparse=True)`.

python -m benchmarks.embedding [standard | variants | NAME ...] [--seconds N] [--threads N]
"""

import argparse
import contextlib
import itertools
import warnings
from statistics import geometric_mean, median
from time import perf_counter
from unittest import mock

import torch

from benchmarks.report import print_header, print_row
from benchmarks.sides import SIDES, Recloom, Unsupported
from benchmarks.workloads import STANDARD, VARIANTS
from recloom.embedding.kernels.cpu import threads


def measure(workload, batches, seconds):
    """Each side's median (forward, step) seconds. Sides take turns at the eight batches."""
    gradient = torch.randn(workload.output_shape(batches[0][0]))
    runs = {}
    for name, build in SIDES.items():
        with contextlib.suppress(Unsupported):
            side = build(workload)
            own = [side.prepare(batch) for batch in batches]
            runs[name] = side, own, side.prepare_gradient(own[0], gradient.clone())
    times = {name: [] for name in runs}
    deadline = perf_counter() + seconds
    for turn in itertools.count():
        if turn > 3 and perf_counter() > deadline:  # the first turn only warms up
            break
        for name, (side, own, own_gradient) in runs.items():
            for batch in own:
                start = perf_counter()
                output = side.forward(batch)
                middle = perf_counter()
                if not workload.bits:
                    side.update(output, own_gradient)
                times[name].append((middle - start, perf_counter() - start))
                del output
    warm = {name: pairs[len(batches) :] for name, pairs in times.items()}
    return {name: tuple(map(median, zip(*pairs, strict=True))) for name, pairs in warm.items()}


def python_share(workload, batches):
    """The part of Recloom's step that is spent outside its kernels."""
    side, gradient = Recloom(workload), torch.randn(workload.output_shape(batches[0][0]))
    run, inside, shares = threads.run, [], []

    def timed(*arguments):
        start = perf_counter()
        run(*arguments)
        inside.append(perf_counter() - start)

    with mock.patch.object(threads, "run", timed):
        for batch in batches * 8:
            inside.clear()
            start = perf_counter()
            side.update(side.forward(batch), gradient)
            shares.append(1 - sum(inside) / (perf_counter() - start))
    return median(shares)


def bandwidth():
    """Bytes a second when streaming through 1 GiB: (read only, read and written in place)."""
    values = torch.ones(1 << 28)

    def best(action):
        seconds = []
        for _ in range(7):
            start = perf_counter()
            action()
            seconds.append(perf_counter() - start)
        return values.nbytes / min(seconds)

    return best(values.sum), 2 * best(values.neg_)


def compulsory_bytes(w, batch):
    """The least that (forward, update) must move, if every repeated row came from a cache."""
    indices, offsets, _ = batch
    parts = indices.tensor_split(offsets[w.batch : -1 : w.batch].tolist())
    distinct = sum(len(part.unique()) for part in parts)
    output = 4 * w.batch * w.tables * w.dim
    row, state = 4 * w.dim, 4
    forward = indices.nbytes + offsets.nbytes + distinct * row + output
    return forward, output + 2 * distinct * (row + state)


def print_times(name, workload, results):
    def cells(side):
        if side not in results:
            return ["-", "-"]
        texts = [
            f"{seconds * 1e3:.2f}" + ("" if side == "Recloom" else f" ({seconds / own:.1f}x)")
            for seconds, own in zip(results[side], results["Recloom"], strict=True)
        ]
        return [texts[0], "-" if workload.bits else texts[1]]

    forwards, steps = zip(*map(cells, SIDES), strict=True)
    print_row(name, *forwards, *steps)


def print_traffic(traffic):
    read, rewrite = bandwidth()
    print(f"\nStreaming: {read / 1e9:.0f} GB/s read, {rewrite / 1e9:.0f} GB/s read and written.")
    print_header(
        "Workload", "Forward, GB/s", "Of streaming", "Update, GB/s", "Of streaming", "Python"
    )
    for name, (forward, update, python) in traffic.items():
        rates = (f"{forward / 1e9:.0f}", f"{forward / read:.0%}")
        print_row(name, *rates, f"{update / 1e9:.0f}", f"{update / rewrite:.0%}", f"{python:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["standard", "variants"])
    parser.add_argument("--seconds", type=float, default=10, help="the least time per workload")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    groups, known = {"standard": STANDARD, "variants": VARIANTS}, STANDARD | VARIANTS
    names = [name for given in arguments.names for name in groups.get(given, [given])]

    print(f"Milliseconds on {arguments.threads} threads; in brackets, Recloom's speed-up.")
    print_header("Workload", *(f"{part}, {side}" for part in ("Forward", "Step") for side in SIDES))
    speedups, traffic = [], {}
    for name in names:
        batches = known[name].batches()
        results = measure(known[name], batches, arguments.seconds)
        print_times(name, known[name], results)
        if name in STANDARD:
            forward, step = results["Recloom"]
            speedups.append(results["FBGEMM"][1] / step)
            moved = compulsory_bytes(known[name], batches[0])
            traffic[name] = (
                moved[0] / forward,
                moved[1] / (step - forward),
                python_share(known[name], batches),
            )
    if traffic:
        print(f"\nStep against FBGEMM, geometric mean: {geometric_mean(speedups):.1f}x")
        print_traffic(traffic)


if __name__ == "__main__":
    main()
