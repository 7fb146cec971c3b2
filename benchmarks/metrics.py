"""`MetricSet` beside TorchRec's RecMetrics, and its memory over a long stream.

python -m benchmarks.metrics [speed | memory]
"""

import argparse
import copy
import itertools
import logging
import resource
import subprocess
import sys
from collections import defaultdict
from statistics import mean, median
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
BATCHES, TURN, COMPUTES = 300, 50, 7
LATER_ROUNDS, INTERVAL = 4, 100  # TorchRec's default is to compute every 100 updates.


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


def timed(call, *arguments):
    start = perf_counter()
    result = call(*arguments)
    return perf_counter() - start, result


def computed(metrics):
    result = metrics.compute()
    return result.resolve() if hasattr(result, "resolve") else result


def one_run():
    """Give each side's mean update and median computes, from a new set and batches read once."""
    sides = {("Recloom", "default"): recloom_side("fused_tasks_and_states")}
    sides |= {("TorchRec", mode): torchrec_side(mode) for mode in MODES}
    updates, computes, results = defaultdict(list), defaultdict(list), {}

    def take_turns(count, kind=None):
        batches = [make_batch() for _ in range(count)]
        given = {key: [*map(own, copy.deepcopy(batches))] for key, (_, own) in sides.items()}
        for first in range(0, count, TURN):
            for key, (metrics, _) in sides.items():
                seconds = [timed(metrics.update, *x)[0] for x in given[key][first : first + TURN]]
                updates[key] += seconds if kind is None else []
        for key, (metrics, _) in sides.items() if kind else ():
            seconds, results[key] = timed(computed, metrics)
            computes[key, kind].append(seconds)

    take_turns(BATCHES)
    for count in [1] * COMPUTES + [INTERVAL] * LATER_ROUNDS:
        take_turns(count, kind=count)
    ours, theirs = results["Recloom", "default"], results["TorchRec", "unfused"]
    for name in ("lifetime_ne", "lifetime_calibration", "lifetime_mse", "window_auc"):
        peer = float(theirs[f"{name.partition('_')[2]}-a|{name}"])
        assert abs(ours[f"a/{name.removeprefix('lifetime_')}"] - peer) < 1e-4, name
    return {
        key: [median(own), mean(own), *(median(computes[key, n]) for n in (1, INTERVAL))]
        for key, own in updates.items()
    }


def speed(runs):
    logging.disable(logging.WARNING)  # TorchRec's, that AUC has no third mode
    for build in (recloom_side, torchrec_side):  # This loads their code.
        metrics, arguments = build("fused_tasks_and_states")
        metrics.update(*arguments(make_batch()))
        computed(metrics)
    runs = [one_run() for _ in range(runs)]
    print("\nMilliseconds. TorchRec's are of its fastest mode for that call.")
    print_header("Call", "Recloom", "TorchRec", "Speed-up")
    titles = "update, median", "update, mean", "compute, after 1 update"
    for place, title in enumerate([*titles, f"compute, after {INTERVAL}"]):
        own, *peers = (median(run[key][place] for run in runs) * 1e3 for key in runs[0])
        print_row(title, f"{own:.3g}", f"{min(peers):.4g}", f"{min(peers) / own:.1f}x")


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
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.part == "memory":
        memory()
        return
    if arguments.part is None:  # first, and in its own process, so that the peak is its own
        subprocess.run([sys.executable, "-m", "benchmarks.metrics", "memory"], check=True)
    speed(arguments.runs)


if __name__ == "__main__":
    main()
