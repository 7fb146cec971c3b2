"""Every metric against an outside definition."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from recloom.metrics import MetricSet, Task
from tests.metrics import oracle
from tests.metrics.oracle import MODES, close_to, every_metric, feed, make_rows, measure

seeds = st.integers(0, 9999)


@settings(max_examples=8)
@given(
    seed=seeds,
    cuts=st.lists(st.integers(0, 150), max_size=8),
    window=st.integers(15, 200),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
@pytest.mark.parametrize("mode", MODES)
def test_lifetime_and_window(kernels, small_chunks, mode, seed, cuts, window, dtype):
    rows = {"a": make_rows(seed, 150, dtype), "b": make_rows(seed + 1, 90, dtype)}
    metrics = feed(every_metric(window=window, mode=mode), rows, [0, *sorted(cuts), 150])
    expected = {
        f"{task}/{prefix}{name}": value
        for task, own in rows.items()
        for prefix, start in (("", 0), ("window_", -window))
        for name, value in oracle.reference([x[start:] for x in own]).items()
    }
    assert metrics.compute() == close_to(expected)


@settings(max_examples=10)
@given(seeds)
def test_row_order_does_not_matter(seed):
    rows, order = make_rows(seed, 200), torch.randperm(200)
    results = [
        feed(every_metric("a", bins=16, window=200), {"a": each}, [0, 77, 200]).compute()
        for each in (rows, [x[order] for x in rows])
    ]
    assert results[0] == close_to(results[1])


@given(st.lists(st.integers(0, 900), min_size=1, max_size=40), st.integers(1, 1500))
def test_the_window_is_the_newest_rows_however_batches_fall(sizes, window):
    metrics, seen = MetricSet([Task("t")], ["ctr", "rows"], window=window), 0
    for size in [1, *sizes]:
        numbers = torch.arange(seen, seen := seen + size).float()
        with pytest.raises(ValueError, match="finite"):  # a refused batch overwrites nothing
            metrics.update({"t": torch.full([size + 1], math.inf)}, {"t": torch.ones(size + 1)})
        metrics.update({"t": numbers}, {"t": numbers})
        results, count = metrics.compute(), min(window, seen)
        assert (results["t/window_rows"], results["t/window_ctr"]) == (
            count,
            seen - (count + 1) / 2,
        )


def test_nothing_is_defined_without_rows(kernels):
    metrics = MetricSet(
        [Task("t", segments=2)],
        [*oracle.NAMES, "threshold@0.5", "tower_qps", "throughput"],
        window=5,
    )
    for _ in range(2):
        for key, value in metrics.compute().items():
            is_count = key.endswith(("rows", "weight", "positives", "missing_labels"))
            assert value == 0 if is_count else math.isnan(value), key
        feed(metrics, {"t": [x * 0 for x in make_rows(0, 9)]})


@given(seeds)
def test_graded_labels(seed):
    rng = np.random.default_rng(seed)
    p, y, w = rng.normal(size=40).round(1), rng.integers(5, size=40) * 1.0, rng.random(40)
    batch = p, y, w, np.zeros(40, int)
    assert measure("ndcg@5", batch)["ndcg@5"] == close_to(sk.ndcg_score([y], [p], k=5))
    assert measure("exp_ndcg", batch)["exp_ndcg"] == close_to(sk.ndcg_score([2**y - 1], [p]))
    assert measure("pairwise_auc", batch)["pairwise_auc"] == close_to(oracle.pairwise_auc(p, y, w))
    assert measure("r2", batch)["r2"] == close_to(sk.r2_score(y, p, sample_weight=w))


@given(seeds, st.sampled_from([np.float32, np.float64]))
def test_a_soft_label_is_a_row_of_each_class(kernels, seed, dtype):
    p, y, w = np.random.default_rng(seed).integers(1, 16, (3, 50)).astype(dtype) / 16
    split = np.tile(p, 2), np.repeat([1.0, 0.0], 50), np.append(w * y, w * (1 - y))
    for name in ("auc", "auprc", "ne", "accuracy", "precision"):
        assert measure(name, (p, y, w), window=100) == close_to(measure(name, split, window=100))


@given(seeds, st.integers(1, 4))
def test_multiclass_recall(kernels, seed, k):
    rng, name = np.random.default_rng(seed), f"multiclass_recall@{k}"
    p, y, w = rng.normal(size=(30, 5)), rng.integers(5, size=30), rng.random(30)
    results = measure(name, (p[:9], y[:9], w[:9]), (p[9:], y[9:], w[9:]), window=25)
    for prefix, start in (("", 0), ("window_", 5)):
        hits = sk.top_k_accuracy_score(
            y[start:], p[start:], k=k, sample_weight=w[start:], labels=range(5)
        )
        assert results[prefix + name] == close_to(hits)


def test_multiclass_ties_and_missing_labels():
    batch = [[0.2, 0.2, 0.2], [0.0, 0.9, 0.1]], [1, math.nan]
    assert measure("multiclass_recall@2", batch) == close_to({"multiclass_recall@2": 2 / 3})


@given(seeds, st.sampled_from([1, 1e-4]))
def test_threshold_is_the_lowest_that_reaches_the_precision(seed, scale):
    rng = np.random.default_rng(seed)
    p = rng.random(200).round(2)
    p, y = p * scale, rng.random(200) < p
    precision, recall, _ = sk.precision_recall_curve(y, p)
    first = np.flatnonzero(precision >= 0.7)[0]
    results = measure("threshold@0.7", (p, y), window=200)
    for key in ("threshold@0.7", "window_threshold@0.7"):
        assert results[f"{key}/precision"] == close_to(precision[first])
        assert results[f"{key}/recall"] == close_to(recall[first])
        assert sk.precision_score(y, p >= results[key]) == close_to(precision[first])


def test_an_unreachable_precision_has_no_threshold():
    assert all(map(math.isnan, measure("threshold@0.9", ([0.9, 0.1], [0, 1])).values()))


def test_a_float32_score_reaches_its_own_threshold():
    assert measure("recall", ([0.7], [1]), task=Task("t", threshold=0.7)) == {"recall": 1}


def test_certain_mistakes_have_a_bounded_loss(kernels):
    assert measure("logloss", ([0.0, 1.0], [1, 0]))["logloss"] == close_to(-math.log(1e-12))
    assert measure("logloss", ([0.0, 1.0], [0, 1]))["logloss"] == 0


def test_constant_labels_have_no_r2():
    assert math.isnan(measure("r2", (torch.rand(999), torch.full([999], 0.1).double()))["r2"])


def test_each_task_can_have_its_own_metrics_and_may_sit_out():
    metrics = MetricSet([Task("click"), Task("seconds", ["mae"])], ["auc"])
    metrics.update({"seconds": torch.tensor([40.0])}, {"seconds": torch.tensor([30])})
    assert metrics.compute() == close_to({"click/auc": math.nan, "seconds/mae": 10})


@pytest.mark.parametrize("seed", range(4))
def test_a_window_that_is_computed_often_equals_one_that_is_computed_once(seed):
    rng, names = np.random.default_rng(seed), ["auc", "auprc"]
    often, batches = MetricSet([Task("t")], names, window=400, lifetime=False), []
    for step in range(150):
        count = rng.choice([1, 9, 30, 70, 500], p=[0.3, 0.3, 0.3, 0.07, 0.03])
        labels = rng.choice([0, 1, np.nan, 0.5], count, p=[0.5, 0.3995, 0.1, 0.0005])
        columns = rng.random(count).round(seed + 1), labels, rng.integers(3, size=count)
        batches.append([torch.tensor(x, dtype=torch.float32) for x in columns])
        often.update(*({"t": x} for x in batches[-1]))
        if step > 5 and rng.random() < 0.8:
            once = MetricSet([Task("t")], names, window=400, lifetime=False)
            p, y, w = (torch.cat(column) for column in zip(*batches, strict=True))
            once.update({"t": p.double()}, {"t": y}, w)  # Doubles are sorted in the plain way.
            assert often.compute() == pytest.approx(once.compute(), rel=1e-12)
