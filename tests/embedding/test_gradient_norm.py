"""Measuring and scaling the gradients that wait for a step."""

import torch
from hypothesis import given

from recloom.embedding import SGD, BatchedEmbedding, Table
from tests.embedding.cases import assert_close, bags, cases


@given(case=cases(dtypes=(torch.float32, torch.bfloat16), dims=(1, 3, 16)))
def test_the_norm_is_that_of_the_dense_gradient(kernels, case):
    op = case.operator(kernels=kernels)
    optimizer, dense = SGD(op, 0.1), case.dense_weights(op)
    for _ in range(2):  # the second norm covers both backward passes
        batch = case.batch()
        sum(output.square().sum() for output in batch.run(op.per_feature)).backward()
        sum(output.square().sum() for output in case.oracle(dense, batch)).backward()
        expected = torch.nn.utils.get_total_norm([w.grad for w in dense if w.grad is not None])
        assert_close(optimizer.grad_norm(), expected)
    assert all(map(torch.equal, case.dense_weights(op), dense))
    optimizer.zero_grad()
    assert optimizer.grad_norm() == 0


def test_scaling_reaches_only_an_optimizers_own_tables_and_not_the_callers_tensor(kernels):
    op = BatchedEmbedding([Table(name, 2, 1, init_scale=0) for name in "ab"], kernels=kernels)
    first, second, gradient = SGD(op, 1, tables=["a"]), SGD(op, 1, tables=["b"]), torch.ones(1, 2)
    op(*bags([0], [0])).backward(gradient)
    first.scale_grad(0.5)
    first.scale_grad(torch.tensor(0.5))
    first.step()
    second.step()
    assert [op.weight(name)[0].item() for name in "ab"] == [-0.25, -1]
    assert gradient.tolist() == [[1, 1]]
