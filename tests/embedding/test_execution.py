"""Threads, processes, processors and the compile cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from recloom.embedding import LAMB, SGD, BatchedEmbedding, Table
from recloom.embedding.kernels.cpu import threads
from tests.embedding.cases import Case, assert_close

pytestmark = pytest.mark.cpu_kernels


def train(weighted=False, **options):
    """Large enough to run in parallel, with one dominant table that is split."""
    tables = [
        Table("big", 70_000, 24),
        Table("hot", 3, 16, "mean"),
        Table("half", 900, 10, "none", dtype=torch.bfloat16),
    ]
    case = Case(tables, [0, 1, 0, 2, 0], [3000, 500, 3000, 200, 2000], 8, weighted)
    op = case.operator(**options)
    optimizer, results = LAMB(op, lr=0.1, eps=1e-3, seed=0), []
    for _ in range(2):
        batch = case.batch()
        output = batch.run(op)
        output.backward(case.normal(output.shape))
        optimizer.step()
        results += [output, batch.weights.grad] if weighted else [output]
    return [*op.parameters(), *results]


@pytest.mark.parametrize("weighted", [False, True])
def test_the_same_bits_at_any_thread_count(weighted):
    torch.set_num_threads(1)
    expected = train(weighted)
    for count in (2, 3, 7):
        torch.set_num_threads(count)
        assert all(map(torch.equal, train(weighted), expected))
    for ours, plain in zip(expected[:2], train(weighted, kernels="reference"), strict=False):
        assert_close(ours, plain)


def test_set_num_threads_is_followed(monkeypatch):
    teams, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *given: teams.append(given[2]) or run(*given))
    for count in (3, 1):
        torch.set_num_threads(count)
        teams.clear()
        train()
        assert max(teams) == count


def test_without_openmp(monkeypatch):
    torch.set_num_threads(3)
    expected = train()
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    assert all(map(torch.equal, train(), expected))


def test_python_threads_share_an_operator_and_lose_no_update():
    op = BatchedEmbedding([Table("t", 5000, 16, init_scale=0)])
    optimizer = SGD(op, lr=1)

    def work(_):
        for _ in range(25):
            op(torch.arange(5000), torch.arange(5001)).sum().backward()
            optimizer.step()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert op.weight("t").eq(-100).all()


def test_forked_data_loader_workers_can_look_up():
    op = BatchedEmbedding([Table("t", 5000, 16)]).requires_grad_(False)

    def look_up(_):
        return op(torch.arange(5000), torch.arange(5001))

    expected = look_up(None)
    loader = DataLoader(
        range(4), collate_fn=look_up, num_workers=2, timeout=60, multiprocessing_context="fork"
    )
    assert [torch.equal(output, expected) for output in loader] == [True] * 4


FORK = """
import multiprocessing, torch
from recloom.embedding import BatchedEmbedding, Table
torch.set_num_threads(2)
op = BatchedEmbedding([Table("t", 100_000, 64)])  # starts PyTorch's threads
inputs = torch.arange(2000), torch.arange(2001)
child = multiprocessing.get_context("fork").Process(target=lambda: op(*inputs), daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""


def test_a_child_forked_before_the_first_lookup_does_not_hang():
    assert subprocess.run([sys.executable, "-c", FORK], timeout=120).returncode == 0


STEP = """
import numba.core.caching, torch
from recloom.embedding import *
from recloom._native import compiler
from recloom.embedding.kernels.cpu import lookup_drivers, update_driver
{setup}
compiled, compile = [], compiler._compile
compiler._compile = lambda source: compiled.append(source) or compile(source)
results = []
for kernels in ("auto", "reference"):
    torch.manual_seed(0)
    dtypes = [torch.float32, torch.bfloat16, {half}]
    tables = [Table(str(i), 9, 103, dtype=dtype) for i, dtype in enumerate(dtypes)]
    op = BatchedEmbedding(tables, kernels=kernels)
    optimizer = RowwiseAdagrad(op, lr=0.1)
    op(torch.arange(6), torch.arange(0, 7, 2)).square().sum().backward()
    optimizer.step()
    results.append(op.state_dict())
torch.testing.assert_close(*results)
drivers = [lookup_drivers.check, lookup_drivers.walk_outputs,
           update_driver.plan, update_driver.update]
print(len(compiled) > 0, sum(not driver().cache_hits for driver in drivers) > 0)
"""


def compiles(setup="", half="torch.float16", **environment):
    """Whether a new process had to compile (routines, drivers) to take a correct step."""
    result = subprocess.run(
        [sys.executable, "-c", STEP.format(setup=setup, half=half)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_a_damaged_cache_is_survived(tmp_path):
    assert compiles(NUMBA_CACHE_DIR=tmp_path) == ["True", "True"]
    assert compiles(NUMBA_CACHE_DIR=tmp_path) == ["False", "False"]
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:100])
    assert compiles(NUMBA_CACHE_DIR=tmp_path) == ["True", "True"]


@pytest.mark.slow
def test_with_nowhere_to_write():
    # Permissions do not bind root, so Numba is told that it has no writable folder.
    setup = "numba.core.caching.CacheImpl._locator_classes = []"
    assert compiles(setup, XDG_CACHE_HOME=os.devnull, NUMBA_CACHE_DIR="") == ["True", "True"]


@pytest.mark.slow
def test_on_a_processor_with_only_baseline_vectors(tmp_path):
    options = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": tmp_path}
    assert compiles(half="torch.float32", **options) == ["True", "True"]
