"""The built-in metrics by name."""

from collections.abc import Callable
from functools import partial

from recloom.errors import suggest
from recloom.metrics.definitions import (
    NOT_NEGATIVE,
    UNIT,
    CurveMetric,
    Definition,
    RateMetric,
    RowMetric,
    Task,
)
from recloom.metrics.formulas import curves, groups, sums

THROUGHPUT = "throughput"  # of the whole set, not of a task
TOWER_QPS = RateMetric("tower_qps")
_EXPONENT = (0, 1000)  # 2 to the power of more would overflow

_FIXED = (
    *sums.PLAIN,
    TOWER_QPS,
    CurveMetric("auc", curves.auc, labels=UNIT),
    CurveMetric("auprc", curves.auprc, labels=UNIT),
    RowMetric("grouped_auc", groups.grouped_auc, labels=UNIT),
    RowMetric("grouped_auprc", groups.grouped_auprc, labels=UNIT),
    RowMetric("pairwise_auc", groups.pairwise_auc, grouped=False),
    RowMetric("grouped_pairwise_auc", groups.pairwise_auc),
    RowMetric("ndcg", groups.ndcg, labels=NOT_NEGATIVE),
    RowMetric("mrr", groups.reciprocal_rank, labels=NOT_NEGATIVE),
    RowMetric("map", groups.average_precision, labels=NOT_NEGATIVE),
    RowMetric("exp_ndcg", partial(groups.ndcg, exponential=True), labels=_EXPONENT),
)
_AT_K: dict[str, Callable[[str, int], Definition]] = {
    "ndcg": lambda name, k: RowMetric(name, partial(groups.ndcg, k=k), labels=NOT_NEGATIVE),
    "exp_ndcg": lambda name, k: RowMetric(
        name, partial(groups.ndcg, k=k, exponential=True), labels=_EXPONENT
    ),
    "precision": lambda name, k: RowMetric(name, partial(groups.precision, k=k), labels=UNIT),
    "recall": lambda name, k: RowMetric(name, partial(groups.recall, k=k), labels=UNIT),
    "multiclass_recall": sums.multiclass_recall,
}


def only_ranks(name: str) -> bool:
    """Say whether a metric depends on nothing but the order of the predictions."""
    is_ordinal = isinstance(find(name, Task("any", segments=1)), CurveMetric | RowMetric)
    return is_ordinal and not name.startswith("threshold")  # That one reports a prediction.


def find(name: str, task: Task) -> Definition:
    own = (*sums.at_threshold(task.threshold), *sums.recalibrated(task.negative_rate))
    known = {metric.name: metric for metric in (*_FIXED, *own)}
    if name in known:
        return known[name]
    family, _, number = name.partition("@")
    if family in _AT_K:
        if not (number.isdecimal() and 1 <= int(number) < 2**31):
            raise ValueError(f"{name!r} needs a number of top places, as in '{family}@10'.")
        return _AT_K[family](name, int(number))
    if family == "threshold":
        if not (number.replace(".", "", 1).isdecimal() and 0 < float(number) <= 1):
            raise ValueError(f"{name!r} needs a target precision up to 1, as in 'threshold@0.9'.")
        return CurveMetric(name, partial(curves.threshold, target=float(number)), labels=UNIT)
    if name == THROUGHPUT:
        raise ValueError(f"{name!r} belongs among the set's metrics. A task has 'tower_qps'.")
    choices = [*known, *(f"{family}@10" for family in _AT_K), "threshold@0.9", THROUGHPUT]
    raise ValueError(f"There is no metric {name!r}. {suggest(name, choices)}")
