"""A trained ranker, as analysis and the commands see it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from recloom._io.units import count_text
from recloom.artifact.stored import StoredModel
from recloom.data.chunk import Chunk
from recloom.errors import UserError
from recloom.job.analysis.intervals import Array, Judged
from recloom.job.analysis.judged import JudgedRows
from recloom.job.analysis.slicer import Slicer
from recloom.job.export.checking import BundleWriter
from recloom.job.problems.ranking.explaining import Explainer
from recloom.job.problems.ranking.files import FileScorer
from recloom.job.problems.ranking.large_weights import shards_for
from recloom.job.problems.ranking.learnt import LEARNT, NOT_LATER
from recloom.job.problems.ranking.saved import SavedModel
from recloom.job.results import Summary, label_figures
from recloom.job.trained import Ranks, Sliced, TrainedModel


class TrainedRanker(TrainedModel):
    unit, does = "rows", "ranks rows"

    def __init__(
        self,
        stored: StoredModel,
        assignments: Sequence[str],
        trust_code: bool,
        joins: Sequence[str],
        ranks: Ranks,
    ) -> None:
        shards = shards_for(stored, *ranks)
        self._saved = SavedModel(
            stored, assignments, trust_code=trust_code, joins=joins, shards=shards
        )
        self._scorer = FileScorer(self._saved, ranks.team)

    def evaluate(self, files: Sequence[str]) -> dict[str, float]:
        metrics = self._scorer.evaluate(files)
        self._count(self._scorer.kinds)
        return metrics

    def _count(self, kinds: Array) -> None:
        self.learnt = int((kinds == LEARNT).sum())
        self.not_later = int((kinds == NOT_LATER).sum())

    def summary(self, metrics: Mapping[str, float]) -> Summary:
        measured = {key: value for key, value in metrics.items() if key not in self.overlap()}
        figures = label_figures(self._saved.config.tasks, measured)
        return [f"{count_text(int(metrics['rows']), 'row')}:", *figures, *self.cautions()]

    def headline_metrics(self) -> list[str]:
        tasks = self._saved.config.tasks
        return [f"{task.column}/{name}" for task in tasks for name in list(task.metrics)[:2]]

    def remarks(self) -> list[str]:
        return self._scorer.remarks(with_unseen_ids=False)

    def judge_slices(self, files: Sequence[str], by: Sequence[str]) -> Sliced:
        if self._scorer.team is not None:
            raise UserError("--by needs all rows in one process. Drop it, or use one rank.")
        sliced = _sliced_rows(self._scorer, files, by)
        self._count(self._scorer.kinds)
        return sliced

    def judge_beside(self, other: Self, files: Sequence[str]) -> tuple[Judged, Judged]:
        judged = _judged_alike(self._scorer, other._scorer, files)
        for model in (self, other):
            model._count(model._scorer.kinds)
        return judged

    def explain(self, files: Sequence[str], most: int, repeats: int | None) -> dict[str, Any]:
        explainer = Explainer(self._scorer, files, most)
        self._count(explainer.kinds)
        return explainer.explained(repeats)

    def bundle_writer(self, bits: int | None) -> BundleWriter:
        from recloom.job.export.ranking import RankerWriter  # Only exporting needs ONNX.

        return RankerWriter(self._saved, bits)


def _sliced_rows(scorer: FileScorer, files: Sequence[str], by: Sequence[str]) -> Sliced:
    saved, encoder = scorer.saved, scorer.saved.encoder
    rows: Any = None

    def is_known(name: str, chunk: Chunk) -> Array | None:
        if name not in encoder.roles or name not in encoder.count_unseen(rows):
            return None
        _, singles, lists = encoder.places_of([name])
        if singles:
            return np.asarray(rows.ids[:, singles[0]] > 0)
        ids, offsets = rows.lists[lists[0]]
        return np.asarray(np.diff(np.append(0, (ids == 0).cumsum())[offsets]) == 0)

    def parts() -> Any:
        nonlocal rows
        for chunk, rows in scorer.labelled(files, [slicer.column for slicer in slicers]):
            for slicer in slicers:
                slicer.add(chunk)
            yield rows

    slicers = [Slicer(x, saved.config.columns, saved.config.data, is_known) for x in by]
    return Sliced(JudgedRows(saved, parts()), slicers, slice(None))


def _judged_alike(a: FileScorer, b: FileScorer, files: Sequence[str]) -> tuple[Judged, Judged]:
    names, kinds = [], []
    for config in (a.saved.config, b.saved.config):
        names.append([name for task in config.tasks for name in task.score_names])
        kinds.append({name: label.kind for name, label in config.labels.items()})
    if sorted(names[0]) != sorted(names[1]) or kinds[0] != kinds[1]:
        given = [
            f"{', '.join(scores)} ({', '.join(labels.values())})"
            for scores, labels in zip(names, kinds, strict=True)
        ]
        raise UserError(
            f"A gives {given[0]}, and B gives {given[1]}. Compare models of the same labels."
        )
    first = JudgedRows(a.saved, (rows for _, rows in a.labelled(files)))
    second = JudgedRows(b.saved, (rows for _, rows in b.labelled(files)))
    order = [names[1].index(name) for name in names[0]]
    if not np.array_equal(first.labels, second.labels[:, order], equal_nan=True):
        raise UserError(
            "The two models read other rows or labels from the data. Mend its bad rows, or "
            "train both with the same labels."
        )
    # Both are judged alike: by the weights and groups of either, and in one unit of the labels.
    lead = first if first.groups.shape[1] or not second.groups.shape[1] else second
    weights = first.weights if first.weights.shape[1] else second.weights
    first_logits = first.objective.logits(torch.from_numpy(first.outputs))
    second_logits = second.objective.logits(torch.from_numpy(second.outputs))
    if lead is first:
        second_logits = second_logits[:, order]
    else:
        first_logits = first_logits[:, np.argsort(order)]
    one = lead.with_outputs(lead.objective.outputs_for(first_logits).numpy(), weights)
    other = lead.with_outputs(lead.objective.outputs_for(second_logits).numpy(), weights)
    return one, other
