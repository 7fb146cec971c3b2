"""Score a CSV file with a bundle, without PyTorch: python score_csv.py BUNDLE ROWS.csv"""

import csv
import sys
from pathlib import Path

from recloom.serving import Scorer

if __name__ == "__main__":
    with Path(sys.argv[2]).open(encoding="utf-8", newline="") as file:
        scores = Scorer(sys.argv[1]).score(list(csv.DictReader(file)))
    rows = zip(*(own.tolist() for own in scores.values()), strict=True)
    csv.writer(sys.stdout).writerows([scores, *rows])
