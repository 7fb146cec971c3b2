import itertools

import pytest
import torch
from torch.nn import functional

from recloom.embedding import EmbeddingCollection, RowwiseAdagrad, SparseBatch, Table
from recloom.models import DLRM, DCNv2

BATCH = SparseBatch.from_lists({"a": [[0], [0], [1], [1]], "b": [[0], [1], [0], [1]]})


def embeddings(dims=(4, 4)):
    return EmbeddingCollection([Table(name, 2, dim) for name, dim in zip("ab", dims, strict=True)])


@pytest.mark.parametrize("kind", [DLRM, DCNv2])
@pytest.mark.parametrize("numbers", [0, 3])
def test_learns_an_interaction_and_a_main_effect(kind, numbers):
    model, dense = kind(embeddings(), numbers, tasks=2), torch.zeros(4, numbers)
    labels = torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]])
    optimizers = [torch.optim.Adam(model.parameters(), 0.01), RowwiseAdagrad(model, 0.1)]
    for _ in range(60):
        functional.binary_cross_entropy_with_logits(model(dense, BATCH), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model(dense, BATCH).sigmoid(), labels, atol=0.05, rtol=0)


def test_dlrm_feeds_each_pairs_dot_product_to_the_top():
    model, dense = DLRM(embeddings(), 3), torch.randn(4, 3)
    vectors = [model.bottom(dense), *model.embeddings(BATCH).values()]
    dots = [(a * b).sum(1, keepdim=True) for a, b in itertools.combinations(vectors, 2)]
    expected = model.head(model.top(torch.cat([vectors[0], *dots], dim=1)))
    torch.testing.assert_close(model(dense, BATCH), expected)


def test_dcn_follows_the_papers_recurrence():
    model, dense = DCNv2(embeddings((4, 2)), 3, cross_rank=2), torch.randn(4, 3)
    x = x0 = torch.cat([*model.embeddings(BATCH).values(), dense], dim=1)
    for v, u in model.cross:
        x = x0 * (x @ (u.weight @ v.weight).T + u.bias) + x
    torch.testing.assert_close(model(dense, BATCH), model.head(torch.cat([x, model.deep(x0)], 1)))


def test_dlrm_refuses_mixed_dims():
    with pytest.raises(ValueError, match="one dim"):
        DLRM(embeddings((4, 2)), 3)
