"""Fitting a forest: a few boosters side by side, whose mean stops growing when validation says so.

Each booster has its own order for the statistics and its own draws of rows and columns, so their
mean has less of that noise. The result does not depend on the number of threads.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.features.quantiles import bin_edges
from recloom.models.trees.forest import Forest
from recloom.models.trees.kernels import NO_SPLIT, add_trees, grow
from recloom.models.trees.statistics import choose_statistics, training_columns

Array = NDArray[Any]

_DEPTH, _RATE, _PENALTY = 5, 0.1, 20.0
_PATIENCE = 20
_ROW_SHARE, _COLUMN_SHARE = 0.6, 0.2
_FINE_BINS, _COARSE_BINS, _BINNED_ROWS = 255, 32, 50_000
_BOOSTER_ROWS = 40_000  # With fewer rows than this, there are more than two boosters.


class Examples(NamedTuple):
    """Some rows.

    Attributes:
        ids: `[rows, features]` of int64.
        derivatives: From `[rows, tasks]` outputs to the `[rows, tasks, 2]` gradient and curvature
            of each row's loss.
        losses: From the same to each task's loss.
    """

    dense: Array
    ids: Array
    derivatives: Callable[[Array], Array]
    losses: Callable[[Array], Array]


class _Binned:
    """The columns as bytes, which count the edges below each value."""

    def __init__(self, values: Array, fine: int) -> None:
        self.edges = []
        for place, column in enumerate(values[:: len(values) // _BINNED_ROWS + 1].T):
            distinct, counts = np.unique(column, return_counts=True)
            most = _FINE_BINS if place < fine else _COARSE_BINS
            self.edges.append(bin_edges(distinct[:-1] / 2 + distinct[1:] / 2, counts, most))
        self.sizes = np.array([len(edges) + 1 for edges in self.edges], np.uint32)

    def of(self, values: Array) -> Array:
        bins = np.empty(values.shape[::-1], np.uint8)
        for place, edges in enumerate(self.edges):
            bins[place] = edges.searchsorted(values[:, place])
        return bins.T.copy()

    def thresholds(self, splits: Array) -> Array:
        table = np.full((len(self.edges), NO_SPLIT + 1), np.finfo(np.float32).max)
        for own, edges in zip(table, self.edges, strict=True):
            own[: len(edges)] = edges
        thresholds: Array = table[splits[..., 0], splits[..., 1]]
        return thresholds


class _Booster:
    def __init__(self, bins: Array, sizes: Array, tasks: int, random: np.random.Generator) -> None:
        self._bins, self._sizes, self._random = bins, sizes, random
        self.outputs = np.zeros((len(bins), tasks), np.float32)

    def add_tree(self, task: int, derivatives: Array) -> tuple[Array, Array]:
        """Give the new tree's splits and leaves."""
        rows = np.flatnonzero(self._random.random(len(self._bins), np.float32) < _ROW_SHARE)
        useful = self._random.permutation(np.flatnonzero(self._sizes > 1))
        columns = np.sort(useful[: max(round(_COLUMN_SHARE * len(useful)), 8)]).astype(np.uint32)
        starts = np.append(0, self._sizes[columns].cumsum()).astype(np.uint32)
        splits, leaves = np.empty((2**_DEPTH - 1, 2), np.int64), np.empty(2**_DEPTH, np.float32)
        own = np.ascontiguousarray(derivatives[:, task])
        penalty = _PENALTY * float(own[:, 1].mean()) + 1e-12
        grow(self._bins, rows.astype(np.uint32), columns, starts, own, penalty, splits, leaves)
        leaves *= _RATE
        _apply(splits, leaves, task, self._bins, self.outputs)
        return splits, leaves


def _apply(splits: Array, leaves: Array, task: int, bins: Array, outputs: Array) -> None:
    columns, cuts = splits.T.copy()[:, None]
    add_trees(bins, columns, cuts, leaves[None], np.array([task]), outputs)


class _Judge:
    """Follows each task's loss on the validation rows."""

    def __init__(self, forest: Forest, binned: _Binned, valid: Examples, tasks: int) -> None:
        values = forest.values(torch.from_numpy(valid.dense), torch.from_numpy(valid.ids))
        self.bins, self._losses = binned.of(values.numpy()), valid.losses
        self.outputs = np.zeros((len(values), tasks), np.float32)
        self._best, self.best_rounds = valid.losses(self.outputs), np.zeros(tasks, np.int64)

    def note(self, round: int) -> None:
        better = (losses := self._losses(self.outputs)) < self._best
        self._best[better], self.best_rounds[better] = losses[better], round


def fit_forest(
    forest: Forest,
    train: Examples,
    valid: Examples | None,
    rounds: Array,
    seed: int,
    threads: int,
) -> None:
    """Each task gets its `rounds` or, with validation rows, as many of them as pay."""
    count, tasks = len(train.ids), len(rounds)
    at_start = train.derivatives(np.zeros((count, tasks), np.float32))
    statistics = choose_statistics(train.ids, at_start)
    forest.set_statistics(statistics)
    forest.limits = torch.from_numpy(train.ids.max(0) + 1)
    randoms = np.random.default_rng(seed).spawn(int(np.clip(2 * (_BOOSTER_ROWS // count), 2, 8)))

    def values_for(random: np.random.Generator) -> Array:
        order = random.permutation(count)
        parts = (training_columns(each, order, at_start) for each in statistics)
        return np.concatenate([train.dense, train.ids, *parts], 1, dtype=np.float32)

    binned = _Binned(values_for(randoms[0]), train.dense.shape[1])
    judge = None if valid is None else _Judge(forest, binned, valid, tasks)
    best_rounds = rounds if judge is None else judge.best_rounds
    trees: list[tuple[int, int, Array, Array]] = []

    def start(random: np.random.Generator) -> _Booster:
        return _Booster(binned.of(values_for(random)), binned.sizes, tasks, random)

    def advance(booster: _Booster) -> list[tuple[Array, Array]]:
        derivatives = train.derivatives(booster.outputs)
        return [booster.add_tree(task, derivatives) for task in growing]

    with ThreadPoolExecutor(threads) as pool:
        boosters = list(pool.map(start, randoms))
        for round in range(1, rounds.max() + 1):
            limits = np.minimum(rounds, best_rounds + _PATIENCE)
            if not (growing := np.flatnonzero(round <= limits).tolist()):
                break
            for grown in pool.map(advance, boosters):
                for task, (splits, leaves) in zip(growing, grown, strict=True):
                    trees.append((round, task, splits, leaves / len(boosters)))
                    if judge is not None:
                        _apply(*trees[-1][2:], task, judge.bins, judge.outputs)
            if judge is not None:
                judge.note(round)
    forest.rounds = torch.from_numpy(best_rounds)
    if kept := [tree[1:] for tree in trees if tree[0] <= best_rounds[tree[1]]]:
        of_task, splits, leaves = map(np.array, zip(*kept, strict=True))
        forest.tasks, forest.leaves = torch.from_numpy(of_task), torch.from_numpy(leaves)
        forest.columns = torch.from_numpy(splits[..., 0].copy())
        forest.thresholds = torch.from_numpy(binned.thresholds(splits))
