"""What quantizing costs and saves, and how long scoring takes.

python -m benchmarks.shipping FOLDER, with the data sets of benchmarks.quality.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import pandas as pd

from benchmarks.quality import LABELS, recloom
from benchmarks.report import print_header, print_row
from recloom.job import Scorer

TYPES = ("float32", "int8", "int4")


def latencies(bundle, test):
    """Median milliseconds for 1 and 500 rows, as dicts and then as a DataFrame."""
    scorer, frame = Scorer(bundle), pd.read_csv(test, nrows=500)
    rows = frame.to_dict("records")
    cases = rows[:1], rows, frame[:1], frame
    times = [[] for _ in cases]
    for _ in range(101):
        for case, own in zip(cases, times, strict=True):
            start = perf_counter()
            scorer.score(case)
            own.append(1e3 * (perf_counter() - start))
    return len(scorer.columns), *(f"{median(own):.1f}" for own in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, timed = parser.parse_args().folder, {}
    print_header("Set", "AUC lost, int8", "AUC lost, int4", *(f"kB, {kind}" for kind in TYPES))
    for name, labels in LABELS.items():
        train, test = (next((folder / name).glob(f"{part}.*")) for part in ("train", "test"))
        with tempfile.TemporaryDirectory() as scratch:
            run, aucs, sizes = Path(scratch, "run"), [], []
            recloom("train", train, *(f"--label={label}" for label in labels), "--out", run)
            for kind in TYPES:
                bundle = Path(scratch, kind)
                recloom("export", run, "--out", bundle, *[f"--quantize={kind}"] * ("int" in kind))
                results = json.loads(recloom("evaluate", bundle, test, "--json"))
                aucs.append([results[f"{label}/auc"] for label in labels])
                sizes.append(f"{(bundle / 'model.safetensors').stat().st_size / 1e3:,.0f}")
            lost = (max(a - b for a, b in zip(aucs[0], own, strict=True)) for own in aucs[1:])
            print_row(name, *(f"{x:+.5f}" for x in lost), *sizes)
            if ".csv" in test.suffixes:
                timed[name] = latencies(Path(scratch, "float32"), test)
    print_header("Set", "Columns", "1 dict, ms", "500 dicts", "DataFrame of 1", "DataFrame of 500")
    for name, figures in timed.items():
        print_row(name, *map(str, figures))


if __name__ == "__main__":
    main()
