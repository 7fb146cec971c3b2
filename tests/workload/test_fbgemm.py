"""Files pass between FBGEMM and Recloom in both directions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from recloom.workload import Workload
from recloom.workload.replaying.peers import Fbgemm, Torch
from recloom.workload.replaying.settings import Model
from recloom.workload.replaying.sides import Recloom
from tests.workload.traffic import (
    distinct_shares,
    fields,
    ids_of,
    joined,
    operator,
    record,
    single,
    zipf_ids,
)

loader = pytest.importorskip("fbgemm_gpu.tbe.bench.tbe_data_config_loader")
generator = pytest.importorskip("fbgemm_gpu.tbe.bench.tbe_data_config_bench_helper")
reporter = pytest.importorskip("fbgemm_gpu.tbe.monitoring.bench_params_reporter")


def in_fbgemm(workload, folder):
    workload.save(folder / "w.json")
    return loader.TBEDataConfigLoader.load_from_file(str(folder / "w.json"))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("bags", [200, 40])
def test_fbgemm_generates_from_awkward_recordings(tmp_path, dtype, bags):
    features = [
        single(zipf_ids(1000, 1.1, 200)),
        (np.zeros(200, int), []),
        single([0, 1] * 100),
        single([0] * 200),
        single([5] * 200),
        ([2] * bags, zipf_ids(1000, 0, 2 * bags)),
    ]
    op, sizes = operator(1000, 9, 2, 1, 10**6, table_map=[0, 1, 2, 3, 4, 0]), [200] * 5 + [bags]
    ids, offsets = joined(features, dtype)
    workload = record(op, [(ids, offsets, torch.ones(len(ids)))] * 5, batch_sizes=sizes)
    config = in_fbgemm(workload, tmp_path)
    assert config.batch_params.Bs == sizes
    assert config.feature_table_map == [0, 1, 2, 3, 4, 0]
    assert len(generator.generate_requests(config, 2)) == 2
    [request] = generator.generate_requests(config, 1, [[size] for size in sizes])
    assert (request.indices.dtype, len(request.indices)) == (dtype, len(ids))
    op(request.indices, request.offsets, request.per_sample_weights, batch_sizes=sizes)


@pytest.mark.parametrize("exponent", [0, 0.8, 1.2])
def test_fbgemms_generator_is_faithful_with_this_fit(tmp_path, exponent):
    ids = zipf_ids(10**5, exponent, (1, 20_000))
    config = in_fbgemm(record(operator(10**5), [joined([single(ids[0])])]), tmp_path)
    [request] = generator.generate_requests(config, 1)
    assert len(request.indices.unique()) == pytest.approx(len(np.unique(ids)), 0.05)


@pytest.mark.parametrize("values", [1, 30, 3000])
def test_no_fit_stalls_fbgemms_rejection_sampler(values):
    ids = np.random.default_rng(0).integers(values, size=(16, 1000))
    params = record(operator(10**6), [joined([single(own)]) for own in ids]).indices_params
    ranks = np.arange(len(params.heavy_hitters), 10**6)
    kept = ((ranks + params.zipf_q) ** -params.zipf_s).sum()
    assert (1 - sum(params.heavy_hitters)) / kept < 400


def test_handwritten_and_standard_workloads_load_in_fbgemm(tmp_path):
    bare = Workload(**fields(indices_params={"zipf_s": 0}, pooling_params={"L": 0, "Ls": [0, 1]}))
    [request] = generator.generate_requests(in_fbgemm(bare, tmp_path), 1)
    assert len(request.indices) == 64
    for path in (Path(__file__).parents[2] / "benchmarks" / "workloads").iterdir():
        assert loader.TBEDataConfigLoader.load_from_file(str(path)).T == Workload.load(path).T


def test_the_reporters_file_replays_as_it_does_in_fbgemm(tmp_path):
    lengths, sizes = [np.full(600, 10), np.full(300, 8)], [600, 300]
    ids, offsets = joined([(own, zipf_ids(20_000, 1.0, own.sum())) for own in lengths])
    rows, dims = [20_000, 20_001], [8, 16]
    config = reporter.TBEBenchmarkParamsReporter(1, bucket=str(tmp_path)).extract_params(
        torch.tensor(rows), torch.tensor(dims), ids, offsets, None, [[600], [300]], rows, dims
    )
    (tmp_path / "w.json").write_text(config.json())
    assert json.loads(config.json())["E"] == 20_001.0
    workload = Workload.load(tmp_path / "w.json")
    assert (workload.embedding_specs, workload.batch_sizes) == (
        ((20_000, 8), (20_001, 16)),
        (600, 300),
    )
    [request] = generator.generate_requests(config, 1, [[600], [300]])
    for feature in range(2):
        own, theirs = (
            distinct_shares(ids_of(batches, sizes, feature))[0]
            for batches in (workload.batches(8), [(request.indices, request.offsets)])
        )
        assert own == pytest.approx(theirs, 0.05)


@pytest.mark.parametrize("sizes", [[8, 8, 8], [8, 3, 5]])
def test_every_side_looks_up_the_same_rows(sizes):
    tables = [{"name": "a", "pooling": "mean"}, {"name": "b"}]
    changes = {"T": 3, "feature_table_map": [1, 0, 1], "batch_params": {"B": 8, "Bs": sizes}}
    workload = Workload(**fields(**changes, recloom={"tables": tables}))
    sides = [kind(workload, Model(None, "SGD")) for kind in (Recloom, Fbgemm, Torch)]
    weights = [
        *sides[0]._operator.parameters(),
        *(weight for op in sides[1]._operators for weight in op.split_embedding_weights()),
        *(module.weight for module in sides[2]._modules),
    ]
    for weight in weights:
        weight.detach().copy_(torch.arange(1000.0)[:, None])
    [batch] = workload.batches(1)
    own, *peers = (
        torch.cat([x.flatten() for x in side.forward(side.prepare(batch))]).sort().values
        for side in sides
    )
    for values in peers:
        torch.testing.assert_close(values, own)
