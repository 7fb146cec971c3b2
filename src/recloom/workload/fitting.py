"""Choosing the heavy hitters and the Zipf tail that give a feature's measured reuse.

FBGEMM fits the tail to the rows that it saw, and then draws from the whole table, which gives too
many distinct rows. Here the fit is over the whole table, and to the numbers of distinct rows.
"""

import numpy as np

from recloom.workload import zipf
from recloom.workload.fields import Reuse
from recloom.workload.histograms import Floats, short, total_below

_MAX_HITTERS = 20  # FBGEMM's limit
_HITTER_LOOKUPS = 8  # in a batch; a row with fewer may top it by chance
_STEEPEST = 4.0
_THINNINGS = np.array([1 / 64, 1 / 16, 1 / 4])
_OFFSETS = 2.0 ** np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20])
# FBGEMM's generator rejects about 1 / sum((k + q) ** -s) draws for each that it keeps from the
# tail, and would run for hours on a steep one with a large q.
_MAX_REJECTIONS = 300
_SKETCH_ERROR, _MODEL_ERROR = 0.02, 0.002
_FLAT_CREDIT = 2  # in squared standard errors


def fit(reuse: Reuse | None, rows: int, batches: int) -> dict[str, object]:
    """Return the fields of `IndicesParams`, apart from its dtypes."""
    if reuse is None:
        return {"zipf_s": zipf.FLATTEST}
    repeats = np.array(sorted(reuse.repeats, reverse=True))
    counts, amounts = repeats.T
    lookups = counts @ amounts
    # The tail keeps a row at least, without which FBGEMM's generator fails.
    hottest = np.diff(total_below(repeats, np.arange(min(_MAX_HITTERS + 1, rows))))
    hottest = hottest[hottest >= _HITTER_LOOKUPS]
    hitters = [short(count / lookups * (1 - 1e-5)) for count in hottest.tolist()]

    # Parts of a batch, the batch, and windows of batches: their sizes and their distinct rows.
    windows = np.array(reuse.windows).reshape(-1, 2)
    thinned = (1 - (1 - _THINNINGS[:, None]) ** counts) @ amounts
    sizes = np.concatenate([[1], _THINNINGS, windows[:, 0]])
    distinct = np.concatenate([[amounts.sum()], thinned, windows[:, 1]])
    noise = np.sqrt((np.minimum(distinct, sizes * lookups - distinct).clip(0) + 1) / batches)
    noise += distinct * np.where(sizes > 1, _SKETCH_ERROR, _MODEL_ERROR)
    draws = sizes * lookups
    distinct -= zipf.expected_distinct(np.ones(len(hitters)), np.array(hitters), draws[:, None])
    edges = zipf.rank_edges(len(hitters), rows, 1.15)
    q, s = _fit_tail(edges, 1 - sum(hitters), draws, distinct, noise)
    return {"heavy_hitters": hitters, "zipf_q": q, "zipf_s": max(short(s), zipf.FLATTEST)}


def _fit_tail(
    edges: Floats, mass: float, draws: Floats, distinct: Floats, noise: Floats
) -> tuple[float, float]:
    """For each q, find the s that meets the first measurement. The others then choose q."""
    sizes, offsets = np.diff(edges), _OFFSETS[:, None]
    exponents, step = np.full_like(offsets, _STEEPEST / 2), _STEEPEST / 4
    for _ in range(13):
        weights = zipf.tail_weights(edges, offsets, exponents)
        totals = weights @ sizes
        chances = mass * (weights / totals[:, None])
        too_many = zipf.expected_distinct(sizes, chances, draws[0]) > distinct[0]
        quick = totals > mass / _MAX_REJECTIONS
        exponents += np.where(too_many & quick, step, -step)[:, None]
        step /= 2
    # Where the measurements cannot tell, the simpler is likelier: plain Zipf, or a flat tail.
    offsets, exponents = np.vstack([offsets, 1]), np.vstack([exponents, 0])
    doubts = np.append(np.log(_OFFSETS), -_FLAT_CREDIT)
    chances = mass * zipf.tail_chances(edges, offsets, exponents)
    errors = (zipf.expected_distinct(sizes, chances[:, None], draws[:, None]) - distinct) / noise
    best = ((errors**2).sum(1) + doubts).argmin()
    return float(offsets[best, 0]), float(exponents[best, 0])
