"""`MetricSet` beside TorchRec's RecMetrics, and its memory over a long stream.

python -m benchmarks.metrics [speed | memory]
"""

import argparse
import itertools
import logging
import resource
import subprocess
import sys
from statistics import median
from time import perf_counter

import torch

from benchmarks.report import print_header, print_row
from recloom.metrics import MetricSet, Task

TASKS, BATCH, WINDOW = ["a", "b", "c", "d"], 4096, 1_000_000
METRICS = ["ne", "calibration", "ctr", "mse", "accuracy", "tower_qps", "auc"]
MODES = {
    "unfused": "UNFUSED_TASKS_COMPUTATION",
    "fused_tasks": "FUSED_TASKS_COMPUTATION",
    "fused_tasks_and_states": "FUSED_TASKS_AND_STATES_COMPUTATION",
}
# TorchRec's default is to compute every 100 updates. At the longer interval, nearly all of the work
# on Recloom's lifetime histogram falls to `update`; at the shorter, all of it falls to `compute`.
INTERVALS = {100: 25, 2000: 5}  # and the rounds to run of each


def make_batch():
    """Predictions, labels and weights by task."""
    p = {task: (torch.randn(BATCH) - 1).sigmoid() for task in TASKS}
    y = {task: torch.bernoulli(scores) for task, scores in p.items()}
    return p, y, {task: torch.rand(BATCH) + 0.5 for task in TASKS}


def recloom_side(mode):
    metrics = MetricSet(map(Task, TASKS), METRICS, window=WINDOW, mode=mode)
    return metrics, lambda batch: batch


def torchrec_side(mode):
    from torchrec.metrics import metrics_config as config
    from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module

    tasks = [config.RecTaskInfo(task, f"{task} y", f"{task} p", f"{task} w") for task in TASKS]
    definition = config.RecMetricDef(rec_tasks=tasks, window_size=WINDOW)
    settings = config.MetricsConfig(
        rec_tasks=tasks,
        rec_metrics={config.RecMetricEnum(name): definition for name in METRICS},
        rec_compute_mode=config.RecComputeMode[MODES[mode]],
    )
    module = generate_metric_module(RecMetricModule, settings, BATCH, 1, 0, {}, torch.device("cpu"))

    def arguments(batch):
        parts = zip("pyw", batch, strict=True)
        return [{f"{task} {kind}": part[task] for kind, part in parts for task in TASKS}]

    return module, arguments


def speed(interval, rounds):
    logging.disable(logging.WARNING)  # TorchRec's, that AUC has no third mode
    builders = {"Recloom": recloom_side, "TorchRec": torchrec_side}
    sides = {(name, mode): build(mode) for name, build in builders.items() for mode in MODES}
    times, results = {key: [] for key in sides}, {}
    for updates in [1000] + [interval] * rounds:  # the first fills the windows
        batches = [make_batch() for _ in range(updates)]
        for key, (metrics, arguments) in sides.items():
            spent = 0.0
            for batch in batches:
                # In training, a batch has just been computed and is in the cache.
                given = arguments([{task: x.clone() for task, x in part.items()} for part in batch])
                start = perf_counter()
                metrics.update(*given)
                spent += perf_counter() - start
            start = perf_counter()
            results[key] = metrics.compute()
            if key[0] == "TorchRec":
                results[key] = results[key].resolve()
            times[key].append((spent / len(batches), perf_counter() - start))

    ours, theirs = results["Recloom", "unfused"], results["TorchRec", "unfused"]
    for name in ("lifetime_ne", "lifetime_calibration", "lifetime_mse", "window_auc"):
        peer = float(theirs[f"{name.partition('_')[2]}-a|{name}"])
        assert abs(ours[f"a/{name.removeprefix('lifetime_')}"] - peer) < 1e-4, name

    medians = {key: [*map(median, zip(*each[1:], strict=True))] for key, each in times.items()}
    best = [min(medians["TorchRec", mode][part] for mode in MODES) for part in (0, 1)]
    print(f"\nMilliseconds, with a compute every {interval} updates.")
    print("In brackets, the speed-up over TorchRec's fastest mode for that call.")
    print_header(
        "Mode", *(f"{call}, {name}" for call in ("Update", "Compute") for name in builders)
    )
    for mode in MODES:
        own, peer = medians["Recloom", mode], medians["TorchRec", mode]
        print_row(
            mode,
            f"{own[0] * 1e3:.3f} ({best[0] / own[0]:.1f}x)",
            f"{peer[0] * 1e3:.2f}",
            f"{own[1] * 1e3:.0f} ({best[1] / own[1]:.1f}x)",
            f"{peer[1] * 1e3:.0f}",
        )


def memory():
    metrics, _ = recloom_side("fused_tasks_and_states")
    print_header("Rows", "State, MB", "Peak resident memory, MB")
    done = itertools.count(BATCH, BATCH)
    for millions in (10, 25, 50, 100):
        while next(done) < millions * 1e6:
            metrics.update(*make_batch())
        metrics.compute()
        state = sum(tensor.nbytes for tensor in metrics.state_dict().values())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print_row(f"{millions}M", f"{state / 1e6:.0f}", f"{peak / 1e6:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "memory"])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.part == "memory":
        memory()
        return
    if arguments.part is None:  # first, and in its own process, so that the peak is its own
        subprocess.run([sys.executable, "-m", "benchmarks.metrics", "memory"], check=True)
    for interval, rounds in INTERVALS.items():
        speed(interval, rounds)


if __name__ == "__main__":
    main()
