"""What `update` accepts, and how it refuses the rest."""

import math

import pytest
import torch

from recloom.metrics import MetricSet, Task
from tests.metrics.oracle import close_to, every_metric, feed, make_rows, measure

P, Y = torch.tensor([0.75, 0.25, 0.5]), torch.tensor([1.0, 0.0, 0.0])


@pytest.mark.parametrize(
    "spell",
    [
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        torch.Tensor.double,
        lambda x: x[:, None],
        lambda x: torch.stack([x, x + 1], 1)[:, 0],
        lambda x: x.clone().requires_grad_() * 1,
        torch.nn.Parameter,
        lambda x: torch.complex(x, -x).conj().imag,
    ],
)
def test_any_float_tensor(kernels, spell):
    for name in ("ne", "auc"):
        given = spell(P), spell(Y), spell(P)
        assert measure(name, given, window=9) == close_to(measure(name, (P, Y, P), window=9))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_any_integer_labels_and_weights(kernels, dtype):
    p, y, w = torch.rand(37), torch.rand(37) < 0.5, torch.rand(37) < 0.8
    expected = measure("ne", (p, y.float(), w.float()), window=30)
    assert measure("ne", (p, y.to(dtype), w.to(dtype)), window=30) == close_to(expected)


def test_the_window_widens_to_keep_values_whole():
    close = torch.tensor([0.5, 0.5 + 1e-12], dtype=torch.float64)
    assert measure("auc", ([0.1], [0]), (close, [0, 1]), window=9)["window_auc"] == 1
    assert measure("ctr", ([0.0], [2**24 + 1]), window=9)["window_ctr"] == 2**24 + 1


def test_a_masked_row_may_hold_anything(kernels):
    masked = [0.9, 0.2, math.nan, 7.0], [1, 0, math.nan, 5], [1, 1, math.nan, 0]
    for name in ("ne", "auc", "mse"):
        assert measure(name, masked, window=9) == close_to(
            measure(name, ([0.9, 0.2], [1, 0]), window=9)
        )


def test_ranking_and_regression_take_any_finite_score():
    assert measure("auc", ([2.0, -1.0], [1, 0]), window=2) == {"auc": 1, "window_auc": 1}


def test_autograd_modes_and_compile():
    with torch.inference_mode():
        metrics = MetricSet([Task("t")], ["rows", "auc"], window=99)
        metrics.update({"t": P.clone()}, {"t": Y})
    with torch.autocast("cpu"):
        metrics.update({"t": P}, {"t": Y})
    torch.compile(lambda p: metrics.update({"t": p * 1}, {"t": Y}), backend="eager")(P)
    assert list(metrics.compute().values()) == [9, 1, 9, 1]


FAULTS = [
    (0, math.nan, "predictions must be probabilities"),
    (0, 1.5, "predictions must be probabilities.*sigmoid"),
    (1, -1, "labels must be from 0 to 1"),
    (1, math.inf, "labels must"),
    (2, -0.5, "weights must be finite and at least 0"),
    (2, math.nan, "weights must"),
    (2, math.inf, "weights must"),
    (4, 2, "segments must be from 0 to 1"),
    (4, -1, "segments must"),
]


def with_fault(column, value, row):
    rows = make_rows(5, 19)
    rows[1][row], rows[2][row], rows[column][row] = 1, 1, value
    return {"a": make_rows(6, 19), "b": rows}


@pytest.mark.parametrize("row", [3, 18])  # in a vector, and in the remainder
@pytest.mark.parametrize(("column", "value", "message"), FAULTS)
def test_a_bad_value_is_named_and_changes_nothing(column, value, message, row):
    metrics = feed(every_metric(window=25), {"a": make_rows(0, 30), "b": make_rows(1, 30)})
    before = metrics.state_dict()
    with pytest.raises(ValueError, match=f"Task 'b': {message}") as error:
        feed(metrics, with_fault(column, value, row))
    assert f"row {row} has {value}" in str(error.value)
    torch.testing.assert_close(metrics.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("column", "value", "message"), FAULTS)
def test_on_a_device_it_is_raised_by_compute(as_on_a_gpu, column, value, message):
    metrics = feed(every_metric(window=99), {"a": make_rows(0, 30), "b": make_rows(1, 30)})
    before = metrics.compute()
    feed(metrics, with_fault(column, value, 3))
    with pytest.raises(ValueError, match=f"Task 'b': {message}"):
        metrics.compute()
    assert metrics.compute() == close_to(before)


def test_update_reads_nothing_back_from_a_device(small_chunks):
    """Reading any value of a meta tensor raises."""
    metrics = every_metric(window=50, bins=16)
    rows = [x.to("meta") for x in make_rows(0, 2000)]
    feed(metrics, {"a": rows, "b": rows}, range(0, 2001, 250))
    classes = MetricSet([Task("t")], ["multiclass_recall@1", "tower_qps"], window=9)
    classes.update({"t": torch.empty(4, 3, device="meta")}, {"t": rows[4][:4]})
    assert metrics._state.tasks[0].sketch.keys.is_meta
    assert classes._state.sums.is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_values():
    rows = make_rows(0, 500)
    results = [
        feed(every_metric("a", window=99), {"a": [x.to(device) for x in rows]}, [0, 200, 500])
        for device in ("cpu", "cuda")
    ]
    assert results[1].compute() == close_to(results[0].compute())


@pytest.mark.parametrize(
    ("metric", "arguments", "message"),
    [
        ("ne", (P, Y), "by task"),
        ("ne", ({"clik": P}, {"clik": Y}), "Did you mean 'click'"),
        ("ne", ({"click": P}, {"click": Y}, {"clik": P}), "Did you mean 'click'"),
        ("ne", ({"click": P}, {}), "needs both"),
        ("ne", ({"click": P}, {"click": Y[:2]}), "3 predictions and 2 labels"),
        ("ne", ({"click": P}, {"click": Y}, P[:1]), "1 weights and 3 labels"),
        ("ne", ({"click": P.numpy()}, {"click": Y}), "must be a tensor.*ndarray"),
        ("ne", ({"click": P.to_sparse()}, {"click": Y}), "dense and real"),
        ("ne", ({"click": torch._efficientzerotensor(3)}, {"click": Y}), "has been freed"),
        ("ne", ({"click": torch.rand(3, 2)}, {"click": Y}), r"shape \[3, 2\]"),
        ("ne", ({"click": P.to("meta")}, {"click": Y}), "one device"),
        ("ndcg", ({"click": P}, {"click": Y}), "groups=ids"),
        ("ndcg", ({"click": P}, {"click": Y}, None, Y), "groups must be integers"),
        ("ndcg", ({"click": P}, {"click": -Y}, None, Y.long()), "finite and at least 0"),
        ("multiclass_recall@1", ({"click": P}, {"click": Y}), "rows, classes"),
        ("multiclass_recall@1", ({"click": torch.rand(3, 2)}, {"click": 2 * Y}), "class's index"),
        ("multiclass_recall@1", ({"click": torch.zeros(3, 2) / 0}, {"click": Y}), "not be NaN"),
    ],
)
def test_bad_calls(metric, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MetricSet([Task("click")], [metric]).update(*arguments)


@pytest.mark.parametrize(
    ("tasks", "metrics", "settings", "message"),
    [
        (["t"], ["ne"], {}, "Task objects"),
        ([Task("t"), Task("t")], ["ne"], {}, "its own name"),
        ([Task("t")], [], {}, "at least one metric"),
        ([Task("t")], ["log_loss"], {}, "Did you mean 'logloss'"),
        ([Task("t")], ["ne", "ne"], {}, "two metrics named"),
        ([Task("t")], ["ndcg@k"], {}, "as in 'ndcg@10'"),
        ([Task("t")], ["precision@0.5"], {}, "top places"),
        ([Task("t")], ["threshold@90"], {}, "target precision"),
        ([Task("t")], ["segmented_ne"], {}, "segments=N"),
        ([Task("t")], ["multiclass_recall@1", "auc"], {}, "score per class"),
        ([Task("t", ["throughput"])], [], {}, "tower_qps"),
        ([Task("t", "auc")], [], {}, "must be a list"),
        ([Task("t")], ["ne"], {"mode": "fused_task"}, "Did you mean 'fused_tasks'"),
        ([Task("t")], ["ne"], {"window": 0}, "window must be an integer of at least 1"),
        ([Task("t")], ["ne"], {"window": 1e6}, "window must be an integer"),
        ([Task("t")], ["ne"], {"lifetime": False}, "Pass a window"),
    ],
)
def test_bad_settings(tasks, metrics, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MetricSet(tasks, metrics, **settings)
