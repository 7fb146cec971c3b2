"""The sparse optimizers as `torch.optim.Optimizer`s."""

import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn

from recloom.embedding import SGD, Adam, BatchedEmbedding, RowwiseAdagrad, Table
from tests.embedding.cases import assert_close, bags


@pytest.fixture
def op(kernels):
    tables = [Table("a", 4, 3, init_scale=0), Table("b", 4, 3, "mean", init_scale=0)]
    return BatchedEmbedding(tables, kernels=kernels)


def backward(op, scale=1.0):
    (op(*bags([1], [2])).sum() * scale).backward()


def moved(op):
    """How far SGD has moved the two rows that `backward` reads."""
    return [-op.weight("a")[1, 0].item(), -op.weight("b")[2, 0].item()]


def test_backward_changes_nothing_and_a_step_uses_the_gradient_up(op):
    optimizer = SGD(op, lr=1)
    backward(op)
    assert moved(op) == [0, 0]
    assert op.weight("a").grad is None
    optimizer.step()
    optimizer.step()
    assert moved(op) == [1, 1]


def test_zero_grad_skips_a_bad_step(op):
    optimizer = SGD(op, lr=1)
    for owner in (optimizer, op):
        backward(op, float("nan"))
        owner.zero_grad()
    backward(op)
    optimizer.step()
    assert moved(op) == [1, 1]


@pytest.mark.parametrize("one_graph", [False, True])
def test_two_half_batches_equal_one_whole(kernels, one_graph):
    tables = [Table("a", 30, 10), Table("b", 9, 16, "mean")]
    whole = BatchedEmbedding(tables, [0, 1, 0], kernels=kernels)
    halves = copy.deepcopy(whole)
    optimizers = [Adam(whole), Adam(halves)]
    ids, gradient = torch.randint(9, (3, 40, 2)), torch.randn(40, 36)

    def loss(op, part):
        own = ids[:, part].flatten()
        return (op(own, torch.arange(0, len(own) + 1, 2)) * gradient[part]).sum()

    loss(whole, slice(40)).backward()
    losses = [loss(halves, slice(20)), loss(halves, slice(20, 40))]
    for value in [sum(losses)] if one_graph else losses:
        value.backward()
    for optimizer in optimizers:
        optimizer.step()
    for name in "ab":
        assert_close(halves.weight(name), whole.weight(name), 1e-6)
        assert_close(
            *(
                o.state[m.weight(name)]["exp_avg"]
                for o, m in zip(optimizers, (whole, halves), strict=True)
            )
        )


def test_weighted_and_plain_calls_accumulate_together(op):
    optimizer = SGD(op, lr=1)
    backward(op)
    op(*bags([1], [2, 3]), torch.tensor([2.0, 4.0, 1.0])).sum().backward()
    optimizer.step()
    assert moved(op) == [3, 3]


def test_schedulers_and_per_table_settings(op):
    optimizer = SGD(op, lr=1, per_table={"b": {"lr": 4}})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for _ in range(3):
        backward(op)
        optimizer.step()
        scheduler.step()
    assert moved(op) == [1.75, 7]


def test_two_optimizers_divide_the_tables_and_keep_their_own_pace(op):
    fast, slow = SGD(op, lr=1, tables=["a"]), SGD(op, lr=10, tables=["b"])
    for _ in range(2):
        backward(op)
        fast.step()
        fast.zero_grad()
    assert moved(op) == [2, 0]
    slow.step()
    assert moved(op) == [2, 20]


def test_closures_and_step_hooks(op):
    optimizer, seen = SGD(op, lr=1), []
    optimizer.register_step_post_hook(lambda *_: seen.append(moved(op)))
    assert optimizer.step(lambda: backward(op) or "loss") == "loss"
    assert seen == [[1, 1]]


def test_a_dense_optimizer_may_hold_the_tables_too(op):
    model = nn.ModuleList([op, nn.Linear(6, 1)])
    dense, sparse = torch.optim.AdamW(model.parameters()), SGD(model, lr=1)
    backward(op)
    dense.step()
    dense.zero_grad()
    sparse.step()
    assert moved(op) == [1, 1]
    assert op.weight("a") not in dense.state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["state_dict", "deepcopy"])
def test_training_resumes_with_the_same_bits(kernels, dtype, how):
    op = BatchedEmbedding([Table("a", 4, 9, dtype=dtype), Table("b", 4, 3)], kernels=kernels)
    optimizer = Adam(op, lr=0.01, seed=5)
    backward(op, 0.37)
    optimizer.step()
    if how == "deepcopy":
        twin, twin_optimizer = copy.deepcopy((op, optimizer))
    else:
        twin = copy.deepcopy(op)
        twin_optimizer = Adam(twin, lr=9, seed=6)
        twin_optimizer.load_state_dict(optimizer.state_dict())
    for module, own in ((op, optimizer), (twin, twin_optimizer)):
        for scale in (1.3, -0.2):
            backward(module, scale)
            own.step()
    assert torch.equal(twin.weight("a"), op.weight("a"))
    torch.testing.assert_close(
        twin_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


def test_state_of_another_kind_is_refused(op):
    other = Adam(op)
    backward(op)
    other.step()
    with pytest.raises(ValueError, match="must come from a RowwiseAdagrad"):
        RowwiseAdagrad(op).load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="table groups"):
        Adam(op, tables=["a"]).load_state_dict(other.state_dict())


def test_edits_to_the_state_take_effect_or_are_refused(op):
    optimizer = RowwiseAdagrad(op, lr=1)
    for _ in range(2):
        optimizer.state.clear()
        backward(op)
        optimizer.step()
    assert moved(op) == pytest.approx([2, 2])
    optimizer.state[op.weight("a")]["sum"] = torch.zeros(1)
    backward(op)
    with pytest.raises(ValueError, match=r"'sum' of table 'a' must be .* \[4\]"):
        optimizer.step()


def test_forgetting_the_optimizer_is_an_error(op):
    with pytest.raises(RuntimeError, match="'a' got a gradient, but no sparse optimizer"):
        backward(op)
    SGD(op)
    gc.collect()
    optimizer = SGD(op, lr=1, tables=["a"])
    with pytest.raises(RuntimeError, match="'b' got a gradient"):
        backward(op)
    op.weight("b").requires_grad_(False)
    backward(op)
    optimizer.step()
    assert moved(op) == [1, 0]


@pytest.mark.parametrize("zero_grad", [False, True])
@pytest.mark.filterwarnings("error")
def test_forgetting_to_step_is_a_warning(op, zero_grad):
    stepped, forgotten = SGD(op, tables=["a"]), SGD(op, tables=["b"])
    sum(op(*bags([1], [2])).sum() for _ in range(120)).backward()
    for _ in range(98):
        backward(op)
        stepped.step()
        if zero_grad:
            forgotten.zero_grad()
    with pytest.warns(UserWarning, match="'b' has had 100 backward passes and no update"):
        backward(op)


@pytest.mark.host_memory
def test_input_buffers_may_be_reused_at_once(op):
    optimizer = SGD(op, lr=1)
    inputs = [*bags([1], [2]), torch.ones(2)]
    output = op(*inputs)
    for tensor in inputs:
        tensor.numpy()[:] = 10**6
    shared = np.ones((1, 6), np.float32)
    output.backward(torch.from_numpy(shared))
    shared[:] = 7
    optimizer.step()
    assert moved(op) == [1, 1]


@pytest.mark.parametrize(
    "refill", [torch.Tensor.zero_, lambda g: g.data.zero_(), lambda g: g.numpy().fill(0)]
)
@pytest.mark.host_memory
def test_a_gradient_changed_before_the_step_is_refused(op, refill):
    optimizer, gradient = SGD(op, lr=1), torch.ones(1, 6)
    op(*bags([1], [2])).backward(gradient)
    refill(gradient)
    with pytest.raises(RuntimeError, match="changed in place between backward and step"):
        optimizer.step()
    assert moved(op) == [0, 0]


def test_asking_only_for_the_weights_gradient_leaves_the_tables_alone(op):
    optimizer, weights = SGD(op, lr=1), torch.ones(2, requires_grad=True)
    torch.autograd.grad(op(*bags([1], [2]), weights).sum(), weights)
    optimizer.step()
    assert moved(op) == [0, 0]


@pytest.mark.parametrize("change", ["step", "share_memory"])
@pytest.mark.host_memory
def test_weights_get_no_gradient_from_tables_that_have_since_changed(op, change):
    optimizer = SGD(op)
    stale = op(*bags([1], [2]), torch.ones(2, requires_grad=True))
    backward(op)
    optimizer.step() if change == "step" else op.share_memory()
    with pytest.raises(RuntimeError, match="changed or moved between this lookup and its backward"):
        stale.sum().backward()


@pytest.mark.parametrize("lookup_first", [False, True])
def test_a_gradient_that_a_dense_parameter_shares_is_copied(op, lookup_first):
    optimizer, bias = SGD(op, lr=1), nn.Parameter(torch.zeros(6))
    for _ in range(2):
        early = bias.view(1, 6)
        output = op(*bags([1], [2]))
        (
            (output + (bias.view(1, 6) if lookup_first else early)) * torch.ones(1, 6)
        ).sum().backward()
    nn.utils.clip_grad_norm_([bias], 1e-3)
    optimizer.step()
    assert moved(op) == [2, 2]


def test_a_gradient_that_nobody_shares_is_not_copied(op):
    optimizer, seen = SGD(op), []
    output = op(*bags([1], [2]))
    output.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    output.view(2, 3).tanh().sum().backward()
    [([gradient], _)] = op._pending.waiting_for(frozenset({0, 1}))
    assert [gradient.values.data_ptr()] == seen
    optimizer.step()


def test_saved_tensor_hooks_cannot_reach_what_the_kernels_trust(op):
    optimizer = SGD(op, lr=1)
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
        output = op(*bags([1], [2]), torch.ones(2, requires_grad=True))
    output.sum().backward(retain_graph=True)
    output.sum().backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        output.sum().backward()
    optimizer.step()
    assert moved(op) == [2, 2]


def test_gradients_that_no_step_would_apply_are_reported(op):
    optimizer = SGD(op)
    stand_in = {"a.weight": torch.zeros(4, 3, requires_grad=True)}
    with pytest.raises(RuntimeError, match="'a' got a gradient, but no sparse optimizer"):
        torch.func.functional_call(op, stand_in, bags([1], [2])).sum().backward()
    (op(*bags([1], [2])).sum() + op.weight("a").sum()).backward()
    with pytest.warns(UserWarning, match=r"has a dense .grad"):
        optimizer.step()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda op: SGD(op.parameters()), "pass `model` in place of"),
        (lambda op: SGD(nn.Linear(1, 1)), "holds no BatchedEmbedding"),
        (lambda op: SGD(op, lr=-1), "lr must be"),
        (lambda op: Adam(op, betas=(0.9, 1)), "betas must be"),
        (lambda op: Adam(op, eps=0), "eps must be"),
        (lambda op: SGD(op, tables=["c"]), "unknown name, 'c'"),
        (lambda op: Adam(op, per_table={"a": {"beta": 1}}), "Did you mean 'betas'"),
        (lambda op: SGD(op).add_param_group({"params": [torch.zeros(1)]}), "tables are fixed"),
    ],
)
def test_bad_arguments(op, build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(op)
