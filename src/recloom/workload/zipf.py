"""FBGEMM's model of a feature's ids: heavy hitters, then a Zipf tail, drawn independently."""

import numpy as np

from recloom.workload.fields import IndicesParams
from recloom.workload.histograms import Floats, Integers

FLATTEST = 1e-6  # stands for an exponent of 0, which FBGEMM refuses
_FINE = 1.01  # each range of ranks ends this much further out than the last


def within(params: IndicesParams, rows: int) -> IndicesParams:
    """The same distribution, without the heavy hitters that a table has no rows for."""
    if len(params.heavy_hitters) <= rows:
        return params
    return params.model_copy(update={"heavy_hitters": params.heavy_hitters[:rows]})


def resized(params: IndicesParams, rows: int, new_rows: int) -> IndicesParams:
    """The same curve of popularity, cut off or carried on to another end."""
    hitters = np.array(params.heavy_hitters)
    if not 0 < len(hitters) < min(rows, new_rows) or not hitters.any():
        return within(params, new_rows)
    old, new = (
        tail_weights(edges, params.zipf_q, params.zipf_s) @ np.diff(edges)
        for edges in (rank_edges(len(hitters), end, _FINE) for end in (rows, new_rows))
    )
    total = hitters.sum() + max(0, 1 - hitters.sum()) * new / old
    return params.model_copy(update={"heavy_hitters": tuple((hitters / total).tolist())})


def rank_edges(first: int, rows: int, ratio: float) -> Floats:
    """Divide these ranks into ranges whose rows are almost equally popular."""
    steps = np.arange(np.log((rows + 1) / (first + 1)) / np.log(ratio) + 1)
    edges: Floats = np.unique(np.round((first + 1) * ratio**steps - 1).clip(first, rows))
    return edges


def tail_weights(edges: Floats, q: Floats | float, s: Floats | float) -> Floats:
    """Of one row in each range, along the last axis."""
    return ((edges[:-1] + edges[1:] - 1) / 2 + q) ** -s


def tail_chances(edges: Floats, q: Floats | float, s: Floats | float) -> Floats:
    weights = tail_weights(edges, q, s)
    chances: Floats = weights / (weights @ np.diff(edges))[..., None]
    return chances


def expected_distinct(sizes: Floats, chances: Floats, draws: Floats | float) -> Floats:
    missed = np.log1p(-np.minimum(chances, 1 - 1e-16))
    distinct: Floats = -np.expm1(missed * draws) @ sizes
    return distinct


class ZipfRanks:
    """Draws ranks in memory that does not grow with the table."""

    def __init__(self, params: IndicesParams, rows: int) -> None:
        hitters = np.array(params.heavy_hitters)
        tail, chances = np.array([rows], np.float64), hitters
        if len(hitters) < rows:
            tail = rank_edges(len(hitters), rows, _FINE)
            rest = max(0, 1 - hitters.sum()) * tail_chances(tail, params.zipf_q, params.zipf_s)
            chances = np.append(hitters, rest)
        self._edges = np.append(np.arange(len(hitters)), tail).astype(np.int64)
        self._sizes = np.diff(self._edges).astype(np.float64)
        chances = chances if chances.any() else np.ones_like(chances)
        self._chances = chances / (chances @ self._sizes)

    def distinct(self, draws: Floats) -> Floats:
        """The expected number of distinct rows among each number of draws."""
        return expected_distinct(self._sizes, self._chances, draws[:, None])

    def draw(self, count: int, rng: np.random.Generator) -> Integers:
        taken = rng.multinomial(count, self._chances * self._sizes)
        ranks = rng.integers(self._edges[:-1].repeat(taken), self._edges[1:].repeat(taken))
        rng.shuffle(ranks)
        return ranks
