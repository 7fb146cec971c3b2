"""Each optimizer's arithmetic, against torch.optim where it has one, and the papers otherwise."""

from collections import defaultdict

import pytest
import torch
from hypothesis import given

from recloom import embedding
from recloom.embedding import BatchedEmbedding, Table
from tests.embedding.cases import assert_close, bags, cases, effort

LR, EPS = 0.1, 1e-3


def norm(x):
    return x.norm(dim=1, keepdim=True)


def ratio(a, b):
    return torch.where((a > 0) & (b > 0), a / b, 1)


def formula(name, w, g, state, t, weight_decay=0, clip_value=None, max_norm=None, **options):
    """The new weights as if every row had been looked up. `state` starts as zeros."""
    if clip_value:
        g = g.clamp(-clip_value, clip_value)
    if name == "SGD":
        return w - LR * (g + weight_decay * w)
    if name == "LARS":
        rate = LR * ratio(0.001 * norm(w), norm(g) + weight_decay * norm(w))
        state["m"] = 0.9 * state["m"] + rate * (g + weight_decay * w)
        return w - state["m"]
    decoupled = options.get("decoupled_weight_decay") or "Adagrad" not in name
    h = g if decoupled else g + weight_decay * w
    square = h.square().mean(1, keepdim=True) if "Rowwise" in name else h.square()
    if "Adagrad" in name:
        state["v"] = state["v"] + square
        w = w * (1 - LR * weight_decay * decoupled) - LR * h / (state["v"].sqrt() + EPS)
        return w.renorm(2, 0, max_norm) if max_norm else w
    state["m"] = 0.9 * state["m"] + 0.1 * g
    state["v"] = 0.999 * state["v"] + 0.001 * square
    u = state["m"] / (1 - 0.9**t) / ((state["v"] / (1 - 0.999**t)).sqrt() + EPS) + weight_decay * w
    return w - LR * u * (ratio(norm(w), norm(u)) if "LAMB" in name else 1)


def build(name, op, **options):
    return getattr(embedding, name)(
        op, LR, **options, **{} if name in ("SGD", "LARS") else {"eps": EPS}
    )


NAMES = ["SGD", "LARS", "Adagrad", "RowwiseAdagrad", "Adam", "LAMB"]
NAMES += ["PartialRowwiseAdam", "PartialRowwiseLAMB"]
VARIANTS = [
    *((name, {}) for name in NAMES),
    *((name, {"weight_decay": 0.1, "clip_value": 0.5}) for name in NAMES),
    ("RowwiseAdagrad", {"weight_decay": 0.1, "decoupled_weight_decay": True, "max_norm": 1.5}),
]


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
@effort(0.375)
@given(case=cases(dims=(1, 31, 300)))
def test_looked_up_rows_follow_the_formula_and_others_stay(kernels, name, options, case):
    op = case.operator(kernels=kernels)
    optimizer = build(name, op, **options)
    states = [defaultdict(float) for _ in case.tables]
    for step in (1, 2, 3):
        batch, dense = case.batch(), case.dense_weights(op)
        outputs = batch.run(op.per_feature)
        gradients = [case.normal(output.shape) for output in outputs]
        torch.autograd.backward(outputs, gradients)
        torch.autograd.backward(case.oracle(dense, batch), gradients)
        optimizer.step()
        batch.weights = None
        reads = torch.autograd.grad(sum(part.sum() for part in case.oracle(dense, batch)), dense)
        for table, w, read, state in zip(case.tables, dense, reads, states, strict=True):
            touched, before = read[:, :1] > 0, state.copy()
            new = formula(name, w.detach(), w.grad, state, step, **options)
            state.update({key: torch.where(touched, state[key], before[key]) for key in state})
            assert_close(op.weight(table.name), torch.where(touched, new, w), 2e-4)
            assert torch.equal(op.weight(table.name)[~touched[:, 0]].double(), w[~touched[:, 0]])


@pytest.mark.parametrize(
    ("name", "peer"),
    [("SGD", torch.optim.SGD), ("Adagrad", torch.optim.Adagrad), ("Adam", torch.optim.AdamW)],
)
def test_matches_torch_optim_when_every_row_is_read(kernels, name, peer):
    op = BatchedEmbedding([Table("t", 4, 20)], kernels=kernels)
    dense = op.weight("t").detach().clone().requires_grad_()
    ours = build(name, op, weight_decay=0.05)
    theirs = peer([dense], lr=LR, weight_decay=0.05, **{} if name == "SGD" else {"eps": EPS})
    for _ in range(10):
        dense.grad = torch.randn(4, 20)
        op(*bags([0], [1], [2], [3])).backward(dense.grad)
        ours.step()
        theirs.step()
    assert_close(op.weight("t"), dense)
    for key, value in theirs.state[dense].items():
        assert_close(torch.as_tensor(ours.state[op.weight("t")][key]).cpu(), value.cpu())


def test_a_table_shared_out_of_order_updates_a_row_once(kernels):
    op = BatchedEmbedding([Table("a", 1, 4), Table("b", 1, 4)], [0, 1, 0], kernels=kernels)
    op.weight("a").data.fill_(1)
    optimizer = embedding.RowwiseAdagrad(op, lr=0.1)
    op(*bags([0], [0], [0])).sum().backward()
    optimizer.step()
    assert op.weight("a")[0].tolist() == pytest.approx([0.9] * 4)


@pytest.mark.parametrize("name", NAMES)
def test_zero_rows_and_zero_gradients_give_no_nan(kernels, name):
    op = BatchedEmbedding([Table("t", 2, 5, init_scale=0)], kernels=kernels)
    optimizer = getattr(embedding, name)(op)
    op(*bags([0], [1])).backward(torch.tensor([[0.0], [1.0]]).expand(2, 5))
    optimizer.step()
    assert not op.weight("t")[0].any()
    assert (op.weight("t")[1] < 0).all()
