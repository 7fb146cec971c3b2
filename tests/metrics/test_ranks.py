"""Three processes over loopback. Each runs `scenarios`, and the tests read what they wrote."""

import json
import math
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed

from recloom.metrics import MetricSet, Task
from recloom.metrics.kernels import launch
from tests.metrics.oracle import MODES, close_to, every_metric, feed, make_rows

ROWS = {"a": make_rows(0, 300), "b": make_rows(1, 200, torch.float64)}
SETTINGS = {"window": 130, "bins": 24}
# Each step's rows are cut into three parts. The middle rank never has any, and the last ends early.
STEPS = [[0, 40, 40, 100], [100, 110, 110, 190], [190, 300, 300, 300]]

pytestmark = pytest.mark.slow


def scenarios(rank):
    results = {}
    for mode in MODES:
        metrics = every_metric(mode=mode, **SETTINGS)
        for cuts in STEPS:
            if cuts[rank] < cuts[rank + 1]:
                feed(metrics, ROWS, cuts[rank : rank + 2])
        results[mode] = metrics.compute()
    results["again"], results["local"] = metrics.compute(), metrics.compute(local=True)

    cases = {"window": {"window": 9}} | {mode: {"mode": mode} for mode in MODES}
    for name, settings in cases.items():
        with (
            mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as sums,
            mock.patch.object(distributed, "all_gather", wraps=distributed.all_gather) as gathers,
        ):
            MetricSet(map(Task, "abc"), ["ne", "mse", "tower_qps"], **settings).compute()
        results[f"collectives {name}"] = [sums.call_count, gathers.call_count]

    now, batch = [0.0], {"a": torch.ones(10 * rank)}
    with mock.patch.object(time, "monotonic", side_effect=lambda: now[0]):
        metrics = MetricSet([Task("a")], ["tower_qps", "throughput"], warmup=1, window=45)
        for _ in range(3):
            now[0] += [1, 5, 2][rank]
            metrics.update(batch, batch)
    results["rates"] = metrics.compute()

    way = 1 if rank else -1  # one rank lists them backwards
    metrics = MetricSet(map(Task, "ab"[::way]), ["mse", "mae"][::way], window=3)
    if rank == 0:  # and it alone comes back from a checkpoint
        for _ in range(9):
            metrics.update({"a": torch.zeros(1)}, {"a": torch.zeros(1)})
        metrics.load_state_dict(metrics.state_dict())
    ones = dict.fromkeys("ab", torch.ones(1))
    for _ in range(4):
        metrics.update({"a": torch.tensor([rank + 1.0]), "b": torch.ones(1)}, ones)
    results["unlike"] = metrics.compute()
    with pytest.raises(ValueError, match="settings differ"):
        MetricSet([Task("a", threshold=rank / 4)], ["recall"]).compute()

    pair = distributed.new_group([0, 2])
    metrics = MetricSet([Task("a")], ["rows"], process_group=pair)
    metrics.update(batch, batch)
    results["pair"] = None if rank == 1 else metrics.compute()

    with mock.patch.object(launch, "is_native", return_value=False):
        metrics = MetricSet([Task("a")], ["ne", "auc"], window=9)
        metrics.update({"a": torch.tensor([float(rank)])}, {"a": torch.ones(1)})
        with pytest.raises(ValueError, match="probabilities") as error:
            metrics.compute()
    return results | {"error": str(error.value)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.metrics.test_ranks", str(folder)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [subprocess.Popen([*command, str(n)], cwd=root, env=environment) for n in range(3)]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("scenario", [*MODES, "again"])
def test_every_rank_gets_what_one_process_would(ranks, scenario):
    alone = feed(every_metric(**SETTINGS), ROWS, [0, 100, 190, 300]).compute()
    assert [results[scenario] for results in ranks] == [close_to(alone)] * 3


def test_local_and_a_smaller_group(ranks):
    assert sum(results["local"]["a/rows"] for results in ranks) == ranks[0]["again"]["a/rows"]
    assert math.isnan(ranks[1]["local"]["a/auc"])
    assert ranks[0]["pair"] == {"a/rows": 20}


def test_ranks_may_differ_in_order_and_in_their_past(ranks):
    for results in ranks:
        values = [results["unlike"][key] for key in ("a/window_mse", "a/window_mae", "b/mse")]
        assert values == close_to([5 / 3, 1, 0])


def test_the_fused_mode_sums_in_one_collective(ranks):
    counts = [ranks[0][f"collectives {name}"] for name in (*MODES, "window")]
    assert counts == [[7, 0], [3, 0], [1, 0], [1, 2]]


def test_rates_divide_by_the_slowest_rank(ranks):
    expected = {"a/tower_qps": 60 / 10, "a/window_tower_qps": 45 / 7.5}
    expected |= {"throughput": 60 / 10, "window_throughput": 45 / 7.5}
    assert ranks[0]["rates"] == expected


def test_one_ranks_late_error_reaches_all(ranks):
    assert all("Task 'a'" in results["error"] for results in ranks)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = distributed.FileStore(str(folder / "store"), 3)
    distributed.init_process_group("gloo", None, timedelta(seconds=120), 3, rank, store)
    (folder / f"{rank}.json").write_text(json.dumps(scenarios(rank)))
    distributed.barrier()
    distributed.destroy_process_group()
