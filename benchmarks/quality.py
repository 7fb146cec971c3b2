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
from recloom.models.catalog import DEFAULT_MODEL

LABELS = {
    "ml100k": ["liked"],
    "movietweetings": ["liked", "disliked"],
    "census": ["high_income", "never_married"],
    "adult": ["c14"],
    "criteo": ["c0"],
    "avazu": ["click"],
    "ml100k-seen": ["seen"],
    "ebnerd": ["click"],
}
# Its test rows are the next week's, and each impression's articles are ranked among themselves.
SETTINGS = {"ebnerd": ["data.split_by=impression_time", "data.group=impression_id"]}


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
        options += [f"--set={each}" for each in SETTINGS.get(folder.name, ())]
        recloom("train", train, *options, "--model", model, "--seed", seed, "--out", run)
        seconds = time.perf_counter() - start
        return json.loads(recloom("evaluate", run, test, "--json")) | {"seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    arguments = parser.parse_args()
    print_header(
        "Set", "Label", "Model", "AUC", "Lowest AUC", "Log loss", "NE", "Calibration", "Seconds"
    )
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
                auc = "grouped_auc" if name in SETTINGS else "auc"
                metrics = auc, "logloss", "ne", "calibration"
                aucs, *others = ([run[f"{label}/{m}"] for run in runs] for m in metrics)
                scores = (f"{value:.4f}" for value in (mean(aucs), min(aucs), *map(mean, others)))
                print_row(name, label, model, *scores, seconds)


if __name__ == "__main__":
    main()
