"""What matters to a retrieval model, where it fails, and what has changed since its training."""

from functools import partial
from typing import Any

import numpy as np

from recloom.features.sampling import shuffled
from recloom.job.analysis import drift
from recloom.job.analysis.intervals import FOLDS, drawn, mean_of
from recloom.job.analysis.levels import ranges
from recloom.job.analysis.weaknesses import importance_by_label, weak_slices
from recloom.job.problems.retrieval import findings
from recloom.job.problems.retrieval.future import Exam
from recloom.job.problems.retrieval.judging import by_case, falls_by_signal
from recloom.job.problems.retrieval.replay import Asking
from recloom.signals.candidates import Candidates
from recloom.signals.engine import Engine
from recloom.signals.events import Histories
from recloom.signals.lists import Array, owners_of
from recloom.signals.question import Question

_LATEST = 0.25  # At most this share of training's events stands for what was usual at its end.


def explain_retriever(exam: Exam, most: int, repeats: int) -> dict[str, Any]:
    """Shuffle each signal's numbers, and leave out each part of the history, in so many cases."""
    saved, count = exam.saved, exam.cases.size
    exam.keep(np.sort(shuffled(np.arange(min(most, count)), count, (0,))))
    targets, k = exam.cases.targets, exam.asking.k
    key = f"ndcg@{k}"
    answers = exam.answers(with_baselines=True)
    values = by_case(answers.best, targets)[key]

    def of_block(places: Array, candidates: Candidates) -> dict[str, Array]:
        return falls_by_signal(candidates, targets.take(places), saved.ranker, k, repeats)

    blocks = list(exam.blocks(exam.engine(with_baselines=False), of_block))
    falls = {
        f"the signal {name}": np.concatenate([block[name] for block in blocks])
        for name in blocks[0]
    }
    for name, keeps_latest in (("the latest event", False), ("the earlier events", True)):
        edit = partial(_with_part, keeps_latest, exam.asking)
        falls[name] = values - by_case(exam.answers(False, edit).best, targets)[key]
    ones, folds = np.ones(targets.size), drawn(exam.users)[0] % FOLDS

    items = len(saved.catalogue)
    counts = np.bincount(saved.liked.items, minlength=items + 1)
    # An item that the model does not have takes the 0 at the end.
    sums = np.bincount(owners_of(targets.offsets), counts[targets.items.clip(None, items)])
    amounts = {
        "the user's earlier events": answers.lengths,
        "the item's events in training": (sums / np.diff(targets.offsets)).round(),
    }
    slices = [(name, ranges(x.astype(float)).slices(x)) for name, x in amounts.items()]
    found = findings.findings_of(answers, targets, exam.users, counts[:items], exam.protocol)
    events = "the events" if found["users"] == targets.size else f"{targets.size:,} cases"
    result: dict[str, Any] = {"verdict": findings.verdict(found, events)}
    result |= {"rows": targets.size, "of_rows": count, "measure": key, "protocol": exam.protocol}
    result |= importance_by_label({key: {x: mean_of(y, ones, folds) for x, y in falls.items()}})
    result |= {"loss": {}, "leaks": {}, "miscalibrated": [], "droppable": [], "effects": {}}
    result["drift"] = _drift(exam)
    return result | {"weak_slices": {key: weak_slices(values, ones, folds, slices, -1)}}


def _drift(exam: Exam) -> list[dict[str, Any]]:
    """News and sessions always bring new ids, so their share is set against training's last."""
    saved, now = exam.saved, exam.log.events
    stored, data = saved.histories.events, saved.config.data
    count = max(min(now.size, round(_LATEST * stored.size)), 1)
    # The files' first events are set against as many before them, since popularity fades.
    following = now.items[now.times.argsort(kind="stable")[:count]]
    order = stored.times.argsort(kind="stable")
    if not saved.pace.is_clock:  # Other times may only order each user's own events.
        order = np.random.default_rng(0).permutation(stored.size)
    earlier, latest = stored.at(order[:-count]), stored.at(order[-count:])
    are_new = {
        data.item: (~np.isin(latest.items, earlier.items), now.items >= len(saved.catalogue)),
        data.user: (~np.isin(latest.users, earlier.users), now.users >= saved.histories.size),
    }
    shifts = {}
    for column, (before, after) in are_new.items():
        shifts[column] = drift.of_unseen_ids(before.mean(), after, "at the end of training")
    if not shifts[data.item].change and earlier.size:
        were = _are_popular(earlier.items[-count:], latest.items)
        are = _are_popular(latest.items, following)
        names = ["less popular items", "the most popular items of the period before"]
        shifts[data.item] = drift.of_levels(names, were.astype(int), are.astype(int))
    return drift.listed(shifts)


def _are_popular(before: Array, items: Array) -> Array:
    """Say which of the items are among those that had made up half of the events `before`."""
    kinds, counts = np.unique(before, return_counts=True)
    order = (-counts).argsort(kind="stable")
    return np.isin(items, kinds[order[: counts[order].cumsum().searchsorted(len(before) / 2) + 1]])


def _with_part(
    keeps_latest: bool, asking: Asking, engine: Engine, question: Question
) -> Candidates:
    whole = question.whole
    events = whole.events
    is_latest = np.arange(events.size) == whole.offsets[events.users + 1] - 1
    kept = is_latest == keeps_latest
    if asking.seen != "exclude":
        return asking.ask(engine, question.with_histories(whole.only(kept)))
    # An event of weight 0 counts for nothing, and its item is still not recommended.
    weightless = events._replace(weights=events.weights * kept)
    return asking.ask(engine, question.with_histories(Histories(whole.offsets, weightless)))
