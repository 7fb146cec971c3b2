import pickle

import pytest
import safetensors.torch
import torch

from recloom.metrics import MetricSet, Task
from tests.metrics.oracle import MODES, close_to, every_metric, feed, make_rows

ROWS = {"a": make_rows(0, 400), "b": make_rows(1, 400, torch.float64)}


def through_safetensors(state, path):
    return safetensors.torch.load(safetensors.torch.save(state))


def through_torch(state, path):
    torch.save(state, path)
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("store", [through_safetensors, through_torch])
@pytest.mark.parametrize("lifetime", [True, False])
@pytest.mark.parametrize("done", [0, 50, 250])
def test_a_restored_set_goes_on_exactly(kernels, small_chunks, tmp_path, store, lifetime, done):
    settings = {"window": 170, "bins": 32, "lifetime": lifetime}
    whole = feed(every_metric(**settings), ROWS, range(0, done + 1, 50))
    saved, restored = whole.state_dict(), every_metric(**settings)
    feed(whole, ROWS, [done, done + 50, done + 100])  # which must not reach the copy
    feed(restored, ROWS).load_state_dict(store(saved, tmp_path / "state"))
    feed(restored, ROWS, [done, done + 50, done + 100])
    assert restored.compute() == close_to(whole.compute(), 1e-13)


@pytest.mark.parametrize("mode", MODES)
def test_the_mode_and_orders_may_differ(mode):
    saved = feed(MetricSet(map(Task, "ab"), ["ne", "mse", "auc"], window=9), ROWS)
    loaded = MetricSet(map(Task, "ba"), ["auc", "mse", "ne"], window=9, mode=mode)
    loaded.load_state_dict(saved.state_dict())
    assert loaded.compute() == close_to(saved.compute())


def test_options_may_be_numpy_or_torch_scalars():
    task = Task("t", threshold=torch.tensor(0.25), segments=torch.tensor(2).numpy()[()])
    plain = MetricSet([Task("t", threshold=0.25, segments=2)], ["recall"])
    plain.load_state_dict(MetricSet([task], ["recall"]).state_dict())
    assert task == Task("t", threshold=0.25, segments=2)


def test_a_pickled_copy_is_separate():
    metrics = feed(every_metric(window=50), ROWS, [0, 100])
    before, other = metrics.compute(), pickle.loads(pickle.dumps(metrics))
    assert feed(other, ROWS, [100, 200]).compute() != before
    assert metrics.compute() == close_to(before)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (MetricSet([Task("b")], ["auc"], window=9), "saved tasks"),
        (MetricSet([Task("a")], ["ne"], window=9), "saved metrics of 'a'"),
        (MetricSet([Task("a")], ["auc"], window=8), "saved window is 9, but here it is 8"),
        (MetricSet([Task("a", threshold=0.1)], ["auc"], window=9), "saved threshold"),
    ],
)
def test_another_sets_state_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(MetricSet([Task("a")], ["auc"], window=9).state_dict())


def test_a_damaged_state_is_refused_and_changes_nothing():
    metrics = feed(every_metric(window=50), ROWS)
    before, state = metrics.compute(), metrics.state_dict()
    newer = bytes(state["description"].tolist()).replace(b'"format": 1', b'"format": 2')
    for changed, message in [
        ({}, "lacks"),
        (state | {"extra": torch.ones(1)}, "unknown key"),
        (state | {"a/rows.w": state["a/rows.w"][:3]}, "damaged"),
        (state | {"a/rows.p": state["a/rows.p"] * torch.nan}, "a row is invalid"),
        (state | {"counters": state["counters"] / 0}, "not finite"),
        (state | {"a/sums.ne": torch.ones(7)}, "another shape"),
        (state | {"description": torch.tensor(list(newer), dtype=torch.uint8)}, "Upgrade"),
    ]:
        with pytest.raises(ValueError, match=message):
            metrics.load_state_dict(changed)
    assert metrics.compute() == close_to(before)
