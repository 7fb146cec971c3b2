"""Whether a ranker beats its baselines, in words. Nothing here loads PyTorch."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recloom._io.units import count_text
from recloom.job.analysis.intervals import Estimate, margin
from recloom.job.results import number
from recloom.tasks.base import Task

Metrics = Mapping[str, float | None]

_CLEAR_GAIN = 0.003
_NAMED_LABELS = 3  # A sentence has room for so many.


class Standing(NamedTuple):
    """How a model does for one label. `words` can follow "the model"."""

    label: str
    wins: bool
    words: str


def _own(task: Task[Any], metrics: Metrics) -> dict[str, float]:
    values = {name: metrics.get(f"{task.column}/{name}") for name in task.metrics}
    return {name: x for name, x in values.items() if x is not None and not math.isnan(x)}


def _against(
    task: Task[Any], model: float, rival: str, baseline: float, chance: float = 0
) -> Standing:
    title, gain = task.metrics[task.headline], model - baseline
    figures = f"{number(abs(gain))} in {title} ({number(model)} against {number(baseline)})"
    if _CLEAR_GAIN <= gain < chance:
        return Standing(
            task.column, False, f"is ahead of {rival} by {figures}, which may be chance"
        )
    if gain >= _CLEAR_GAIN:
        return Standing(task.column, True, f"beats {rival} by {figures}")
    if gain > 0:
        return Standing(task.column, False, f"is hardly better than {rival}, by {figures}")
    if gain == 0:
        return Standing(
            task.column, False, f"only ties with {rival}, at {number(model)} in {title}"
        )
    return Standing(task.column, False, f"is worse than {rival} by {figures}")


def _one_column(task: Task[Any], facts: Mapping[str, Any]) -> dict[str, float]:
    """Give this baseline's headline by its name, if there is one."""
    single = facts.get("one_column")
    if not single or task.headline not in _own(task, single["metrics"]):
        return {}
    name = f"the mean label by {single['columns'][task.column]!r}"
    return {name: _own(task, single["metrics"])[task.headline]}


def _chance(rows: int, constant: Mapping[str, float], baseline: float) -> float:
    """Give a gain that luck rarely reaches: about 2.5 standard errors of an AUC on these rows.

    A rare label tells less with each row, and a baseline near 1 leaves less room for luck.
    """
    balance = min(constant.get("logloss", 1) / math.log(2), 1)
    level = min(max(baseline, 0.5), 0.99)
    return 3 * math.sqrt(level * (1 - level) / max(rows * balance, 1))


def _loses_to_a_constant(task: Task[Any], metrics: Metrics, facts: Mapping[str, Any]) -> bool:
    model = dict.fromkeys(task.metrics, math.nan) | _own(task, metrics)
    return not task.beats_constant(model, _own(task, facts.get("constant", {})))


def _standing(task: Task[Any], metrics: Metrics, facts: Mapping[str, Any]) -> Standing:
    """Set the model against the better of its baselines."""
    model, constant = _own(task, metrics), _own(task, facts.get("constant", {}))
    if task.headline not in model:
        return Standing(task.column, False, "cannot be judged, as the label does not vary")
    if _loses_to_a_constant(task, metrics, facts):
        name = task.deciding_metric or task.headline
        reference = {**constant, **task.best_constant}.get(name)
        both = f"{number(model.get(name))} against {number(reference)}"
        words = f"is no better than a constant ({both} in {task.metrics[name]})"
        return Standing(task.column, False, words)
    value, rivals = model[task.headline], _one_column(task, facts)
    if task.headline in constant:
        rivals["a constant"] = constant[task.headline]
    if not rivals:
        words = f"beats a constant, with {number(value)} in {task.metrics[task.headline]}"
        return Standing(task.column, True, words)
    rival = max(rivals, key=rivals.__getitem__)
    chance = _chance(facts["valid_rows"], constant, rivals[rival])
    return _against(task, value, rival, rivals[rival], chance)


def _sentence(standings: Sequence[Standing], rows: str) -> str:
    """Of many labels, those that the model loses on are named first."""
    if len(standings) == 1:
        return f"On {rows}, the model {standings[0].words}."
    ordered = sorted(standings, key=lambda standing: standing.wins)
    clauses = [f"for {x.label!r} it {x.words}" for x in ordered[:_NAMED_LABELS]]
    others = [repr(x.label) for x in ordered[_NAMED_LABELS:] if x.wins]
    if others:
        clauses.append(f"it wins for {', '.join(others)}")
    wins = sum(standing.wins for standing in standings)
    return f"On {rows}, the model wins for {wins} of {len(standings)} labels: {'; '.join(clauses)}."


def on_validation(tasks: Sequence[Task[Any]], metrics: Metrics, facts: Mapping[str, Any]) -> str:
    standings = [_standing(task, metrics, facts) for task in tasks]
    return _sentence(standings, count_text(facts["valid_rows"], "held-out row"))


def _by_loss(label: str, model: float, constant: float, is_clear: bool) -> Standing:
    figures = f"{number(model)} against {number(constant)}"
    if not constant > 0 or not math.isfinite(model):
        return Standing(label, False, f"cannot be set against a constant (a loss of {figures})")
    change = f"a loss that is {abs(model / constant - 1):.1%}"
    if not is_clear:
        return Standing(
            label, False, f"is not clearly better than a constant (a loss of {figures})"
        )
    if model < constant:
        return Standing(label, True, f"beats a constant, with {change} lower ({figures})")
    return Standing(label, False, f"is worse than a constant, with {change} higher ({figures})")


def against_a_constant(
    model: Mapping[str, Estimate], constant: Mapping[str, Estimate], rows: int
) -> str:
    """These are each label's losses on some rows."""
    standings = []
    for label, loss in model.items():
        gap = loss.minus(constant[label]).interval
        is_clear = gap["low"] * gap["high"] > 0
        standings.append(_by_loss(label, loss.value, constant[label].value, is_clear))
    return _sentence(standings, count_text(rows, "row"))


def on_a_stream(curve: Mapping[str, Any]) -> str:
    """The `curve` has each label's losses and a constant's: their means, and by stretch of rows."""
    standings = []
    for label, (model, constant) in curve["losses"].items():
        gaps = [own - other for _, own, other in curve["points"][label]]
        by_chance = margin(statistics.pvariance(gaps) / len(gaps), len(gaps))
        is_clear = abs(model - constant) > max(by_chance, _CLEAR_GAIN * constant)
        standings.append(_by_loss(label, model, constant, is_clear))
    return _sentence(standings, f"{curve['rows']:,} rows that it scored before it learnt them")


def warnings_on(
    tasks: Sequence[Task[Any]], metrics: Metrics, facts: Mapping[str, Any]
) -> Iterator[str]:
    """Warn of each label for which the model is of no use."""
    for task in tasks:
        if task.headline not in _own(task, metrics):
            yield (
                f"The validation rows do not vary in {task.column!r}, so they cannot tell a good "
                "model from one that always gives their value. Evaluate it on other rows before "
                "you use it."
            )
        elif _loses_to_a_constant(task, metrics, facts):
            yield (
                f"On the validation rows, the model predicts {task.column!r} no better than a "
                "constant. The columns may say little about it, or those rows may be unlike the "
                "training rows."
            )


def remarks_on(
    tasks: Sequence[Task[Any]], metrics: Metrics, facts: Mapping[str, Any]
) -> Iterator[str]:
    """Name each label for which one column's mean label does about as well, or better."""
    for task in tasks:
        value = _own(task, metrics).get(task.headline)
        for rival, baseline in _one_column(task, facts).items():
            if value is not None and value < baseline + _CLEAR_GAIN:
                standing = _against(task, value, rival, baseline)
                yield f"For {task.column!r}, the model {standing.words}."
