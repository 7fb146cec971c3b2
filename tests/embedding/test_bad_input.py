import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recloom.embedding import SGD, BatchedEmbedding, Table
from tests.embedding.cases import Batch, assert_close, bags, cases, effort


@pytest.fixture
def op(kernels):
    return BatchedEmbedding([Table("user", 10, 4), Table("item", 5, 4)], kernels=kernels)


@pytest.mark.parametrize("id", [5, -1, 2**32 + 2, 2**32 - 1, -(2**63)])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_a_bad_id_is_named(kernels, id, index_dtype):
    tables = [Table("user", 10, 4), Table("item", 5, 4)]
    op = BatchedEmbedding(tables, index_dtype=index_dtype, kernels=kernels)
    message = rf"indices\[3\] is {id}, in sample 1 of feature 1 \(table 'item'\).* 0 to 4"
    with pytest.raises(IndexError, match=message):
        op(*bags([9], [], [0], [4, id]))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 1, 2, 3, 4], r"offsets\[0\] is 1, at the start of sample 0 of feature 0"),
        ([0, 1, 3, 2, 4], r"offsets\[3\] is 2 after 3, at the end of sample 0 of feature 1 .*item"),
        ([0, 1, 2, 3, 3], r"offsets\[4\] is 3 .* number of ids, 4"),
        ([0, -1, 2, 3, 4], r"offsets\[1\] is -1"),
        ([0, 1, 2**32 + 2, 3, 4], r"offsets\[2\] is 4294967298"),
        ([0, 1, 2, 4], r"4 entries, but 2 features need 2 \* batch size \+ 1"),
        ([], "0 entries"),
    ],
)
def test_bad_offsets_are_named(op, offsets, message):
    op.bad_ids = "skip"
    with pytest.raises(ValueError, match=message):
        op(torch.arange(4), torch.tensor(offsets, dtype=torch.int64))


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.cpu_kernels
def test_falling_offsets_are_found_where_threads_meet(threads):
    torch.set_num_threads(threads)
    op, count = BatchedEmbedding([Table("t", 1, 1)]), 60_000
    for position in range(count // threads - 2, count // threads + 3):
        offsets = torch.arange(count)
        offsets[position] -= 2
        with pytest.raises(ValueError, match=rf"offsets\[{position}\]"):
            op(torch.zeros(count - 1, dtype=torch.int64), offsets)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [0, 1]}, "indices must be a tensor"),
        ({"indices": torch.zeros(2)}, "indices must be torch.int32 or torch.int64"),
        ({"indices": torch.zeros(1, 2).long()}, "flat"),
        ({"indices": torch.zeros(2, device="meta").long()}, "is on meta; move it to"),
        ({"per_sample_weights": torch.ones(3)}, "one float for each of the 2 ids"),
        ({"batch_sizes": [2]}, "each of the 2 features"),
        ({"batch_sizes": [3, -1]}, "0 or more"),
        ({"batch_sizes": [2, 2]}, "needs 5"),
    ],
)
def test_malformed_arguments(op, change, message):
    indices, offsets = bags([0], [1])
    change = {k: x.to(indices.device) if getattr(x, "is_cpu", 0) else x for k, x in change.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        op(**{"indices": indices, "offsets": offsets} | change)


@given(cases())
def test_skipped_ids_are_counted_and_as_good_as_absent(kernels, case):
    op, batch = case.operator(kernels=kernels, bad_ids="skip"), case.batch()
    dense, optimizer = case.dense_weights(op), SGD(op, lr=1)
    good = torch.tensor(case.rng.random(len(batch.indices)) < 0.7)
    batch.indices[~good] = torch.tensor(case.rng.choice([-1, 700], int((~good).sum()))).to(
        batch.indices
    )
    kept = torch.cat([torch.zeros(1).long(), good.cumsum(0)])[batch.offsets]
    weights = None if batch.weights is None else batch.weights.detach()[good]
    expected = case.oracle(dense, Batch(batch.indices[good], kept, weights, batch.sizes, True))

    outputs = batch.run(op.per_feature)
    assert op.skipped_ids == (~good).sum()
    bounds = batch.offsets[torch.tensor([0, *batch.sizes]).cumsum(0)]
    for feature, output in enumerate(outputs):
        if case.tables[case.table_map[feature]].pooling == "none":
            own = good[bounds[feature] : bounds[feature + 1]]
            assert not output[~own].any()
            output = output[own]
        assert_close(output, expected[feature])
    for side in (outputs, expected):
        sum(part.sum() for part in side).backward()
    optimizer.step()
    for table, weight in zip(case.tables, dense, strict=True):
        assert_close(op.weight(table.name), weight - weight.grad)


@effort(7.5)
@given(st.data())
def test_arbitrary_input_is_refused_or_right(data):
    number = st.integers(-1, 4) | st.sampled_from([2**31, 2**32, -(2**31), 2**63 - 1])
    indices = torch.tensor(data.draw(st.lists(number, max_size=4)), dtype=torch.int64)
    inner = data.draw(st.lists(number, max_size=3))
    offsets = torch.tensor([0, *inner, len(indices)])

    def outcome(kernels):
        torch.manual_seed(0)
        op = BatchedEmbedding([Table("a", 4, 3), Table("b", 2, 3, "none")], kernels=kernels)
        try:
            return pytest.approx(op(indices, offsets).tolist(), abs=1e-6)
        except (ValueError, IndexError) as error:
            return str(error)

    ours = outcome("auto")
    assert getattr(ours, "expected", ours) == outcome("reference")


@pytest.mark.parametrize(
    "replacement", [torch.zeros(2, 4), torch.zeros(4, 10).t(), torch.zeros(10, 4).double()]
)
def test_a_table_swapped_for_an_unfit_tensor_is_refused(op, replacement):
    op(*bags([9], [0]))
    op.weight("user").data = replacement.to(op.weight("user").device)
    with pytest.raises(ValueError, match=r"'user' must be a contiguous \[10, 4\]"):
        op(*bags([9], [0]))


def test_a_table_whose_memory_was_freed_is_refused(op):
    op(*bags([9], [0]))
    op.weight("user").untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'user' must be"):
        op(*bags([9], [0]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Table("a.b", 1, 1), "without a dot"),
        (lambda: Table("a", 0, 1), "rows must be a whole number"),
        (lambda: Table("a", 2**32, 1), "rows must be at most"),
        (lambda: Table("a", 1, 2.5), "dim must be a whole number"),
        (lambda: Table("a", 1, 1, "max"), "pooling must be one of"),
        (lambda: Table("a", 1, 1, dtype=torch.float64), "dtype must be one of"),
        (lambda: BatchedEmbedding([]), "non-empty"),
        (lambda: BatchedEmbedding([Table("a", 1, 1)] * 2), "Two tables are named 'a'"),
        (lambda: BatchedEmbedding([Table("training", 1, 1)]), "reserved"),
        (lambda: BatchedEmbedding([Table("a", 1, 1)], [0, 1]), r"feature_table_map\[1\] is 1"),
        (lambda: BatchedEmbedding([Table("a", 1, 1), Table("b", 1, 1)], [0]), "reads table 'b'"),
        (lambda: BatchedEmbedding([Table("a", 1, 1)], bad_ids="warn"), "bad_ids must be"),
        (lambda: BatchedEmbedding([Table("a", 1, 1)], offset_dtype=torch.int16), "offset_dtype"),
        (lambda: BatchedEmbedding([Table("a", 2**31 + 1, 1)], index_dtype=torch.int32), "reach"),
    ],
)
def test_bad_declarations(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
