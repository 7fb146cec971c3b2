import pytest
import torch
from hypothesis import given
from torch import nn

from recloom.embedding import SGD, BatchedEmbedding, Table
from tests.embedding.cases import Case, assert_close, bags, cases, effort

ALL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@effort(3)
@given(cases(ALL_DTYPES))
def test_outputs_and_weight_gradients_match_pytorch(kernels, case):
    op, batch = case.operator(kernels=kernels).requires_grad_(False), case.batch()
    outputs = batch.run(op.per_feature)
    expected = case.oracle(case.dense_weights(op), batch)
    for output, wanted in zip(outputs, expected, strict=True):
        assert_close(output, wanted)
    if case.weighted:
        gradients = [case.normal(output.shape) for output in outputs]
        ours, theirs = (
            torch.autograd.grad(y, batch.weights, gradients) for y in (outputs, expected)
        )
        assert_close(ours[0], theirs[0])


@given(cases())
def test_forward_joins_the_features(kernels, case):
    op, batch = case.operator(kernels=kernels), case.batch()
    parts = batch.run(op.per_feature)
    poolings = {table.pooling for table in case.tables}
    if "none" not in poolings and not batch.variable:
        expected = torch.cat(parts, dim=1)
    elif poolings == {"none"} and len({table.dim for table in case.tables}) == 1:
        expected = torch.cat(parts)
    else:
        expected = torch.cat([part.flatten() for part in parts])
    assert torch.equal(batch.run(op), expected)


@pytest.mark.parametrize("dim", [*range(1, 34), 63, 64, 65, 255, 256, 257, 512, 1030])
def test_any_dim_trains(dim):
    case = Case([Table("t", 9, dim, init_scale=1)], [0, 0], [6, 6])
    op, batch = case.operator(), case.batch()
    optimizer, (dense,) = SGD(op, lr=0.5), case.dense_weights(op)
    output, expected = batch.run(op), torch.cat(case.oracle([dense], batch), dim=1)
    assert_close(output, expected)
    for y in (output, expected):
        y.square().sum().backward()
    optimizer.step()
    assert_close(op.weight("t"), dense - 0.5 * dense.grad)


def test_training_follows_embedding_bag_modules_with_a_dense_optimizer(kernels):
    modules = {"a": nn.EmbeddingBag(20, 8, mode="sum"), "b": nn.EmbeddingBag(9, 5, mode="mean")}
    op = BatchedEmbedding.from_modules(modules, [0, 1, 0], kernels=kernels)
    ours = SGD(op, lr=0.01)
    theirs = torch.optim.SGD([module.weight for module in modules.values()], lr=0.01)
    for _ in range(5):
        ids = torch.randint(9, (3, 16, 2))
        output = op(ids.flatten(), torch.arange(0, ids.numel() + 1, 2))
        expected = torch.cat([modules[name](own) for name, own in zip("aba", ids, strict=True)], 1)
        assert_close(output, expected)
        for y, optimizer in ((output, ours), (expected, theirs)):
            optimizer.zero_grad()
            y.square().sum().backward()
            optimizer.step()
    for name, module in modules.items():
        assert_close(op.weight(name), module.weight)


def test_strided_inputs_and_gradients(kernels):
    op = BatchedEmbedding([Table("t", 6, 2, init_scale=0)], kernels=kernels)
    optimizer = SGD(op, lr=1)
    indices, offsets = torch.tensor([1, 99, 2, 99])[::2], torch.tensor([0, 9, 1, 9, 2])[::2]
    op(indices, offsets).backward(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).t())
    optimizer.step()
    assert op.weight("t")[1:3].tolist() == [[-1, -3], [-2, -4]]


def test_inputs_are_never_changed(kernels):
    op = BatchedEmbedding([Table("t", 3, 4, "mean")], bad_ids="skip", kernels=kernels)
    optimizer = SGD(op, clip_value=0.1)
    tensors = [*bags([0, 7], [-1, 2]), torch.rand(4), torch.rand(2, 4)]
    before = [tensor.clone() for tensor in tensors]
    op(*tensors[:3]).backward(tensors[3])
    optimizer.step()
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.cpu_kernels
def test_ids_reach_the_kernels_in_place(monkeypatch, dtype):
    from recloom.embedding.kernels.cpu import backend

    seen, check = [], backend.check
    monkeypatch.setattr(backend, "check", lambda *given: seen.extend(given) or check(*given))
    indices, offsets = bags([1, 2], dtype=dtype)
    BatchedEmbedding([Table("t", 3, 4)])(indices, offsets)
    assert seen[0] is indices
    assert seen[1] is offsets


def test_a_changed_default_dtype_does_not_reach_the_kernels(kernels):
    torch.set_default_dtype(torch.float64)
    try:
        op = BatchedEmbedding([Table("t", 3, 4)], kernels=kernels)
        output = op(*bags([1], [2]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(output, op.weight("t")[1:])
