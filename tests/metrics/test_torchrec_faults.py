"""Inputs on which TorchRec 1.8 is wrong, and agreement with it elsewhere."""

import math

import pytest
import torch

from recloom.metrics import MetricSet, Task
from tests.metrics.oracle import MODES, close_to, measure

NAN, HALVES, ONES = math.nan, [0.5] * 4, [1.0] * 4
# The result's key, its right value, and the batches: p, y, w and groups. The window is 4 rows.
CASES = {
    "AUC ties": ("auc", 0.5, (HALVES, [1, 1, 0, 0])),
    "AUC ties, reversed": ("window_auc", 0.5, (HALVES, [0, 0, 1, 1])),
    "AUC soft labels": ("auc", 0.5, ([0.9, 0.1], [0.5, 0.5])),
    "grouped AUC": ("grouped_auc", 1, ([0.9, 0.1, 0.6, 0.4], [1, 0, 0, 0], ONES, [0, 0, 1, 1])),
    "long window": ("window_weighted_avg", 0, (ONES, ONES), ([0.0] * 4, ONES)),
    "emptied window": ("window_ctr", 1, (HALVES, ONES), (HALVES, ONES)),
    "masked label": ("ne", 1, ([0.5] * 3, [1, 0, NAN], [1, 1, 0])),
    "zero weights": ("ne", NAN, ([0.5, 0.5], [1, 0], [0, 0])),
    "after a sigmoid": ("ne", 0.318, (torch.tensor([2, -1]).sigmoid(), [1, 0])),
    "log loss": ("logloss", 0.693, ([0.5, 0.5], [1, 0])),
    "recall boundary": ("recall", 1, ([0.5], [1])),
    "float32 R2": ("r2", 0.625, ([10000.5, 10001.5, 10002.5], [10000.0, 10001, 10002])),
    "bfloat16 sums": ("weight", 257, [torch.ones(257, dtype=torch.bfloat16)] * 3),
    "NDCG weights": ("ndcg", 1, ([0.9, 0.1], [1, 0], [3, 3], [0, 0])),
    "NDCG ties": ("ndcg", 0.815, ([0.5, 0.5], [1, 0], [1, 1], [0, 0])),
    "NDCG ties, reversed": ("ndcg", 0.815, ([0.5, 0.5], [0, 1], [1, 1], [0, 0])),
    "split session": ("ndcg", 0.631, ([0.9], [0], [1], [7]), ([0.1], [1], [1], [7])),
    "top-k ties": ("recall@1", 1 / 3, ([0.5] * 3, [1, 0, 0], [1] * 3, [0] * 3)),
    "RAUC ties": ("pairwise_auc", 0.5, (HALVES, [4, 3, 2, 1])),
}


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


def by_task(*rows):
    return {name: torch.tensor(values) for name, values in zip("ab", rows, strict=False)}


@pytest.mark.parametrize("case", CASES)
def test_value(case, mode):
    key, right, *batches = CASES[case]
    results = measure(key.removeprefix("window_"), *batches, window=4, mode=mode)
    assert results[key] == close_to(right, 5e-4)


def test_hindsight_threshold():
    assert measure("threshold@0.9", ([0.9, 0.3], [1, 0]))["threshold@0.9"] == close_to(0.3003, 1e-6)


def test_short_window():
    assert measure("rows", *[([0.5], [1])] * 1500, window=10_000_000)["window_rows"] == 1500


def test_auc_survives_a_checkpoint():
    saved, loaded = (MetricSet([Task("a")], ["auc"], window=9) for _ in range(2))
    saved.update(by_task([0.9, 0.1]), by_task([1, 0]))
    loaded.load_state_dict(saved.state_dict())
    assert loaded.compute() == {"a/auc": 1, "a/window_auc": 1}


@pytest.mark.parametrize("computes_between", [False, True])
def test_lifetime_auprc(computes_between):
    metrics = MetricSet([Task("a")], ["auprc"], window=2)
    metrics.update(by_task([0.9, 0.1]), by_task([1, 0]))
    if computes_between:
        metrics.compute()
    metrics.update(by_task([0.1, 0.9]), by_task([1, 0]))
    assert metrics.compute()["a/auprc"] == 0.5
    metrics.reset()
    assert math.isnan(metrics.compute()["a/auprc"])


def test_fused_tasks_stay_apart(mode):
    names = ["auprc", "ndcg", "threshold@0.9", "precision"]
    metrics = MetricSet(map(Task, "ab"), names, mode=mode)
    metrics.update(
        by_task([0.9, 0.1], [0.1, 0.9]), by_task([1, 0], [1, 0]), groups=torch.ones(2).int()
    )
    metrics.update(by_task([0.05]), by_task([0]), groups=torch.ones(1).int())  # b is absent
    results = metrics.compute()
    assert [results[f"a/{name}"] for name in names] == close_to([1, 1, 100 / 999, 1])
    assert [results[f"b/{name}"] for name in names] == close_to([0.5, 1 / math.log2(3), NAN, 0])


def test_a_task_without_weight_leaves_the_others_alone(mode):
    metrics = MetricSet(map(Task, "ab"), ["positive_ne"], mode=mode)
    metrics.update(by_task(HALVES, HALVES), by_task(*[[1, 0] * 2] * 2), by_task(ONES, [0.0] * 4))
    assert metrics.compute() == close_to({"a/positive_ne": 0.5, "b/positive_ne": NAN})


@pytest.mark.parametrize("bad", [[NAN, 0.5], [2.0, -1.0]], ids=["NaN", "logits"])
def test_bad_predictions_raise_and_do_not_stick(bad, mode):
    metrics = MetricSet([Task("a")], ["ne"], window=2, mode=mode)
    with pytest.raises(ValueError, match=r"Task 'a'.*probabilities"):
        metrics.update(by_task(bad), by_task([1, 0]))
    metrics.update(by_task([0.5, 0.5]), by_task([1, 0]))
    assert metrics.compute() == close_to({"a/ne": 1, "a/window_ne": 1})


def test_inputs_are_neither_changed_nor_kept(kernels):
    metrics = MetricSet([Task("a")], ["auc", "ne", "ndcg"], window=9)
    p, y, groups = torch.tensor([1.0, 0.0]).double(), torch.tensor([1.0, 0.0]), torch.ones(2).long()
    metrics.update({"a": p}, {"a": y}, groups=groups)
    assert p.tolist() == y.tolist() == [1, 0]
    before = metrics.compute()
    p.copy_(p.flip(0))
    groups[0] = 5
    assert metrics.compute() == before
    assert before["a/window_auc"] == 1


def test_reset():
    metrics = MetricSet([Task("a")], ["ctr"], window=9)
    metrics.update(by_task([0.5]), by_task([1]))
    metrics.reset()
    metrics.update(by_task([0.5]), by_task([0]))
    assert metrics.compute() == {"a/ctr": 0, "a/window_ctr": 0}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("theirs", "key", "ours"),
    [
        *((name, f"lifetime_{name}", name) for name in ("ne", "calibration", "ctr", "mse", "mae")),
        *((name, f"lifetime_{name}", name) for name in ("accuracy", "precision", "recall", "nmse")),
        ("auc", "window_auc", "auc"),
        ("auprc", "window_auprc", "auprc"),
        ("ne_positive", "lifetime_ne_positive", "positive_ne"),
        ("unweighted_ne", "lifetime_unweighted_ne", "unweighted_ne"),
        ("weighted_avg", "lifetime_weighted_avg", "weighted_avg"),
    ],
)
def test_agrees_with_torchrec_on_ordinary_rows(theirs, key, ours):
    peer = pytest.importorskip("torchrec.metrics.metric_module")
    from torchrec.metrics.metrics_config import RecMetricEnum, RecTaskInfo

    p, w = torch.rand(2, 500)
    y = torch.bernoulli(p)
    metric = peer.REC_METRICS_MAPPING[RecMetricEnum(theirs)](
        world_size=1, my_rank=0, batch_size=500, tasks=[RecTaskInfo("t")], window_size=500
    )
    metric.update(predictions={"t": p}, labels={"t": y}, weights={"t": w})
    [value] = [value for name, value in metric.compute().items() if name.endswith(f"|{key}")]
    assert measure(ours, (p, y, w))[ours] == close_to(float(value), 1e-5)
