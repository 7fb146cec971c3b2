"""From a raw file to a model, beside Vowpal Wabbit. Each side is timed as a whole command.

python -m benchmarks.race FOLDER, where FOLDER holds the data sets' make_log.py and race.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.quality import recloom
from benchmarks.report import print_header, print_row
from recloom.models.catalog import DEFAULT_MODEL

LINEAR_PEER = "vw"


def run_recloom(log, model):
    with tempfile.TemporaryDirectory() as scratch:
        options = f"--model={model}", f"--out={scratch}/run", f"--set=run.cache_dir={scratch}/cache"
        command = sys.executable, "-m", "recloom", "train", log / "train.tsv", "--label=c0"
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"recloom train --model {model} has failed.")
        scores = json.loads(recloom("evaluate", f"{scratch}/run", log / "test.tsv", "--json"))
    named = {key.removeprefix("c0/"): value for key, value in scores.items()}
    return named | {"seconds": seconds, "memory": usage.ru_maxrss / 1000}


def run_peer(arguments, log, peer):
    command = arguments.python, arguments.folder / "race.py", peer, log
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def race(arguments, log):
    runs = {side: [] for side in (LINEAR_PEER, *arguments.models, *arguments.peers)}
    for _ in range(arguments.turns):
        for side, own in runs.items():
            is_own = side in arguments.models
            own.append(run_recloom(log, side) if is_own else run_peer(arguments, log, side))
    titles = "Seconds", "Of linear VW's", "AUC", "Log loss", "Calibration", "Peak memory, MB"
    print_header("Side", *titles)
    for side, own in runs.items():
        pairs = zip(own, runs[LINEAR_PEER], strict=True)
        ratio = median(run["seconds"] / peer["seconds"] for run, peer in pairs)
        middle = {key: median(run[key] for run in own) for key in own[0].keys() - {"peer"}}
        scores = (f"{middle[key]:.4f}" for key in ("auc", "logloss", "calibration"))
        memory = f"{middle['memory']:,.0f}" if "memory" in middle else ""
        print_row(side, f"{middle['seconds']:.1f}", f"{ratio:.2f}", *scores, memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--log", type=Path, help="What make_log.py has already written.")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=["lr", DEFAULT_MODEL])
    parser.add_argument("--peers", nargs="*", default=[], help="vw-pairs and lightgbm may join.")
    parser.add_argument("--python", default=sys.executable, help="One that has the peers.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.log is None:
            maker = arguments.folder / "make_log.py"
            subprocess.run([sys.executable, maker, str(arguments.rows), scratch], check=True)
        race(arguments, arguments.log or Path(scratch))


if __name__ == "__main__":
    main()
