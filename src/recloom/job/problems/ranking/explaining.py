"""What matters to a ranker, where it fails, and what has changed since its training."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from recloom.job.analysis import drift
from recloom.job.analysis.importance import outputs_with, sample_of, shuffled_losses
from recloom.job.analysis.intervals import FOLDS, Array, Estimate, drawn, mean_of
from recloom.job.analysis.judged import JudgedRows
from recloom.job.analysis.levels import OTHERS, UNSEEN
from recloom.job.analysis.views import Sample, View, views_of
from recloom.job.analysis.weaknesses import importance_by_label, misordered, weak_slices
from recloom.job.problems.ranking.files import FileScorer
from recloom.job.problems.ranking.verdict import against_a_constant
from recloom.tasks.base import Task

_LEAK_SHARE, _LEAK_LOSS = 0.8, 0.25
_NEGLIGIBLE = 0.001  # This is a share of a constant's loss.
_SHAPED_COLUMNS, _SHAPED_VALUES, _SHAPING_ROWS = 6, 10, 500
_USUAL_REPEATS = 5
_BIAS = 0.2  # A mean score may be off by this share of its label's usual size.


class Explainer:
    def __init__(self, scorer: FileScorer, files: Sequence[str], most: int) -> None:
        self._saved = saved = scorer.saved
        sides = saved.preprocessor.added.tables
        self._views = views_of(
            saved.encoder, saved.config.data.user, sides, saved.stored.manifest.unseen
        )
        self._sample, self._count = sample_of(self._read(scorer, files), most)
        self._rows = self._sample.rows
        self.kinds = scorer.kinds[self._rows.places[:, 0]]
        self._judged = JudgedRows(saved, [self._rows])
        self._folds = drawn(self._judged.units)[0] % FOLDS
        self._takers = np.random.default_rng(0).permutation(len(self._rows))[:_SHAPING_ROWS]

    def _read(self, scorer: FileScorer, files: Sequence[str]) -> Iterator[Sample]:
        roles = self._saved.encoder.roles
        views = {name: view for name, view in self._views.items() if view.reads_cells}
        wanted = [column for name in views for column in roles[name].reads]
        for chunk, rows in scorer.labelled(files):
            whole = self._saved.preprocessor.with_columns(chunk, wanted)
            noticed = [view.notice(whole) for view in views.values()]
            amounts = [values for values in noticed if values is not None]
            yield Sample(rows, np.array(amounts).reshape(len(amounts), len(rows)).T)

    def _means(self, values: Array) -> dict[str, Estimate]:
        each = zip(self._saved.objective.labels, values.T, self._judged.shares.T, strict=True)
        return {label: mean_of(losses, weights, self._folds) for label, losses, weights in each}

    def explained(self, repeats: int | None) -> dict[str, Any]:
        saved, rows, judged = self._saved, self._rows, self._judged
        random = np.random.default_rng(0)
        losses = judged.losses(judged.outputs)
        shuffles = np.array(
            [random.permutation(len(rows)) for _ in range(repeats or _USUAL_REPEATS)]
        )
        by_column = {
            name: self._means(shuffled_losses(saved, rows, judged, view.part, shuffles) - losses)
            for name, view in self._views.items()
        }
        rises = {}
        for label in saved.objective.labels:
            rises[label] = {name: by_label[label] for name, by_label in by_column.items()}
        model = self._means(losses)
        constant = self._means(judged.losses(self._best_constant()))
        result = {
            "verdict": against_a_constant(model, constant, len(rows)),
            "rows": len(rows),
            "of_rows": self._count,
            "measure": "loss",
            **importance_by_label(rises),
        }
        result["loss"] = {
            label: {"model": model[label].value, "constant": constant[label].value}
            for label in rises
        }
        result["leaks"] = {
            label: _leaks(rises[label], model[label], constant[label]) for label in rises
        }
        result["miscalibrated"] = list(self._miscalibrated())
        # Shuffling cannot show the worth of a column that has drifted, or has only one value.
        moved = self._drift()
        steady = [] if moved is None else by_column.keys() - {entry["column"] for entry in moved}
        result["droppable"] = [
            name
            for name, by_label in by_column.items()
            if name in steady
            and _is_negligible(by_label, constant)
            and self._views[name].part.codes(rows).any()
        ]
        result["weak_slices"] = dict(self._weak_slices(losses))
        return result | self._effects(result["importance"]) | {"drift": moved}

    def _miscalibrated(self) -> Iterator[dict[str, Any]]:
        """A label may change while no column does, and then only the scores' means show it."""
        judged, objective = self._judged, self._saved.objective
        scores = objective.scores(torch.from_numpy(judged.outputs)).numpy()
        labels = np.nan_to_num(judged.labels).astype(np.float64)
        spreads = objective.spreads
        for number, task in enumerate(self._saved.config.tasks):
            weights = judged.shares[:, number]
            rows = int((weights > 0).sum())
            if task.is_listwise or not rows:
                continue
            for place, name in enumerate(task.score_names, objective.spans[number].start):
                score = mean_of(scores[:, place], weights, self._folds)
                label = mean_of(labels[:, place], weights, self._folds)
                allowed = _allowed_gap(task, score.value, labels[:, place], spreads[place], rows)
                gap = score.minus(label).interval
                if gap["low"] > allowed or gap["high"] < -allowed:
                    yield {"score": name, "mean_score": score.value, "mean_label": label.value}

    def _weak_slices(self, losses: Array) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        judged, spans = self._judged, self._saved.objective.spans
        for number, task in enumerate(self._saved.config.tasks):
            measure, values, weights = "loss", losses[:, number], judged.shares[:, number]
            if task.is_listwise:
                place = spans[number].start
                measure = "the share of pairs in the wrong order"
                values, pairs = misordered(
                    judged.outputs[:, place], judged.labels[:, place], judged.units
                )
                weights = weights * pairs
            slices = ((name, view.slices(self._sample)) for name, view in self._views.items())
            weak = weak_slices(values, weights, self._folds, slices, 1)
            yield task.column, [entry | {"measure": measure} for entry in weak]

    def _effects(self, importance: dict[str, dict[str, float]]) -> dict[str, Any]:
        """Give the mean score when rows are given each slice's values: the partial dependence."""
        saved = self._saved
        usual = self._mean_scores(self._judged.outputs[self._takers])
        effects: dict[str, Any] = {}
        mean_scores = {}
        for task, span in zip(saved.config.tasks, saved.objective.spans, strict=True):
            curves: dict[str, dict[str, Array]] = {}
            for name in importance[task.column]:
                if len(curves) < _SHAPED_COLUMNS and (curve := self._curve(self._views[name])):
                    is_ordered = self._views[name].is_ordered
                    curves[name] = curve if is_ordered else _most_telling(curve, usual, span)
            for place, score in enumerate(task.score_names, span.start):
                mean_scores[score] = float(usual[place])
                effects[score] = {
                    name: {level: float(means[place]) for level, means in curve.items()}
                    for name, curve in curves.items()
                }
        return {"effects": effects, "mean_scores": mean_scores}

    def _mean_scores(self, outputs: Array) -> Array:
        means: Array = self._saved.objective.scores(torch.from_numpy(outputs)).mean(0).numpy()
        return means

    def _curve(self, view: View) -> dict[str, Array]:
        random = np.random.default_rng(0)
        curve = {}
        for name, members in view.slices(self._sample).items():
            if len(members) < len(self._rows):
                donors = random.choice(members, len(self._takers))
                outputs = outputs_with(self._saved, self._rows, view.part, self._takers, donors)
                curve[name] = self._mean_scores(outputs)
        return curve

    def _drift(self) -> list[dict[str, Any]] | None:
        typical = self._saved.stored.typical_rows(self._saved.encoder)
        if typical is None:
            return None
        return drift.listed(
            {name: x.shift(typical, self._sample) for name, x in self._views.items()}
        )

    def _best_constant(self) -> Array:
        """These rows' own mean is fairer than training's, which a change of rate would ruin."""
        judged, objective = self._judged, self._saved.objective
        known = ~np.isnan(judged.labels) * judged.weights.prod(1, np.float64, keepdims=True)
        prior = objective.scores(torch.zeros(1, objective.outputs))[0].numpy()
        # A tenth of a row of training's mean keeps a rate from being 0 or 1.
        strength = 0.1 * known.mean() + 1e-30
        sums = (np.nan_to_num(judged.labels) * known).sum(0) + strength * prior
        outputs = objective.constant_outputs((sums / (known.sum(0) + strength)).tolist())
        return outputs.numpy().repeat(len(self._rows), 0)


def _most_telling(curve: dict[str, Array], usual: Array, span: slice) -> dict[str, Array]:
    """Keep the values that move a label's scores the furthest, with the highest score first."""
    special = [name for name in (UNSEEN, OTHERS) if name in curve]
    names = [name for name in curve if name not in special]
    names.sort(key=lambda name: -np.abs(curve[name] - usual)[span].max())
    chosen = sorted(names[:_SHAPED_VALUES], key=lambda name: -curve[name][span.start])
    return {name: curve[name] for name in (*chosen, *special)}


def _allowed_gap(task: Task[Any], score: float, labels: Array, spread: float, rows: int) -> float:
    """Give how far the mean label may lie from this mean `score`. The `spread` is training's."""
    if task.gives_probabilities or task.outputs > 1:
        size = max(score * (1 - score), 0)
        spread = math.sqrt(size)
    elif labels.min() >= 0:
        # An amount such as spending is mostly 0, and its mean is far below its spread.
        size = min(spread, abs(score))
    else:
        size = spread
    # A few rows may lack the rare large labels, and the jackknife then sees no spread.
    by_chance = 2 * spread / math.sqrt(rows)
    return max(_BIAS * size, by_chance)


def _leaks(rises: dict[str, Estimate], model: Estimate, constant: Estimate) -> list[str]:
    """Name any column that holds most of the importance in a model that is suspiciously good."""
    if model.value < _LEAK_LOSS * constant.value:
        total = sum(max(rise.value, 0) for rise in rises.values())
        return [name for name, rise in rises.items() if rise.value > _LEAK_SHARE * total]
    return []


def _is_negligible(rises: dict[str, Estimate], constant: dict[str, Estimate]) -> bool:
    """Say whether shuffling a column hardly raises the loss of any label."""
    return all(
        rise.interval["high"] < _NEGLIGIBLE * constant[label].value for label, rise in rises.items()
    )
