import pytest
import torch

from recloom.embedding import EmbeddingCollection, SparseBatch, Table, quantize
from recloom.embedding.store.base import unallocated
from recloom.embedding.store.memory import MemoryStore


@pytest.mark.host_memory
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_tables_load_without_their_floats(bits, monkeypatch):
    tables = [Table("a", 30, 7), Table("b", 5, 4, "mean", dtype=torch.bfloat16)]
    batch = SparseBatch.from_lists({"a": [[3, 29]], "b": [[0, 4]]})
    saved = quantize(EmbeddingCollection(tables), bits)
    monkeypatch.setattr(MemoryStore, "_allocate", None)
    with unallocated():
        declared = EmbeddingCollection(tables)
    loaded = quantize(declared, bits)
    assert all(x.is_cpu and not x.any() for x in loaded.state_dict().values())
    loaded.load_state_dict(saved.state_dict())
    torch.testing.assert_close(loaded(batch), saved(batch), rtol=0, atol=0)
