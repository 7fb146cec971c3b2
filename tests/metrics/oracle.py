"""Each metric by scikit-learn or by brute force, and streams of rows to try them on."""

import itertools
import math
import warnings

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from recloom.metrics import MetricSet, Task

MODES = ["unfused", "fused_tasks", "fused_tasks_and_states"]
OPTIONS = {"threshold": 0.4, "negative_rate": 0.25, "segments": 2}


def both_classes(function):
    return lambda p, y, w: function(y, p, sample_weight=w) if len(set(y)) == 2 else math.nan


def logloss(p, y, w):
    return sk.log_loss(y, p, sample_weight=w, labels=[0, 1])


def entropy(y, w):
    return logloss(np.full(len(y), y @ w / w.sum()), y, w) if len(set(y)) == 2 else math.nan


def ne(p, y, w):
    return logloss(p, y, w) / entropy(y, w) if len(y) else math.nan


def auprc(p, y, w):
    return sk.average_precision_score(y, p, sample_weight=w) if y.any() else math.nan


def pairwise_auc(p, y, w):
    pairs = np.outer(w, w) * (y[:, None] > y)
    return (pairs * (np.sign(p[:, None] - p) + 1) / 2).sum() / pairs.sum()


def ndcg(p, gain, k=None):
    return math.nan if not gain.any() else sk.ndcg_score([gain], [p], k=k) if len(p) > 1 else 1


def top(p, k):
    """Each row's chance of a top place, when ties are broken at random."""
    return np.array([np.clip((k - (p > own).sum()) / (p == own).sum(), 0, 1) for own in p])


def expected(p, y, w, groups, segments):
    """For binary labels, and tasks with OPTIONS."""
    missing, kept = w[np.isnan(y)].sum(), ~np.isnan(y) & (w > 0)
    p, y, w, groups, segments = (column[kept] for column in (p, y, w, groups, segments))
    members = [groups == group for group in set(groups)]

    def by_group(function, weigh=lambda w: 1):
        pairs = [(function(p[own], y[own], w[own]), weigh(w[own])) for own in members]
        defined = [pair for pair in pairs if not math.isnan(pair[0])]
        values, weights = np.array(defined or [[0, 0]]).T
        return values @ weights / weights.sum()

    chosen, q, ones = p >= 0.4, p / (p + (1 - p) / 0.25), np.ones(len(p))
    best = np.zeros(len(p))
    for own in members:
        best[own] = top(p[own], 2)
    weighted, mse = {"sample_weight": w}, sk.mean_squared_error(y, p, sample_weight=w)
    return {
        "rows": len(p),
        "weight": w.sum(),
        "positives": y @ w,
        "missing_labels": missing,
        "ne": ne(p, y, w),
        "positive_ne": -(y * np.log(p)) @ w / w.sum() / entropy(y, w),
        "unweighted_ne": ne(p, y, ones),
        "recalibrated_ne": ne(q, y, w),
        **{f"segmented_ne/{s}": ne(*(x[segments == s] for x in (p, y, w))) for s in range(2)},
        "logloss": logloss(p, y, w),
        "calibration": p @ w / (y @ w),
        "recalibrated_calibration": q @ w / (y @ w),
        "ctr": np.average(y, weights=w),
        "weighted_avg": np.average(p, weights=w),
        "mse": mse,
        "rmse": sk.root_mean_squared_error(y, p, **weighted),
        "nmse": mse / np.float64(sk.mean_squared_error(y, ones, **weighted)),
        "mae": sk.mean_absolute_error(y, p, **weighted),
        "r2": both_classes(sk.r2_score)(p, y, w),
        "accuracy": sk.accuracy_score(y, chosen, **weighted),
        "precision": sk.precision_score(y, chosen, **weighted, zero_division=math.nan),
        "recall": sk.recall_score(y, chosen, **weighted, zero_division=math.nan),
        "auc": both_classes(sk.roc_auc_score)(p, y, w),
        "auprc": auprc(p, y, w),
        "pairwise_auc": pairwise_auc(p, y, w),
        "grouped_auc": by_group(both_classes(sk.roc_auc_score)),
        "grouped_auprc": by_group(auprc),
        "grouped_pairwise_auc": by_group(pairwise_auc),
        "ndcg": by_group(lambda p, y, w: ndcg(p, y), max),
        "ndcg@2": by_group(lambda p, y, w: ndcg(p, y, 2), max),
        "precision@2": (best * y) @ w / (best @ w),
        "recall@2": (best * y) @ w / (y @ w),
    }


def reference(rows):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        values = expected(*(column.double().numpy() for column in rows))
    return {name: value if math.isfinite(value) else math.nan for name, value in values.items()}


def make_rows(seed, count, dtype=torch.float32):
    """p, y, w, groups and segments, with ties, missing labels and zero weights."""
    rng = np.random.default_rng(seed)
    p = rng.uniform(0.06, 0.94, count).round(rng.choice([1, 6]))
    y = np.where(rng.random(count) < 0.1, np.nan, rng.random(count) < p)
    w = rng.uniform(0.1, 3, count) * (rng.random(count) > 0.1)
    ids = rng.integers(4, size=count) * 2**60 - 2**61, rng.integers(2, size=count)
    return [*(torch.tensor(x, dtype=dtype) for x in (p, y, w)), *map(torch.tensor, ids)]


NAMES = list(dict.fromkeys(name.partition("/")[0] for name in reference(make_rows(0, 30))))


def every_metric(tasks="ab", **settings):
    return MetricSet([Task(name, **OPTIONS) for name in tasks], NAMES, **settings)


def feed(metrics, rows_by_task, cuts=None):
    """Update with the rows between each two cuts."""
    for start, stop in itertools.pairwise(cuts or [0, None]):
        parts = {task: [x[start:stop] for x in rows] for task, rows in rows_by_task.items()}
        metrics.update(*({task: parts[task][kind] for task in parts} for kind in range(5)))
    return metrics


def close_to(values, tolerance=1e-9):
    return pytest.approx(values, rel=tolerance, abs=tolerance, nan_ok=True)


def measure(metric, *batches, **settings):
    """The results for one task. A batch lists p, y and then any of w, groups and segments."""
    metrics = MetricSet([settings.pop("task", Task("t"))], [metric], **settings)
    for batch in batches:
        metrics.update(*({"t": torch.as_tensor(values)} for values in batch))
    return {key.removeprefix("t/"): value for key, value in metrics.compute().items()}
