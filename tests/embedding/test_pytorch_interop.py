"""The operator and the collection as ordinary modules."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from recloom.embedding import SGD, BatchedEmbedding, EmbeddingCollection, SparseBatch, Table
from tests.embedding.cases import assert_close, bags


@pytest.fixture
def collection():
    tables = [Table("user", 10, 4), Table("item", 6, 2, "mean")]
    return EmbeddingCollection(tables, {"user": "user", "item": "item", "seen": "item"})


LISTS = {"seen": [[1, 2, 3], []], "other": [[99], [99]], "user": [[7], [9]], "item": [[0], [5]]}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_collection_finds_its_features_by_name(collection, dtype):
    batch = SparseBatch.from_lists(LISTS, index_dtype=dtype, offset_dtype=dtype)
    outputs, item = collection(batch), collection.weight("item")
    assert list(outputs) == ["user", "item", "seen"]
    assert_close(outputs["user"], collection.weight("user")[[7, 9]])
    assert_close(outputs["seen"], torch.stack([item[1:4].mean(0), torch.zeros(2)]))
    assert torch.equal(collection.pooled(batch), torch.cat(list(outputs.values()), dim=1))
    own = batch.select(collection.features)
    assert own.indices.dtype == own.offsets.dtype == dtype


def test_a_collection_takes_a_batch_size_per_feature(collection):
    batch = SparseBatch.from_lists(LISTS | {"user": [[7]]})
    assert [len(output) for output in collection(batch).values()] == [1, 2, 2]
    with pytest.raises(ValueError, match="one batch size"):
        collection.pooled(batch)


def test_a_collections_errors_name_the_feature(collection):
    with pytest.raises(IndexError, match=r"is 6, in sample 1 of feature 'seen' \(table 'item'\)"):
        collection(SparseBatch.from_lists(LISTS | {"seen": [[], [6]]}))
    with pytest.raises(KeyError, match=r"no feature 'user'. Did you mean 'users'"):
        collection(SparseBatch.from_lists({"users": [[1]]}))
    with pytest.raises(ValueError, match="Offsets must start at 0"):
        collection(
            SparseBatch(["seen", "item", "user"], torch.arange(3), torch.tensor([0, 1, 2, 9]))
        )


def test_narrowing_a_batch_is_checked():
    with pytest.raises(ValueError, match=r"indices\[1\] is 4294967298, which does not fit"):
        SparseBatch.from_lists({"a": [[1, 2**32 + 2]]}, index_dtype=torch.int32)
    with pytest.raises(TypeError, match=r"int32 or torch.int64"):
        SparseBatch.from_lists({"a": [[1.5]]})


def test_built_from_pytorch_modules():
    modules = {"type": nn.Embedding(5, 3), "items": nn.EmbeddingBag(5, 2).requires_grad_(False)}
    collection = EmbeddingCollection.from_modules(modules)
    outputs = collection(SparseBatch.from_lists({"type": [[4, 0]], "items": [[1, 2]]}))
    assert_close(outputs["type"], modules["type"](torch.tensor([4, 0])))
    assert_close(outputs["items"], modules["items"](torch.tensor([[1, 2]])))
    assert [weight.requires_grad for weight in collection.parameters()] == [True, False]
    assert collection.weight("type").data_ptr() != modules["type"].weight.data_ptr()


@pytest.mark.parametrize("option", [{"padding_idx": 0}, {"max_norm": 1.0}, {"mode": "max"}])
def test_modules_that_would_behave_differently_are_refused(option):
    with pytest.raises(ValueError, match=r"padding_idx|max_norm|'max'"):
        BatchedEmbedding.from_modules({"t": nn.EmbeddingBag(5, 2, **option)})


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_keys_are_those_of_a_module_dict(assign):
    modules = nn.ModuleDict({"user": nn.EmbeddingBag(5, 2), "item": nn.EmbeddingBag(3, 2)})
    op = BatchedEmbedding([Table("item", 3, 2), Table("user", 5, 2)])
    op(*bags([0], [0]))
    op.load_state_dict(modules.state_dict(), assign=assign)
    assert list(op.state_dict()) == ["item.weight", "user.weight"]
    assert torch.equal(op(*bags([], [4]))[0, 2:], modules["user"].weight[4])


def test_a_deep_copy_is_independent():
    op = BatchedEmbedding([Table("t", 3, 2, init_scale=0)])
    optimizer = SGD(op, lr=1)
    op(*bags([1])).sum().backward()
    twin = copy.deepcopy(op)
    optimizer.step()
    SGD(twin, lr=1).step()
    assert op(*bags([1])).tolist() == [[-1, -1]]
    assert twin(*bags([1])).tolist() == [[0, 0]]


@pytest.mark.host_memory
def test_to_converts_the_tables_and_the_output():
    op = BatchedEmbedding([Table("t", 3, 2, init_scale=0)])
    optimizer = SGD(op, lr=1)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        output = op.to("cpu", dtype)(*bags([1]))
        assert output.dtype == op.weight("t").dtype == dtype
        output.sum().backward()
        optimizer.step()
    assert op.weight("t")[1].tolist() == [-4, -4]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_lookups_without_gradients_need_no_optimizer(mode):
    op = BatchedEmbedding([Table("t", 3, 2)])
    with mode():
        output = op(*bags([1]))
    assert not output.requires_grad
    optimizer = SGD(op, lr=1)
    op(*bags([1]), torch.ones(1, requires_grad=True)).sum().backward()
    optimizer.step()
    assert_close(op.weight("t")[1], output[0] - 1)


@pytest.mark.host_memory
def test_built_on_the_meta_device():
    with torch.device("meta"):
        op = BatchedEmbedding([Table("t", 100, 4)])
    with pytest.raises(ValueError, match="to_empty"):
        op(*bags([1]))
    op.to_empty(device="cpu").get_submodule("t").reset_parameters()
    assert 0 < op(*bags([1])).abs().max() <= 0.1


def test_a_whole_step_can_be_compiled():
    op = BatchedEmbedding([Table("t", 9, 2, init_scale=0)])
    optimizer = SGD(op, lr=1)

    @torch.compile(backend="aot_eager")
    def step(indices, offsets):
        (op(indices, offsets) * 2).sum().backward()
        optimizer.step()

    for size in (4, 5, 6):
        step(torch.arange(size), torch.arange(size + 1))
    assert op.weight("t")[3:7, 0].tolist() == [-6, -4, -2, 0]


class Model(nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.collection, self.top = collection, nn.Linear(8, 1)

    def forward(self, batch):
        return (
            self.top(self.collection.pooled(batch).tanh()).sum()
            + self.collection(batch)["user"].sum()
        )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="aot_eager"),
        lambda model: lambda batch: checkpoint(model, batch, use_reentrant=False),
    ],
    ids=["compile", "checkpoint"],
)
def test_a_wrapped_model_trains_the_same(collection, wrap):
    eager = Model(collection)
    other = copy.deepcopy(eager)
    for model, run in ((eager, eager), (other, wrap(other))):
        optimizer = SGD(model, lr=0.5)
        for seen in ([1], [2, 3], [4, 4, 0]):
            run(SparseBatch.from_lists(LISTS | {"seen": [seen, []]})).backward()
            optimizer.step()
    torch.testing.assert_close(other.state_dict(), eager.state_dict())
