"""Hot rows, sort keys and the number of launches, at the tile sizes that a GPU gets."""

from collections import Counter

import numpy as np
import pytest
import torch

from recloom.embedding import SGD, BatchedEmbedding, RowwiseAdagrad, Table
from recloom.embedding.kernels.gpu import backend, launching, update_launch
from tests.embedding.cases import Case, assert_close, bags


@pytest.fixture
def launches(monkeypatch):
    seen = []

    def launch(kernel, grid, *arguments, **options):
        seen.append((kernel.__name__, arguments))
        launching.launch(kernel, grid, *arguments, **options)

    for module in (backend, update_launch):
        monkeypatch.setattr(module, "launch", launch)
    return seen


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "repeats",
    [[1], [32], [31, 33, 64, 1], [1024, 1024], [5, 1023, 2, 2100, 62], [1056, 3000]],
    ids=str,
)
def test_every_lookup_of_a_hot_row_counts_once(repeats, weighted):
    """Small whole numbers add exactly, in any order."""
    rng, count = np.random.default_rng(0), sum(repeats)
    tables = [Table("a", 6, 3, init_scale=0), Table("b", 6, 8, init_scale=0)]
    op = BatchedEmbedding(tables)
    optimizer = SGD(op, lr=1)
    ids = torch.tensor(rng.permutation(np.repeat(np.arange(len(repeats)), repeats)))
    gradient = torch.tensor(rng.integers(1, 9, (count, 11)), dtype=torch.float32)
    weights = torch.tensor(rng.integers(1, 4, (2, count)) ** weighted, dtype=torch.float32)
    inputs = ids.repeat(2), torch.arange(2 * count + 1), weights.flatten() if weighted else None
    op(*inputs).backward(gradient)
    optimizer.step()
    for table, part, scale in zip(tables, gradient.split([3, 8], 1), weights, strict=True):
        expected = torch.zeros(6, table.dim).index_add_(0, ids, part * scale[:, None])
        assert torch.equal(op.weight(table.name), -expected)


def train(**options):
    tables = [Table("a", 900, 64), Table("b", 3, 40, "mean"), Table("c", 70, 200, "none")]
    case = Case(tables, [0, 1, 0, 2], [70, 70, 40, 5], weighted=True)
    op, batch = case.operator(**options), case.batch()
    optimizer, output = RowwiseAdagrad(op, lr=0.1), batch.run(op)
    output.backward(case.normal(output.shape))
    optimizer.step()
    return [output, batch.weights.grad, *op.parameters()]


def test_results_repeat_with_keys_of_either_width_and_match_the_reference(launches, monkeypatch):
    first = train()
    monkeypatch.setattr(update_launch, "NARROW_KEYS", 972)
    assert all(map(torch.equal, train(), first))
    keys = [arguments[1].dtype for name, arguments in launches if name == "apply"]
    assert keys == [torch.int32] * 2 + [torch.int64] * 2
    for ours, plain in zip(first, train(kernels="reference"), strict=True):
        assert_close(ours, plain)


def test_one_launch_looks_up_a_dim_class_whatever_its_tables_are(launches):
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 4
    tables = [Table(f"t{i}", 5, 17 + i, dtype=dtype) for i, dtype in enumerate(dtypes)]
    op = BatchedEmbedding([*tables, Table("narrow", 5, 16, "mean")])
    output = op(*bags(*[[2]] * 13))
    assert torch.equal(output[0], torch.cat([weight[2].float() for weight in op.parameters()]))
    assert Counter(name for name, _ in launches) == {"check": 1, "note": 1, "walk": 2}


def test_a_table_and_a_gradient_at_odd_addresses():
    op = BatchedEmbedding([Table("t", 4, 16)])
    op.weight("t").data = torch.zeros(65)[1:].view(4, 16)
    optimizer, gradient = SGD(op, lr=1), torch.randn(17)[1:].view(1, 16)
    op(*bags([3])).backward(gradient)
    optimizer.step()
    assert torch.equal(op(*bags([3])), -gradient)
    assert launching.alignment([16], [op.weight("t")]) == 1


def test_a_row_too_wide_for_a_program_is_refused():
    with pytest.raises(ValueError, match="'t' has dim 16,385, and a GPU takes at most"):
        BatchedEmbedding([Table("t", 1, 16385)])(*bags([0]))


def test_the_probe_passes_where_the_kernels_work(monkeypatch):
    from recloom.embedding.kernels.gpu import probe

    monkeypatch.setattr(torch, "zeros", lambda *_, **options: flag)
    flag = torch.tensor([0], dtype=torch.int32)
    probe.probe(flag.device)
    assert flag.item() == 1
