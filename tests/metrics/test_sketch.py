"""Lifetime AUC and AUPRC in fixed memory."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from recloom.metrics import MetricSet, Task, sketch
from recloom.metrics.batch import Batch
from recloom.metrics.kernels import scores
from recloom.metrics.sketch import Sketch
from tests.metrics.oracle import close_to, measure


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


SHAPES = {
    "spread": sigmoid,
    "near 1e-4": lambda z: sigmoid(-9.2 + 0.1 * z),
    "within a millionth of 1e-4, and two far off": lambda z: np.r_[0, 1, 1e-4 + 1e-10 * z[2:]],
    "near a half": lambda z: 0.5 + 1e-6 * z,
    "near 1": lambda z: sigmoid(18 + z),
    "overconfident": lambda z: sigmoid(8 * z),
    "capped": lambda z: 0.3 * sigmoid(6 * z),
    "smoothed, in float32": lambda z: (0.05 + 0.9 * sigmoid(4 * z)).astype(np.float32),
    "soft-capped logits": lambda z: 5 * np.tanh(1.5 * z),
    "a fifth from an untrained model": lambda z: np.r_[
        0.5 + 1e-3 * z[: len(z) // 5], sigmoid(z[len(z) // 5 :] - 3)
    ],
    "logits": lambda z: 3 * z,
    "a third tied": lambda z: sigmoid(np.where(abs(z) < 0.5, 0, z)),
    "bfloat16": lambda z: torch.tensor(z).sigmoid().bfloat16().double().numpy(),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_stays_within_1e_4_of_scikit_learn(shape):
    rng, rows = np.random.default_rng(0), 1_200_000
    y, w = rng.random(rows) < 0.1, rng.random(rows)
    p = SHAPES[shape](y + rng.normal(size=rows))
    metrics = MetricSet([Task("t")], ["auc", "auprc"])
    for part in zip(*(torch.tensor(x).split(100_000) for x in (p, y, w)), strict=True):
        metrics.update(*({"t": values} for values in part))
        if rng.random() < 0.3:
            metrics.compute()
    exact = [score(y, p, sample_weight=w) for score in (roc_auc_score, average_precision_score)]
    assert list(metrics.compute().values()) == pytest.approx(exact, abs=1e-4)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1))
def test_keys_keep_the_order_and_the_score(values):
    p = np.unique([*values, 0, 0.5, 0.75, 1, 1.5, -1])
    keys, compiled, ones = sketch.encode(torch.tensor(p)).numpy(), np.empty(len(p), int), p * 0 + 1
    scores._encode(p, ones, ones, compiled)
    assert (keys[1:] > keys[:-1]).all()
    assert keys.tolist() == compiled.tolist()
    scores.read_out(keys, np.zeros((len(p), 2)), np.arange(len(p)), curve := np.empty((3, len(p))))
    assert curve[0].tolist() == p.tolist()


@given(st.integers(0, 999), st.integers(2, 24), st.integers(1, 5), st.sampled_from(list(SHAPES)))
def test_hashing_sorting_and_merging_make_the_same_bins(seed, limit, parts, shape):
    rng = np.random.default_rng(seed)
    rows = SHAPES[shape](rng.normal(size=300)), rng.choice([0, 1, np.nan], 300), rng.random(300)
    columns = [torch.tensor(x) for x in rows]
    pieces = [Batch(*part) for part in zip(*(x.tensor_split(parts) for x in columns), strict=True)]
    plain = sketch.add_by_sorting(Sketch.empty(), Batch(*columns), limit)
    apart = [sketch.add(Sketch.empty(), [piece], limit) for piece in pieces]
    for other in (sketch.add(Sketch.empty(), pieces, limit), sketch.merge(apart, limit)):
        assert other.shift == plain.shift
        assert len(other.curve().scores) <= limit
        np.testing.assert_allclose(other.curve(), plain.curve(), rtol=1e-12)


@pytest.mark.parametrize("shape", ["capped", "a third tied", "a fifth from an untrained model"])
def test_hashing_and_sorting_divide_crowded_bins_alike(shape):
    p = torch.tensor(SHAPES[shape](np.random.default_rng(0).normal(size=40_000)))
    rows = Batch(p, (torch.rand(len(p)) < 0.3).double(), torch.rand(len(p)).double())
    hashed = sorted_ = Sketch.empty()
    for piece in zip(*(column.tensor_split(3) for column in rows[:3]), strict=True):
        hashed = sketch.add(hashed, [Batch(*piece)], 1000)
        sorted_ = sketch.add_by_sorting(sorted_, Batch(*piece), 1000)
    np.testing.assert_allclose(hashed.curve(), sorted_.curve(), rtol=1e-12)
    assert (hashed.keys % (1 << int(hashed.shift))).any() or shape == "a third tied"


@pytest.mark.parametrize("batch", [30, 500])
def test_no_row_is_missed_between_chunks(kernels, small_chunks, batch):
    p, y = torch.randint(50, [3000]) / 50, torch.rand(3000) < 0.5
    results = measure("auc", *zip(p.split(batch), y.split(batch), strict=True), bins=50, window=7)
    assert results["auc"] == close_to(roc_auc_score(y, p))


@pytest.mark.parametrize(("name", "lifetime"), [("auc", True), ("grouped_auc", False)])
def test_memory_stops_growing(small_chunks, name, lifetime):
    metrics, sizes = MetricSet([Task("t")], [name], window=99, bins=64, lifetime=lifetime), []
    for _ in range(3):
        for _ in range(300):
            p = torch.rand(50)
            metrics.update({"t": p}, {"t": p.bernoulli()}, groups=torch.arange(50) % 3)
        task = metrics._state.tasks[0]
        sizes.append(task.history._capacity)
        assert len(task.sketch.keys) <= sketch.LEVELS * 64
    assert sizes[0] == sizes[-1] < 2000
