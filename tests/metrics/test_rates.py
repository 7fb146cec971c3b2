import math

import pytest
import torch

from recloom.metrics import MetricSet, Task
from tests.metrics.oracle import MODES, close_to


def rates(**settings):
    return MetricSet(map(Task, "ab"), ["tower_qps", "throughput", "rows"], **settings)


def step(metrics, **labels):
    labels = {task: torch.tensor(values) for task, values in labels.items()}
    metrics.update({task: torch.zeros(len(y)) for task, y in labels.items()}, labels)


@pytest.mark.parametrize("mode", MODES)
def test_each_task_counts_the_rows_it_saw_after_the_warm_up(kernels, wait, mode):
    metrics = rates(mode=mode, warmup=2, window=1000)
    for _ in range(2):
        wait(60)
        step(metrics, a=[1] * 9, b=[1] * 9)
        assert all(math.isnan(x) for key, x in metrics.compute().items() if "rows" not in key)
    wait(1)
    step(metrics, a=[1, 0], b=[1, 0, 1, math.nan])
    wait(1)
    step(metrics, a=[1, 0])
    wait(99)  # no update, so no time
    expected = {"a/{}tower_qps": 2, "b/{}tower_qps": 1.5, "{}throughput": 3}
    expected |= {"a/{}rows": 22, "b/{}rows": 21}
    both = {key.format(prefix): x for key, x in expected.items() for prefix in ("", "window_")}
    assert metrics.compute() == both


def test_the_window_keeps_its_rate_over_many_small_steps(wait):
    metrics = rates(window=10_000)
    for _ in range(12_000):
        wait(0.01)
        step(metrics, a=[1])
    results = metrics.compute()
    assert [results["window_throughput"], results["a/window_tower_qps"]] == close_to(
        [100, 100], 1e-6
    )
    assert results["a/window_rows"] == 10_000


def test_a_batch_partly_in_the_window_brings_that_part_of_its_time(wait):
    metrics = rates(window=5, warmup=0)
    for seconds in (100, 8, 1):
        wait(seconds)
        step(metrics, a=[1] * 4)
    assert metrics.compute()["a/window_tower_qps"] == 5 / (2 + 1)
    assert metrics.compute()["a/tower_qps"] == 12 / 109


def test_a_restart_warms_up_again_and_its_downtime_does_not_count(wait):
    metrics = rates(warmup=1, window=100)
    for _ in range(2):
        for _ in range(3):
            step(metrics, a=[1] * 10)
            wait(2)
        saved, metrics = metrics.state_dict(), rates(warmup=1, window=100)
        wait(3600)
        metrics.load_state_dict(saved)
    results = metrics.compute()
    assert results["a/tower_qps"] == results["a/window_tower_qps"] == results["throughput"] == 5
