"""What quantizing costs and saves.

python -m benchmarks.shipping FOLDER, with the data sets of benchmarks.quality.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.quality import LABELS, recloom
from benchmarks.report import print_header, print_row

TYPES = ("float32", "int8", "int4")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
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


if __name__ == "__main__":
    main()
