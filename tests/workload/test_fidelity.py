"""Replayed batches have the statistics of the recorded ones."""

import numpy as np
import pytest
import torch

from recloom.workload import Workload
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


def replayed(ids, rows, /, **scaling):
    """The one feature's ids in 16 replayed batches."""
    workload = record(operator(rows), [joined([single(own)]) for own in ids]).scaled(**scaling)
    return [indices.tolist() for indices, _, _ in workload.batches(16)]


def assert_faithful(replay, real, within=(0.03, 0.06)):
    (one, many), (real_one, real_many) = distinct_shares(replay), distinct_shares(real.tolist())
    assert one == pytest.approx(real_one, within[0])
    assert many == pytest.approx(real_many, within[1])


@pytest.mark.parametrize("rows", [10**3, 10**5, 10**7])
@pytest.mark.parametrize("exponent", [0, 0.8, 1.2])
def test_zipf(rows, exponent):
    ids = zipf_ids(rows, exponent, (16, 8000))
    assert_faithful(replayed(ids, rows), ids)
    assert_faithful(replayed(ids[:, :200], rows), ids[:, :200])
    assert_faithful(replayed(ids[:2], rows), ids)


@pytest.mark.parametrize("exponent", [0, 0.6, 1.05])
def test_the_fit_finds_the_exponent(exponent):
    batches = [joined([single(own)]) for own in zipf_ids(10**6, exponent, (16, 20_000))]
    params = record(operator(10**6), batches).indices_params
    assert params.zipf_s == pytest.approx(exponent, abs=0.02)
    if exponent > 1:
        hottest = 1 / (np.arange(1.0, 10**6) ** -exponent).sum()
        assert params.heavy_hitters[0] == pytest.approx(hottest, 0.03)


RNG = np.random.default_rng(0)
NOT_ZIPF = {
    "two values": (RNG.random((16, 512)) < 0.9, 2),
    "a few values in a large table": (RNG.integers(300, size=(16, 512)) * 17, 10**6),
    "read once through": (RNG.permutation(8192).reshape(16, 512), 8192),
    "each id twice": (RNG.permutation(8192).reshape(16, 512) // 2, 4096),
    "sessions": (np.arange(8192).reshape(16, 512) // 40, 10**5),
    "one user a batch": (np.arange(8192).reshape(16, 512) // 512, 10**5),
    "drift": (RNG.integers(600, size=(16, 512)) + 100 * np.arange(16)[:, None], 10**5),
    "deduplicated": (np.array([RNG.permutation(700)[:512] for _ in range(16)]), 700),
    "the same batch": (np.tile(RNG.integers(10**5, size=512), (16, 1)), 10**5),
}


@pytest.mark.parametrize("name", NOT_ZIPF)
def test_traffic_that_independent_draws_cannot_give(name):
    ids, rows = NOT_ZIPF[name]
    assert_faithful(replayed(ids.astype(int), rows), ids)


@pytest.mark.parametrize(("usual", "odd"), [(1024, 33), (1024, 600), (256, 1024), (64, 4096)])
@pytest.mark.parametrize(("rows", "exponent"), [(1000, 0), (10**5, 1.1)])
@pytest.mark.parametrize("first", [0, 4])
def test_odd_batches_set_neither_the_size_nor_the_reuse(usual, odd, rows, exponent, first):
    """Such as an epoch's short last one."""
    sizes = [odd if batch % 5 == first else usual for batch in range(80)]
    ids = zipf_ids(rows, exponent, sum(sizes))
    replay = replayed(np.split(ids, np.cumsum(sizes)[:-1]), rows)
    assert {len(own) for own in replay} == {usual}
    # Windows with and without a huge batch average to less than one of their mean size holds.
    within = (0.05, 0.1) if odd > 4 * usual else (0.03, 0.06)
    assert_faithful(replay, ids[: 16 * usual].reshape(16, usual), within)


@pytest.mark.parametrize("factor", [0.25, 4])
def test_a_scaled_batch_is_the_same_traffic_cut_otherwise(factor):
    ids = zipf_ids(10**5, 1.1, 64 * 400)
    real = ids.reshape(-1, int(400 * factor))[:16]
    assert_faithful(replayed(ids.reshape(64, 400), 10**5, batch=factor), real)


def test_scaled_rows_follow_the_fitted_tail():
    replay = replayed(zipf_ids(10**5, 0.8, (16, 5000)), 10**5, rows=0.1)
    assert_faithful(replay, zipf_ids(10**4, 0.8, (16, 5000)))


@pytest.mark.parametrize("mean", [0.01, 0.54, 7.3])
def test_bag_lengths(mean):
    rng = np.random.default_rng(0)
    real = rng.poisson(mean * rng.lognormal(-0.5, 1, (16, 1000)))
    batches = [joined([(own, rng.integers(99, size=own.sum()))]) for own in real]
    replay = np.array(
        [offsets.diff() for _, offsets, _ in record(operator(99), batches).batches(16)]
    )
    assert replay.mean() == pytest.approx(real.mean(), 0.01)
    assert replay.std() == pytest.approx(real.std(), 0.1)
    assert (replay == 0).mean() == pytest.approx((real == 0).mean(), abs=0.01)
    assert replay[:, :500].mean() == pytest.approx(real.mean(), 0.3)  # not in order of length


@pytest.mark.parametrize("apart", [0, 50_000])
def test_features_of_one_table_overlap_as_they_did(apart):
    first, second = zipf_ids(50_000, 1.05, (2, 16, 4000))
    real = [joined([single(a), single(b + apart)]) for a, b in zip(first, second, strict=True)]
    replay = record(operator(10**5, table_map=[0, 0]), real).batches(16)
    assert_faithful([ids.tolist() for ids, _, _ in replay], np.array([ids for ids, _ in real]))


def test_batches_are_fresh_and_seeded_with_hot_rows_scattered():
    workload = Workload(**fields(E=10**6, weighted=True, batch_params={"B": 4096}))
    first, again, other = (list(workload.batches(2, seed)) for seed in (1, 1, 2))
    assert all(map(torch.equal, first[1], again[1]))
    assert not torch.equal(first[0][0], first[1][0])
    assert not torch.equal(first[0][0], other[0][0])
    assert (first[0][2].shape, first[0][2].dtype) == (first[0][0].shape, torch.float32)
    hot = [np.bincount(ids_of(own, (4096,) * 2, 0)[0]).argsort()[::-1] for own in (first, other)]
    assert hot[0][0] == hot[1][0]
    assert np.histogram(hot[0][:100], 5, (0, 10**6))[0].min() > 10


def test_independent_draws_follow_fbgemms_definition():
    params = {"heavy_hitters": [0.3, 0.2], "zipf_q": 2.5, "zipf_s": 1.3}
    workload = Workload(**fields(T=1, E=400, indices_params=params, pooling_params={"L": 30_000}))
    [(ids, _, _)] = workload.batches(1)
    tail = (np.arange(2, 400) + 2.5) ** -1.3
    expected = np.cumsum([0.3, 0.2, *(0.5 * tail / tail.sum())])
    assert np.sort(ids.bincount())[::-1].cumsum() / len(ids) == pytest.approx(expected, abs=0.002)
