from pathlib import Path

import pytest

from recloom.embedding import BatchedEmbedding, Table
from recloom.embedding.kernels.cpu import drivers


@pytest.mark.cpu_kernels
def test_a_tables_file_is_not_mapped_while_it_is_renamed(tmp_path, monkeypatch):
    def rename(path, target, replace=Path.replace):
        mapped.append(str(path) in Path("/proc/self/maps").read_text())
        return replace(path, target)

    mapped = []
    monkeypatch.setattr(Path, "replace", rename)
    BatchedEmbedding([Table("item", 100, 8, path=tmp_path / "item.table")])
    assert mapped == [False]


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", ["rules.py", "layout.py", "intrinsics.py", "pairs.py"])
def test_the_compiled_drivers_key_follows_their_sources(monkeypatch, name):
    def read(path, read_bytes=Path.read_bytes):
        return read_bytes(path) + b"#" * (path.name == name)

    before = drivers._source_digest()
    monkeypatch.setattr(Path, "read_bytes", read)
    assert drivers._source_digest.__wrapped__() != before
