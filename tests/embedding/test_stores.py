"""The contract that every kind of store keeps. A new kind adds a line to DECLARATIONS."""

import copy

import pytest
import torch

from recloom.embedding import Adam, BatchedEmbedding, PartialRowwiseAdam, Table
from recloom.embedding.internals import reset_rows, table_module
from recloom.embedding.store.base import Store
from recloom.embedding.store.file import FileStore
from recloom.embedding.store.memory import MemoryStore
from recloom.embedding.store.region import Region
from tests.embedding.cases import bags

pytestmark = pytest.mark.host_memory

# Initial values are drawn in blocks, and this shape has three. Each of SOME lies in another.
ROWS, DIM, SOME = 9000, 64, torch.tensor([8999, 0, 4096])
DECLARATIONS = {
    MemoryStore: lambda folder: {},
    FileStore: lambda folder: {"path": folder / "table"},
}


@pytest.fixture(params=DECLARATIONS, ids=lambda kind: kind.__name__)
def build(request, tmp_path):
    def operator(dtype=torch.float32, **options):
        table = Table("store", ROWS, DIM, dtype=dtype, **DECLARATIONS[request.param](tmp_path))
        op = BatchedEmbedding([table], **options)
        module = table_module(op, "store")
        assert type(module.store) is request.param
        return op, module.store, module.weight

    return operator


def step(op, optimizer, rows):
    op(*bags(rows)).sum().backward()
    optimizer.step()


def test_every_kind_is_tested():
    assert set(Store.__subclasses__()) == set(DECLARATIONS)


def test_initial_values_depend_only_on_the_seed(build):
    op, store, weight = build()
    assert torch.equal(weight, MemoryStore(Table("other", ROWS, DIM), store.seed).open())
    assert list(op.state_dict()) == ["store.weight"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_reaches_reads_and_lookups_of_those_rows_alone(build, dtype, kernels):
    op, store, weight = build(dtype, kernels=kernels)
    expected, values = weight.detach().clone(), torch.randn(3, DIM)
    expected[SOME] = values.to(dtype)
    store.update(weight, SOME, values)
    store.read(weight, SOME).zero_()  # which is a copy
    assert torch.equal(store.read(weight, torch.arange(ROWS)), expected)
    assert torch.equal(op(SOME, torch.arange(4)), expected[SOME].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reset_rows_get_their_initial_values_and_fresh_state(build, dtype):
    op, _, weight = build(dtype)
    optimizer, initial = PartialRowwiseAdam(op, lr=0.1), weight.detach().clone()
    reset_rows(op, "store", SOME)  # before there is any state
    step(op, optimizer, [*SOME.tolist(), 7])
    state = optimizer.state[weight]
    tensors = [weight.detach(), state["exp_avg"], state["exp_avg_sq"]]
    expected = [tensor.clone() for tensor in tensors]
    for tensor, fresh in zip(expected, (initial[SOME], 0, 0), strict=True):
        assert (tensor[SOME] != fresh).all()
        tensor[SOME] = fresh
    reset_rows(op, "store", torch.cat([SOME, SOME]).int())
    reset_rows(op, "store", SOME[:0])
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert state["step"] == 1


@pytest.mark.parametrize("row", [-1, ROWS])
def test_a_row_beyond_the_table_resets_nothing(build, row):
    op, store, weight = build()
    store.update(weight, SOME, torch.ones(3, DIM))
    with pytest.raises(IndexError, match="rows 0 to 8999"):
        reset_rows(op, "store", torch.tensor([0, row]))
    assert store.read(weight, SOME).eq(1).all()


@pytest.mark.parametrize("durable", [False, True])
def test_what_is_flushed_is_saved(build, durable):
    op, store, weight = build()
    step(op, Adam(op), [3])
    store.update(weight, SOME, torch.ones(3, DIM))
    store.flush(weight, durable=durable)
    assert torch.equal(op.state_dict()["store.weight"], store.read(weight, torch.arange(ROWS)))
    if store.table.path is not None:
        assert torch.equal(build()[2], weight)


def test_saving_flushes(build, monkeypatch):
    (op, store, _), flushed = build(), []
    monkeypatch.setattr(store, "flush", flushed.append)
    op.state_dict()
    assert len(flushed) == 1


def test_a_copy_is_independent_and_resets_alike(build):
    op, store, weight = build()
    initial = weight.detach().clone()
    store.update(weight, SOME, torch.ones(3, DIM))
    reset_rows(twin := copy.deepcopy(op), "store", SOME)
    assert torch.equal(twin.weight("store"), initial)
    assert store.read(weight, SOME).eq(1).all()


def test_a_shard_resets_to_its_part_of_the_whole_table():
    whole, region = Table("t", ROWS, DIM), Region(range(1, ROWS, 3), range(8, 24))
    store = MemoryStore(Table("t", *region.shape), 5, (whole, region))
    weight = torch.zeros(region.shape)
    store.reset_rows(weight, torch.arange(len(weight)))
    assert torch.equal(weight, MemoryStore(whole, 5).open()[1::3, 8:24])
