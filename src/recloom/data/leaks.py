"""Finding columns that all but give a label away, as one filled in after the click would."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from recloom.data.encoder import Encoder
from recloom.data.rows import Integers, Rows
from recloom.data.sampling import shuffled
from recloom.data.settings import Label

_CELLS, _FEWEST_OF_A_CLASS = 1_000_000, 10
_SUSPECT = {"binary": 0.99, "regression": 0.98}


def find_leaks(
    encoder: Encoder, rows: Rows, labels: Mapping[str, Label]
) -> list[tuple[str, str, float]]:
    """Each column, label, and AUC or R2. Averages on half the rows predict the other half."""
    count = min(len(rows), max(_CELLS // len(encoder.features), 4_000), 50_000)
    sample = rows.take(shuffled(np.arange(count), len(rows), (0,)))
    inputs = [*sample.ids.T, *(np.diff(offsets) for _, offsets in sample.lists)]
    best: dict[tuple[str, str], float] = {}
    for feature, ids in zip(encoder.features.values(), inputs, strict=True):
        codes = np.unique(ids, return_inverse=True)[1]
        for (name, label), values in zip(labels.items(), sample.labels.T, strict=True):
            known = ~np.isnan(values)
            score = _score(codes[known], values[known].astype(np.float64), label.kind == "binary")
            if score >= max(_SUSPECT[label.kind], best.get((feature.column, name), 0)):
                best[feature.column, name] = score
    return [(*pair, score) for pair, score in best.items()]


def _score(codes: Integers, values: NDArray[np.float64], binary: bool) -> float:
    if (half := len(values) // 2) < 2 * _FEWEST_OF_A_CLASS:
        return 0.0
    size, mean, held = codes.max() + 1, values[:half].mean(), values[half:]
    counts = np.bincount(codes[:half], minlength=size)
    averages = (np.bincount(codes[:half], values[:half], size) + 1e-3 * mean) / (counts + 1e-3)
    predicted = averages[codes[half:]]
    if not binary:
        return float(1 - np.mean((held - predicted) ** 2) / held.var()) if held.var() else 0.0
    positives, negatives = predicted[held == 1], np.sort(predicted[held == 0])
    if min(len(positives), len(negatives)) < _FEWEST_OF_A_CLASS:
        return 0.0
    beaten = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))
