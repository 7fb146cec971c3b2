"""The metrics that rank rows within their group.

Rows with equal scores get the average over all of their orders.
"""

import math
from typing import Any

import numpy as np

from recloom._native.compiler import loop
from recloom.metrics.definitions import Array, Rows


class _Ranking:
    """The rows by group and falling score, cut into groups and into runs of ties."""

    def __init__(self, rows: Rows) -> None:
        order = np.lexsort((-rows.p, rows.groups))
        p, self.y, self.w, groups = (column[order] for column in rows)
        new_group = np.append(True, groups[1:] != groups[:-1])
        new_run = new_group | np.append(True, p[1:] != p[:-1])
        self.groups, self.runs = np.flatnonzero(new_group), np.flatnonzero(new_run)  # first rows
        self.group, self.run = new_group.cumsum() - 1, new_run.cumsum() - 1  # of each row
        self.rank = np.arange(len(p)) - self.groups[self.group]

    def per_group(self, values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, self.groups))

    def of_run(self, values: Array) -> Array:
        """For each row, the total over its run."""
        return np.asarray(np.add.reduceat(values, self.runs)[self.run])

    def shared_by_ties(self, values: Array) -> Array:
        means: Array = self.of_run(values) / self.of_run(np.ones(len(values)))
        return means

    def down_to_run(self, values: Array) -> Array:
        """For each row, the total over its run and the higher ones of its group."""
        totals = _running_totals(np.add.reduceat(values, self.runs), self.group[self.runs])
        return np.asarray(totals[self.run])


@loop
def _running_totals(values: Array, group: Array) -> Array:
    # One cumulative sum, less each group's start, would round a light group away.
    for place in range(1, len(values)):
        if group[place] == group[place - 1]:
            values[place] += values[place - 1]
    return values


def _mean_of_defined(values: Array, weights: Array | None = None) -> float:
    defined = ~np.isnan(values)
    if not defined.any():
        return math.nan
    return float(np.average(values[defined], weights=None if weights is None else weights[defined]))


def grouped_auc(rows: Rows) -> float:
    ranking = _Ranking(rows)
    positive, negative = ranking.w * ranking.y, ranking.w * (1 - ranking.y)
    higher = ranking.down_to_run(positive) - ranking.of_run(positive) / 2
    pairs = ranking.per_group(positive) * ranking.per_group(negative)
    return _mean_of_defined(ranking.per_group(negative * higher) / pairs)


def grouped_auprc(rows: Rows) -> float:
    ranking = _Ranking(rows)
    positive = ranking.w * ranking.y
    precision = ranking.down_to_run(positive) / ranking.down_to_run(ranking.w)
    return _mean_of_defined(ranking.per_group(positive * precision) / ranking.per_group(positive))


def ndcg(rows: Rows, k: float = math.inf, exponential: bool = False) -> float:
    ranking = _Ranking(rows)
    gain = np.expm1(ranking.y * math.log(2)) if exponential else ranking.y
    discount = (ranking.rank < k) / np.log2(ranking.rank + 2)
    best = ranking.per_group(gain[np.lexsort((-gain, ranking.group))] * discount)
    reached = ranking.per_group(gain * ranking.shared_by_ties(discount))
    return _mean_of_defined(reached / best, np.maximum.reduceat(ranking.w, ranking.groups))


def reciprocal_rank(rows: Rows) -> float:
    """A row is relevant if its label is above 0. Groups without such a row are left out."""
    ranking = _Ranking(rows)
    relevant = (ranking.y > 0).astype(float)
    tied, hits = ranking.of_run(np.ones(len(relevant))), ranking.of_run(relevant)
    is_first = (hits > 0) & (ranking.down_to_run(relevant) == hits)
    before = np.arange(len(relevant)) - ranking.runs[ranking.run]
    # This is the chance that a place has a relevant row, if the earlier ones of its run have none.
    chances = np.minimum(hits / (tied - before), 1)
    firsts = is_first * chances * _running_products(1 - chances, ranking.run)
    values = ranking.per_group(firsts / (ranking.rank + 1)) / (ranking.per_group(relevant) > 0)
    return _mean_of_defined(values, np.maximum.reduceat(ranking.w, ranking.groups))


@loop
def _running_products(values: Array, run: Array) -> Array:
    """Give the product of the earlier values of each one's run."""
    products = np.ones(len(values))
    for place in range(1, len(values)):
        if run[place] == run[place - 1]:
            products[place] = products[place - 1] * values[place - 1]
    return products


def average_precision(rows: Rows) -> float:
    """Relevance is as for `reciprocal_rank`."""
    ranking = _Ranking(rows)
    relevant = (ranking.y > 0).astype(float)
    tied, hits = ranking.of_run(np.ones(len(relevant))), ranking.of_run(relevant)
    before = np.arange(len(relevant)) - ranking.runs[ranking.run]
    above = ranking.down_to_run(relevant) - hits + before * (hits - 1) / np.maximum(tied - 1, 1)
    sums = ranking.per_group(hits / tied * (above + 1) / (ranking.rank + 1))
    weights = np.maximum.reduceat(ranking.w, ranking.groups)
    return _mean_of_defined(sums / ranking.per_group(relevant), weights)


def _top(rows: Rows, k: int) -> tuple[Any, Any]:
    """The weight of the positives, and of all rows, among each group's top k."""
    ranking = _Ranking(rows)
    chosen = ranking.w * ranking.shared_by_ties((ranking.rank < k).astype(float))
    return (chosen * ranking.y).sum(), chosen.sum()


def precision(rows: Rows, k: int) -> float:
    hits, chosen = _top(rows, k)
    return float(hits / chosen)


def recall(rows: Rows, k: int) -> float:
    return float(_top(rows, k)[0] / (rows.w * rows.y).sum())


def pairwise_auc(rows: Rows) -> float:
    """Of the pairs whose labels differ, the weighted share that the scores order alike."""
    ranking = _Ranking(rows)
    # Labels become places from 0 within their group, so a small group needs only a small tree.
    order = np.lexsort((ranking.y, ranking.group))
    labels, places = ranking.y[order], np.empty(len(order), np.int64)
    distinct = np.append(0, np.cumsum(labels[1:] != labels[:-1]))
    places[order] = distinct - distinct[ranking.groups][ranking.group]
    ends = np.append(ranking.groups[1:], len(order))
    return _mean_of_defined(_ordered_shares(places, ranking.w, ranking.run, ranking.groups, ends))


@loop
def _ordered_shares(places: Array, w: Array, run: Array, starts: Array, ends: Array) -> Array:
    shares = np.empty(len(starts))
    for group in range(len(starts)):
        start, end = starts[group], ends[group]
        size = places[start:end].max() + 1
        tree = np.zeros(size + 1)  # a Fenwick tree of the weight seen so far at each label
        ordered = 0.0
        stop = end
        while stop > start:  # a run at a time, from the lowest score
            first = stop - 1
            while first > start and run[first - 1] == run[first]:
                first -= 1
            # Counting before and after the run joins the tree gives its own pairs a half each.
            ordered += _pairs_below(tree, places[first:stop], w[first:stop]) / 2
            for row in range(first, stop):
                node = places[row] + 1
                while node <= size:
                    tree[node] += w[row]
                    node += node & -node
            ordered += _pairs_below(tree, places[first:stop], w[first:stop]) / 2
            stop = first
        shares[group] = ordered / _pairs_below(tree, places[start:end], w[start:end])
    return shares


@loop
def _pairs_below(tree: Array, places: Array, w: Array) -> float:
    """The weight of the pairs of one of these rows and a row in the tree with a lower label."""
    total = 0.0
    for row in range(len(places)):
        node = places[row]
        while node > 0:
            total += w[row] * tree[node]
            node -= node & -node
    return total
