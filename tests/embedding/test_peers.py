"""Against FBGEMM and TorchRec themselves. These run once `make peers` has installed them."""

import copy

import pytest
import torch

from recloom import embedding
from recloom.embedding import EmbeddingCollection, Table
from tests.embedding.cases import Case, assert_close

pytestmark = pytest.mark.host_memory
torchrec = pytest.importorskip("torchrec")
training = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("SGD", "EXACT_SGD"),
        ("Adagrad", "EXACT_ADAGRAD"),
        ("RowwiseAdagrad", "EXACT_ROWWISE_ADAGRAD"),
    ],
)
def test_training_matches_fbgemm(pooling, name, kind):
    dims = [8, 8] if pooling == "none" else [8, 20]
    case = Case([Table(f"t{i}", 50, d, pooling) for i, d in enumerate(dims)], [0, 1, 1], [64] * 3)
    op = case.operator()
    optimizer = getattr(embedding, name)(op, lr=0.1)
    peer = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(50, dim, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU) for dim in dims],
        case.table_map,
        optimizer=training.OptimType[kind],
        learning_rate=0.1,
        pooling_mode=training.PoolingMode[pooling.upper()],
    )
    pairs = list(zip(op.parameters(), peer.split_embedding_weights(), strict=True))
    for ours, theirs in pairs:
        theirs.copy_(ours.detach())
    for _ in range(3):
        batch = case.batch()
        outputs = [module(batch.indices, batch.offsets) for module in (op, peer)]
        assert_close(*outputs)
        torch.autograd.backward(outputs, [case.normal(outputs[0].shape)] * 2)
        optimizer.step()
    for ours, theirs in pairs:
        assert_close(ours, theirs)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_rows_match_fbgemm(bits):
    op = embedding.BatchedEmbedding([Table("t", 200, 16, init_scale=1)])
    ours = embedding.quantize(op, bits).state_dict()["t.weight"]
    theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(op.weight("t").detach(), bits)
    # That function stores the scale and bias last; a code may differ where it is a near tie.
    assert torch.equal(ours[:, :4], theirs[:, -4:])
    assert (ours[:, 4:] != theirs[:, :-4]).float().mean() < 0.002


@pytest.mark.parametrize("weighted", [False, True])
def test_a_keyed_jagged_tensor_gives_what_torchrec_gives(weighted):
    configs = [
        torchrec.EmbeddingBagConfig(9, 4, "user", feature_names=["user"]),
        torchrec.EmbeddingBagConfig(9, 8, "item", feature_names=["item", "seen"]),
    ]
    peer = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    features = {"user": "user", "item": "item", "seen": "item"}
    ours = EmbeddingCollection.from_modules(peer.embedding_bags, features)
    batch = torchrec.KeyedJaggedTensor(
        ["seen", "user", "item"],
        torch.randint(9, (8,)),
        weights=torch.rand(8) if weighted else None,
        lengths=torch.tensor([3, 0, 1, 1, 2, 1], dtype=torch.int32),
    )
    assert_close(ours.pooled(batch), peer(batch).values())
    torch.testing.assert_close(ours(batch), peer(batch).to_dict())


def test_a_deduplicated_keyed_jagged_tensor_is_expanded():
    configs = [torchrec.EmbeddingBagConfig(9, 4, name, feature_names=[name]) for name in "ab"]
    peer = torchrec.EmbeddingBagCollection(configs)
    batch = torchrec.KeyedJaggedTensor(
        ["a", "b"],
        torch.tensor([1, 2, 3, 4]),
        lengths=torch.tensor([2, 1, 1]),
        stride_per_key_per_rank=[[1], [2]],
        inverse_indices=(["a", "b"], torch.tensor([[0, 0, 0], [1, 0, 1]])),
    )
    ours = EmbeddingCollection.from_modules(peer.embedding_bags)
    assert_close(ours.pooled(batch), peer(batch).values())


def jagged(keys, weighted=False):
    lengths = torch.randint(4, (len(keys) * 5,))
    ids = torch.randint(20, (int(lengths.sum()),))
    weights = torch.rand(len(ids)) if weighted else None
    return torchrec.KeyedJaggedTensor(list(keys), ids, weights, lengths)


def assert_trains_alike(before, run):
    after = embedding.replace_embeddings(copy.deepcopy(before))
    assert list(after.state_dict()) == list(before.state_dict())
    outputs = []
    for model, sparse in ((before, []), (after, [embedding.SGD(after, 0.1)])):
        optimizer = embedding.CombinedOptimizer(torch.optim.SGD(model.parameters(), 0.1), sparse)
        outputs.append(run(model))
        outputs[-1].sin().sum().backward()
        optimizer.step()
    assert_close(*outputs)
    torch.testing.assert_close(after.state_dict(), before.state_dict())


@pytest.mark.parametrize("keys", ["abc", "cxba"])
@pytest.mark.parametrize("crossed", [False, True])
def test_torchrecs_models_are_the_same_once_replaced(crossed, keys):
    from torchrec.models import dlrm

    pairs = ("s", ["a", "b"]), ("t", ["c"])
    configs = [torchrec.EmbeddingBagConfig(20, 4, name, feature_names=own) for name, own in pairs]
    layers = torchrec.EmbeddingBagCollection(configs), 3, [8, 4], [8, 1]
    model = dlrm.DLRM_DCN(*layers, 2, 2) if crossed else dlrm.DLRM(*layers)
    dense, batch = torch.randn(5, 3), jagged(keys)
    assert_trains_alike(model, lambda model: model(dense, batch))


def test_a_feature_that_reads_two_of_torchrecs_tables_keeps_its_names():
    pairs, batch = (("s", ["a", "b"]), ("t", ["a"])), jagged("ba", weighted=True)
    bags = [torchrec.EmbeddingBagConfig(20, 4, name, feature_names=own) for name, own in pairs]
    rows = [torchrec.EmbeddingConfig(20, 4, name, feature_names=own) for name, own in pairs]
    names = "a@t", "b", "a@s"
    assert_trains_alike(
        torchrec.EmbeddingBagCollection(bags, is_weighted=True),
        lambda model: torch.cat([model(batch)[name] for name in names]),
    )
    assert_trains_alike(
        torchrec.EmbeddingCollection(rows),
        lambda model: torch.cat([model(batch)[name].to_padded_dense(3) for name in names]),
    )


def test_position_weights_match_torchrecs():
    from torchrec.modules.feature_processor_ import PositionWeightedModule

    batch, peer = jagged("a"), PositionWeightedModule(3)
    own = EmbeddingCollection([Table("a", 20, 4)], position_weights={"a": 3})
    with torch.no_grad():
        own.position_weights["a"].copy_(peer.position_weight.normal_())
    given = batch.values(), batch.offsets(), peer(batch["a"]).weights()
    assert_close(own.pooled(batch), own.operator(*given))
