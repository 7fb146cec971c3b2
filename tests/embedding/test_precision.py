"""16-bit tables and quantized tables."""

import copy

import pytest
import torch
from hypothesis import given
from torch import nn

from recloom.embedding import SGD, BatchedEmbedding, QuantizedEmbedding, Table, quantize
from tests.embedding.cases import assert_close, bags, cases

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def descend(start, gradient, dtype, kernels="auto", steps=1, **options):
    """The table after SGD steps with a rate of 1 on every row."""
    rows, dim = gradient.shape
    op = BatchedEmbedding([Table("t", rows, dim, dtype=dtype)], kernels=kernels)
    op.weight("t").data[:] = start
    optimizer = SGD(op, lr=1, **options)
    for _ in range(steps):
        op(torch.arange(rows), torch.arange(rows + 1)).backward(gradient)
        optimizer.step()
    return op.weight("t").detach()


def wide_range():
    values = torch.randn(200, 47) * 10 ** torch.empty(200, 47).uniform_(-9, 6)
    values[0, :5] = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 3.4e38])
    return values


@halves
def test_nearest_rounding_is_pytorchs(kernels, dtype):
    values = wide_range()
    result = descend(0, -values, dtype, kernels, stochastic_rounding=False)
    torch.testing.assert_close(result, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@halves
def test_stochastic_rounding_picks_a_neighbour_and_follows_its_seed(dtype):
    values = wide_range()
    result = descend(0, -values, dtype, seed=1)
    same = descend(0, -values, dtype, "reference", seed=1)
    torch.testing.assert_close(result, same, rtol=0, atol=0, equal_nan=True)
    assert (result[1:] != descend(0, -values, dtype, seed=2)[1:]).any()
    nearest = values.to(dtype)
    other = nearest.nextafter(torch.where(values > nearest, torch.inf, -torch.inf).to(dtype))
    assert ((result == nearest) | (result == other) | values.isnan()).all()
    assert result[0, 3].isnan()


@halves
@pytest.mark.parametrize(("start", "step"), [(1, 1e-4), (-1, 1e-4), (0, 1e-8)])
def test_steps_too_small_to_store_survive_on_average(dtype, start, step):
    gradient = torch.full((64, 64), step)
    result = descend(start, gradient, dtype, steps=100).double()
    assert start - result.mean().item() == pytest.approx(100 * step, rel=0.05)
    # Noise shared along a row or a column would show as a spread in their means.
    assert max(result.mean(0).std(), result.mean(1).std()) < result.std() / 4


@pytest.mark.parametrize("bits", [8, 4])
@given(case=cases())
def test_quantized_lookups_read_rows_within_half_a_step(kernels, bits, case):
    op, batch = case.operator(kernels=kernels), case.batch()
    small = quantize(op, bits)
    for table in case.tables:
        weight = op.weight(table.name)
        step = (weight.amax(1) - weight.amin(1)) / (2**bits - 1)
        assert ((small.weight(table.name) - weight).abs().amax(1) <= step / 2 + 2e-3).all()
    with torch.no_grad():
        expected = case.oracle(case.dense_weights(small), batch)
        for output, wanted in zip(batch.run(small.per_feature), expected, strict=True):
            assert_close(output, wanted)


def test_quantized_rows_have_fbgemms_bytes():
    op = BatchedEmbedding([Table("t", 1, 8)])
    op.weight("t").data[0] = torch.arange(1, 16, 2)
    assert bytes(quantize(op, 4).state_dict()["t.weight"][0].tolist()).hex() == "773b003c2064b9fd"


def test_quantizing_a_model_leaves_the_original():
    model = nn.ModuleDict({"tables": BatchedEmbedding([Table("t", 5, 8)]), "top": nn.Linear(8, 1)})
    small = quantize(model)
    assert isinstance(model["tables"], BatchedEmbedding)
    assert isinstance(small["tables"], QuantizedEmbedding)
    assert small["top"].weight is not model["top"].weight
    twin = copy.deepcopy(small)
    assert torch.equal(twin["tables"](*bags([1, 4])), small["tables"](*bags([1, 4])))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e6])
def test_rows_that_cannot_be_quantized_are_refused(value):
    op = BatchedEmbedding([Table("t", 2, 4)])
    op.weight("t").data[1, 2] = value
    with pytest.raises(ValueError, match="'t' holds NaN, infinity or values beyond"):
        quantize(op)
