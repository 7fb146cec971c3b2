"""Test scores of `recloom train` with its defaults.

python -m benchmarks.quality FOLDER, where FOLDER/<set>/ holds a train.* and a test.* file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from benchmarks.report import print_header, print_row

LABELS = {
    "ml100k": ["liked"],
    "movietweetings": ["liked", "disliked"],
    "census": ["high_income", "never_married"],
    "adult": ["c14"],
    "criteo": ["c0"],
    "avazu": ["click"],
}


def recloom(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "recloom", *map(str, arguments)], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def measure(folder, labels, model, seed):
    train, test = (next(folder.glob(f"{part}.*")) for part in ("train", "test"))
    with tempfile.TemporaryDirectory() as run:
        start = time.perf_counter()
        options = [f"--label={label}" for label in labels]
        recloom("train", train, *options, "--model", model, "--seed", seed, "--out", run)
        seconds = time.perf_counter() - start
        return json.loads(recloom("evaluate", run, test, "--json")) | {"seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=["dcn"])
    arguments = parser.parse_args()
    print_header("Set", "Label", "Model", "AUC", "Lowest AUC", "Log loss", "Seconds")
    for name, labels in LABELS.items():
        if not (arguments.folder / name).is_dir():
            print(f"Skipping {name}: it is not in {arguments.folder}.", file=sys.stderr)
            continue
        for model in arguments.models:
            runs = [
                measure(arguments.folder / name, labels, model, s) for s in range(arguments.seeds)
            ]
            seconds = f"{mean(run['seconds'] for run in runs):.0f}"
            for label in labels:
                aucs, losses = ([run[f"{label}/{m}"] for run in runs] for m in ("auc", "logloss"))
                scores = (f"{value:.4f}" for value in (mean(aucs), min(aucs), mean(losses)))
                print_row(name, label, model, *scores, seconds)


if __name__ == "__main__":
    main()
