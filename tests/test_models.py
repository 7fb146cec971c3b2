import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from recloom.embedding import EmbeddingCollection, RowwiseAdagrad, SparseBatch, Table
from recloom.models import DIN, DLRM, PLE, DCNv2, DeepFM, LogisticRegression, MMoE, SharedBottom
from recloom.models.interaction import interact, reference
from recloom.models.layers import Dropout, tower
from tests.embedding.cases import assert_close

BATCH = SparseBatch.from_lists({"a": [[0], [0], [1], [1]], "b": [[0], [1], [0], [1]]})


def embeddings(dims=(4, 4)):
    return EmbeddingCollection([Table(name, 2, dim) for name, dim in zip("ab", dims, strict=True)])


@pytest.mark.parametrize("kind", [DLRM, DCNv2, DeepFM, SharedBottom, MMoE, PLE])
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


def test_deepfm_sums_each_pairs_dot_product():
    model, dense = DeepFM(embeddings(), 3), torch.randn(4, 3)
    a, b = model.embeddings(BATCH).values()
    inputs = torch.cat([a, b, dense], 1)
    expected = model.linear(inputs) + (a * b).sum(1, keepdim=True) / 2 + model.deep(inputs)
    torch.testing.assert_close(model(dense, BATCH), expected)


def test_logistic_regression_is_a_sum_of_weights():
    model, dense = LogisticRegression(embeddings((2, 2)), 3, tasks=2), torch.randn(4, 3)
    torch.nn.init.normal_(model.weight)
    expected = sum(model.embeddings(BATCH).values()) + dense @ model.weight[:3] + model.weight[3]
    torch.testing.assert_close(model(dense, BATCH), expected)


def test_a_task_of_ple_does_not_reach_anothers_last_expert():
    model = PLE(embeddings(), 0, tasks=2)
    model.embeddings.requires_grad_(False)
    model(torch.zeros(4, 0), BATCH)[:, 0].sum().backward()
    reached = [[bool(x[0].weight.grad.any()) for x in level.own] for level in model.levels]
    assert reached == [[True, True], [True, False]]


HISTORIES = SparseBatch.from_lists({"item": [[0], [1], [2]], "seen": [[], [3], [0, 1, 2, 3]]})


def shared_table():
    return EmbeddingCollection([Table("t", 4, 4, "mean")], {"item": "t", "seen": "t"})


def test_sequences_keep_the_last_ids_apart_and_pool_the_rest():
    collection = shared_table()
    rows, zero = collection.operator.weight("t"), torch.zeros(4)
    vectors, present = collection.sequences(HISTORIES, ["seen"], 3)
    expected = [zero, zero, zero, zero, zero, rows[3], rows[:2].mean(0), rows[2], rows[3]]
    torch.testing.assert_close(vectors["seen"], torch.stack(expected).view(3, 3, 4))
    torch.testing.assert_close(vectors["item"], rows[:3])
    assert present["seen"].tolist() == [[0, 0, 0], [0, 0, 1], [1, 1, 1]]


def test_padding_changes_nothing_in_din():
    model, dense = (
        DIN(shared_table(), 2, histories={"seen": "item"}, history_length=4),
        torch.randn(3, 2),
    )
    short, model.history_length = model(dense, HISTORIES), 9
    torch.testing.assert_close(model(dense, HISTORIES), short)


@pytest.mark.parametrize("share", [0.001, 0.3, 0.9])
def test_dropout_keeps_the_mean(share):
    output = Dropout(share)(torch.ones(301, 999))
    assert output.mean().item() == pytest.approx(1, abs=0.02)
    assert (output == 0).float().mean().item() == pytest.approx(share, abs=0.004)


def test_dlrm_refuses_mixed_dims():
    with pytest.raises(ValueError, match="one dim"):
        DLRM(embeddings((4, 2)), 3)


@pytest.mark.parametrize("dim", [1, 7, 16, 100, 600])
@pytest.mark.parametrize(("samples", "others"), [(0, 2), (1, 1), (70, 5)])
@pytest.mark.parametrize("function", [interact, reference])
def test_the_interaction_and_its_gradients(function, dim, samples, others):
    # Transposed, so that the kernels must not take them for contiguous.
    inputs = [torch.randn(n * dim, samples).T.requires_grad_() for n in (1, others)]
    vectors = torch.cat(inputs, dim=1).double().split(dim, dim=1)
    dots = [(a * b).sum(1, keepdim=True) for a, b in itertools.combinations(vectors, 2)]
    outputs = function(*inputs), torch.cat([vectors[0], *dots], dim=1)
    assert_close(*outputs)
    gradient = torch.randn(outputs[0].shape[::-1]).T
    for pair in zip(*(torch.autograd.grad(y, inputs, gradient) for y in outputs), strict=True):
        assert_close(*pair)


def test_the_interaction_has_a_second_derivative_and_can_be_traced():
    first, others = torch.randn(3, 4, requires_grad=True), torch.randn(3, 8)

    def penalty(function):
        [slope] = torch.autograd.grad(
            function(first, others).square().sum(), first, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), first)[0]

    assert_close(penalty(interact), penalty(reference))
    compiled = torch.compile(interact, backend="aot_eager", fullgraph=True)
    assert_close(compiled(first, others), interact(first, others))


@pytest.mark.parametrize("second_order", [False, True])
def test_fused_layers_equal_pytorchs(second_order):
    fused = tower([7, 531, 270], 2)
    inputs, results = torch.randn(500, 7, requires_grad=True), []
    for model in (fused, nn.Sequential(*fused)):
        outputs = model(inputs)
        wanted = inputs, *model[:4].parameters()
        gradients = torch.autograd.grad(outputs.sin().mean(), wanted, create_graph=second_order)
        if second_order:
            gradients = torch.autograd.grad(gradients[0].square().sum(), wanted)
        results.append([outputs, *gradients])
    assert "Rectified" in fused[:2](inputs).grad_fn.name()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)
