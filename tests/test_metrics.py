import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from recloom.metrics import MetricSet, Task, auc

ALL = ["auc", "logloss", "ne", "calibration"]


def measure(p, y, w=None, batches=1):
    metrics = MetricSet([Task("t")], ALL)
    w = np.ones(len(p)) if w is None else w
    parts = (torch.as_tensor(np.array(x)).tensor_split(batches) for x in (p, y, w))
    for batch in zip(*parts, strict=True):
        metrics.update(*({"t": tensor} for tensor in batch))
    return {key.removeprefix("t/"): value for key, value in metrics.compute().items()}


@given(st.integers(0, 999), st.integers(2, 300), st.integers(1, 5), st.sampled_from([1, 9]))
def test_matches_scikit_learn(seed, rows, batches, decimals):
    rng = np.random.default_rng(seed)
    p, w = rng.uniform(0.06, 0.94, rows).round(decimals), rng.uniform(0.1, 3, rows)
    y = np.append([0.0, 1.0], rng.random(rows - 2) < p[2:])
    loss = log_loss(y, p, sample_weight=w)
    assert measure(p, y, w, batches) == pytest.approx(
        {
            "auc": roc_auc_score(y, p, sample_weight=w),
            "logloss": loss,
            "ne": loss / log_loss(y, np.full(rows, np.average(y, weights=w)), sample_weight=w),
            "calibration": (p @ w) / (y @ w),
        }
    )


@pytest.mark.parametrize("centre", [-9, 0, 9])
def test_auc_stays_close_once_it_is_binned(monkeypatch, centre):
    monkeypatch.setattr(auc, "EXACT_ROWS", 5000)
    rng = np.random.default_rng(0)
    y = rng.random(50_000) < 0.3
    p = 1 / (1 + np.exp(-centre - 0.1 * (y + rng.normal(size=len(y)))))
    p[:3] = 0, 0.5, 1
    assert measure(p, y, batches=20)["auc"] == pytest.approx(roc_auc_score(y, p), abs=1e-5)


def test_masked_rows_do_not_count():
    masked = measure([0.9, 0.2, 0.1, math.nan], [1, 0, math.nan, 1], [1, 1, 1, 0])
    assert masked == measure([0.9, 0.2], [1, 0])


def test_undefined_values_are_nan():
    assert all(map(math.isnan, MetricSet([Task("t")], ALL).compute().values()))
    one_class = measure([0.5, 0.5], [0, 0])
    assert one_class.pop("logloss") == pytest.approx(math.log(2))
    assert all(map(math.isnan, one_class.values()))


@pytest.mark.parametrize(
    ("p", "y", "message"),
    [
        ([2.0], [1.0], "sigmoid"),
        ([math.nan], [1.0], "got nan"),
        ([0.5], [-1.0], "labels must"),
        ([0.5], [], "one of each"),
    ],
)
def test_bad_input_names_the_task_and_adds_nothing(p, y, message):
    metrics, good = MetricSet([Task("a"), Task("b")], ALL), torch.tensor([0.5])
    with pytest.raises(ValueError, match=f"Task 'b'.*{message}"):
        metrics.update({"a": good, "b": torch.tensor(p)}, {"a": good, "b": torch.tensor(y)})
    assert math.isnan(metrics.compute()["a/logloss"])


def test_inputs_are_not_kept_and_reset_forgets():
    metrics, p = MetricSet([Task("t")], ["auc"]), torch.tensor([0.9, 0.1], dtype=torch.float64)
    metrics.update({"t": p}, {"t": torch.tensor([1, 0])})
    p.copy_(p.flip(0))
    assert metrics.compute() == {"t/auc": 1}
    metrics.reset()
    assert math.isnan(metrics.compute()["t/auc"])


def test_misspelt_names():
    with pytest.raises(ValueError, match="Did you mean 'logloss'"):
        MetricSet([Task("t")], ["log_loss"])
    with pytest.raises(ValueError, match="Did you mean 'click'"):
        MetricSet([Task("click")], ALL).update({"clik": torch.ones(1)}, {"clik": torch.ones(1)})
