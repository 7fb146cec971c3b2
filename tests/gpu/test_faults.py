"""Errors that come late, the updates that they withhold, and steps that never wait."""

import contextlib
import copy

import pytest
import torch
from hypothesis import given
from torch.overrides import TorchFunctionMode

from recloom.embedding import SGD, Adam, BatchedEmbedding, Table
from recloom.embedding.kernels.gpu import backend, launching, update_launch
from recloom.workload import WorkloadRecorder
from tests.embedding.cases import Case, bags, cases
from tests.gpu.plugin import HAS_GPU

BAD = r"indices\[1\] is 5, in sample 0 of feature 1 \(table 'item'\)"


@pytest.fixture
def op():
    return BatchedEmbedding([Table("user", 10, 4), Table("item", 5, 4, "mean")])


@pytest.fixture
def unheard(op, monkeypatch):
    """As when the host is far ahead of the device."""
    monkeypatch.setattr(op._fault_log, "poll", lambda: None)


def step(op, optimizer, item):
    op(*bags([1], [item])).sum().backward()
    optimizer.step()


def test_a_bad_id_is_masked_and_raised_once_even_if_its_buffer_is_refilled(op):
    indices, offsets = bags([1], [5])
    output = op(indices, offsets)
    indices.zero_()
    assert torch.equal(output[0, :4], op.weight("user")[1])
    assert not output[0, 4:].any()
    with pytest.raises(IndexError, match=BAD):
        op.synchronize()
    op.synchronize()


@pytest.mark.parametrize(
    "action",
    [
        lambda op, optimizer: op(*bags([1], [1])),
        lambda op, optimizer: op.state_dict(),
        lambda op, optimizer: optimizer.state_dict(),
        lambda op, optimizer: op.skipped_ids,
        lambda op, optimizer: op.to("cpu"),
        lambda op, optimizer: copy.deepcopy(op),
    ],
)
def test_what_raises_a_waiting_error(op, action):
    optimizer = SGD(op)
    op(*bags([1], [5])).tolist()  # waits for the device
    with pytest.raises(IndexError, match=BAD):
        action(op, optimizer)


@pytest.mark.usefixtures("unheard")
def test_training_goes_on_as_if_the_steps_since_a_fault_had_not_been(op):
    twin = copy.deepcopy(op)
    ours, theirs = Adam(op), Adam(twin)
    for item in (0, 5, 1, 7):
        step(op, ours, item)
    with pytest.raises(IndexError, match=BAD):
        op.synchronize()
    step(op, ours, 2)
    for item in (0, 2):
        step(twin, theirs, item)
    torch.testing.assert_close(op.state_dict(), twin.state_dict(), rtol=0, atol=0)
    states = [optimizer.state_dict()["state"] for optimizer in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("offsets", [[0, 1, 2], [0, 9, 2], [2, -(2**40), 2**40]])
@pytest.mark.parametrize("raised_first", [False, True])
def test_a_refused_call_updates_nothing(op, offsets, raised_first):
    before, optimizer = copy.deepcopy(op.state_dict()), SGD(op)
    op(torch.tensor([9, 9]), torch.tensor(offsets)).sum().backward()
    if not raised_first:
        optimizer.step()
    with pytest.raises((IndexError, ValueError), match=r"(indices|offsets)\[\d\] is"):
        op.synchronize()
    optimizer.step()
    torch.testing.assert_close(op.state_dict(), before, rtol=0, atol=0)


@given(cases(dims=(3,)))
def test_the_error_is_the_cpus(case):
    case.sizes, case.longest = [size + 3 for size in case.sizes], 6
    batch, messages = case.batch(), []
    target = batch.indices if case.seed % 2 and len(batch.indices) else batch.offsets
    target[case.rng.integers(len(target), size=2).tolist()] = -3
    for kernels in ("auto", "reference"):
        op = case.operator(kernels=kernels)
        with pytest.raises((IndexError, ValueError)) as error:
            (batch.run(op), op.synchronize())
        messages.append(repr(error.value))
    assert messages[0] == messages[1]


def test_a_recording_leaves_skipped_ids_out(op):
    op.bad_ids = "skip"
    with WorkloadRecorder(op) as recorder:
        op(*bags([1, 2], [5, 0, 6]))
    assert list(recorder.workload().pooling_params.Ls) == [2, 1]
    assert op.skipped_ids == 2


class NoReads(TorchFunctionMode):
    """Refuses what would make the host wait, if the tensors were on a GPU."""

    READS = frozenset(
        {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "bincount", "masked_select"}
        | {"__bool__", "__int__", "__float__", "__index__", "__array__"}
    )

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert function.__name__ not in self.READS, f"{function.__name__} waits for the device"
        return function(*arguments, **keywords or {})


@contextlib.contextmanager
def no_waiting(monkeypatch):
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return

    def launch(*arguments, **options):
        with torch._C.DisableTorchFunction():
            launching.launch(*arguments, **options)

    for module in (backend, update_launch):
        monkeypatch.setattr(module, "launch", launch)
    with NoReads():
        yield


@pytest.mark.parametrize(
    ("poolings", "sizes"),
    [(["sum", "mean"], [9, 9]), (["sum", "mean"], [9, 4]), (["none", "none"], [9, 4])],
)
def test_a_step_does_not_wait(monkeypatch, poolings, sizes):
    tables = [Table(f"t{i}", 9, 8, p, dtype=torch.bfloat16) for i, p in enumerate(poolings)]
    case = Case(tables, [0, 1], sizes, weighted=True)
    op, batch = case.operator(), case.batch()
    before, optimizer = op.weight("t0").clone(), Adam(op, lr=0.1)
    batch.run(op)  # makes the fault log
    with no_waiting(monkeypatch):
        batch.run(op).sum().backward()
        optimizer.scale_grad(0.5)
        optimizer.scale_grad(1 / optimizer.grad_norm())
        optimizer.step()
    assert not torch.equal(op.weight("t0"), before)
    with pytest.raises((AssertionError, RuntimeError), match=r"waits|synchroniz"):  # noqa: SIM117
        with no_waiting(monkeypatch):
            before.sum().item()
