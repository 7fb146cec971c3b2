"""Tables in files, and tables too large for 32-bit arithmetic."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from recloom.embedding import SGD, Adam, BatchedEmbedding, RowwiseAdagrad, Table
from tests.embedding.cases import bags

pytestmark = pytest.mark.host_memory


def train(table, build=Adam):
    torch.manual_seed(0)
    op = BatchedEmbedding([table])
    optimizer = build(op, seed=0)
    op(*bags([1, 2], [2])).square().sum().backward()
    optimizer.step()
    return op


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_trains_like_memory_and_opens_again(tmp_path, dtype):
    table = Table("t", 5, 7, dtype=dtype, path=tmp_path / "t.safetensors")
    expected = train(Table("t", 5, 7, dtype=dtype)).weight("t")
    assert torch.equal(train(table).weight("t"), expected)
    assert torch.equal(BatchedEmbedding([table]).weight("t"), expected)
    assert torch.equal(load_file(table.path)["weight"], expected)
    assert list(tmp_path.iterdir()) == [table.path]


def test_large_tables_and_outputs_are_ordinary_tensors():
    op = BatchedEmbedding([Table("t", 70_000, 128, "none", init_scale=0)])
    optimizer = SGD(op, lr=1)
    op(torch.arange(70_000), torch.tensor([0, 70_000])).mul_(3).sum().backward()
    optimizer.step()
    assert copy.deepcopy(op).weight("t").eq(-3).all()
    assert op.share_memory()(*bags([5])).eq(-3).all()


@pytest.mark.cpu_kernels
def test_a_large_outputs_memory_is_used_again_only_when_nothing_sees_it():
    op = BatchedEmbedding([Table("t", 3, 1024)]).requires_grad_(False)

    def look_up(row):
        return op(torch.full((999,), row), torch.arange(1000))

    views = [look_up(0)[5], look_up(1).numpy()[5]]
    storage = look_up(2).untyped_storage()
    assert len({look_up(0).data_ptr() for _ in range(5)} | {storage.data_ptr()}) == 2
    views.append(torch.empty(0).set_(storage)[:1024])
    assert [view.tolist() for view in views] == op.weight("t").tolist()


def test_loading_writes_to_the_file_and_a_copy_does_not(tmp_path):
    table = Table("t", 5, 7, path=tmp_path / "t")
    op = BatchedEmbedding([table])
    op.load_state_dict({"t.weight": torch.ones(5, 7)})
    copy.deepcopy(op).half().weight("t").data.zero_()
    assert BatchedEmbedding([table]).weight("t").eq(1).all()
    with pytest.raises(ValueError, match="part it from that file"):
        op.half()
    op.load_state_dict({"t.weight": torch.ones(5, 7)}, assign=True)
    with pytest.raises(ValueError, match="parted from its file"):
        op(*bags([1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"my notes", "not a Recloom table file"),
        (lambda data: b"", "not a Recloom table file"),
        (lambda data: data[:-4], "not the size"),
        (lambda data: data.replace(b"[5, 7]", b"[7, 5]"), r"holds \[7, 5\] F32"),
        (lambda data: data.replace(b'_table": "1"', b'_table": "2"'), "format 2. Upgrade"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, damage, message):
    table = Table("t", 5, 7, path=tmp_path / "t")
    BatchedEmbedding([table])
    content = damage(table.path.read_bytes())
    table.path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        BatchedEmbedding([table])
    assert table.path.read_bytes() == content


def test_a_table_too_large_for_the_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.posix_fallocate", full, raising=False)
    with pytest.raises(OSError, match=r"Cannot reserve .* for the table in"):
        BatchedEmbedding([Table("t", 5, 7, path=tmp_path / "t")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rows", "dim", "dtype", "build"),
    [(2**25 + 8, 64, torch.int32, RowwiseAdagrad), (2**31 + 8, 1, torch.int64, SGD)],
)
def test_more_than_two_billion_elements(tmp_path, rows, dim, dtype, build):
    if shutil.disk_usage(tmp_path).free < 6 << 30:
        pytest.skip("needs 6 GiB of free disk")
    table = Table("t", rows, dim, dtype=torch.bfloat16, init_scale=0, path=tmp_path / "t")
    op = BatchedEmbedding([table], index_dtype=dtype)
    table.path.unlink()
    optimizer = build(op, lr=1, stochastic_rounding=False)
    op(*bags([rows - 1, 3], [rows - 2, rows - 1], dtype=dtype)).sum().backward()
    optimizer.step()
    result = op(*bags([rows - 1], [rows - 2], [3], [7], dtype=dtype))
    assert result[:, -1].tolist() == [-2 if build is SGD else -1, -1, -1, 0]
