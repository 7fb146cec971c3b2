import json
import math
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from recloom._io import safetensors_file
from recloom._torch import tensor_file
from recloom.train.storage import tree


def test_values_come_back_as_they_were():
    plain = {
        1: [None, True, 2**70, math.inf, 'é"\n', b"\xff", ["tensor", "x"]],
        "1": ({1, 2}, frozenset("a"), Counter({3: 4}), deque([1], 5), Path("a/b"), np.float32(0.1)),
        (0, "a"): {},
    }
    arrays = {1: torch.ones(2), "1": np.arange(3, dtype=np.uint32), "s": torch.eye(2).to_sparse()}
    tensors = {}
    text = json.dumps(tree.encode([plain, arrays], tensors))
    decoded = tree.decode(json.loads(text), tensors)
    assert repr(decoded[0]) == repr(plain)
    torch.testing.assert_close(decoded[1], arrays, rtol=0, atol=0)


def test_any_tensor_is_written_as_safetensors_would(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_BLOCK_BYTES", 16)
    grid = torch.randn(5, 7)
    tensors = {str(dtype): grid.abs().to(dtype) for dtype in tensor_file._DTYPES}
    tensors |= {
        "transposed": grid.T,
        "scalar": grid[1, 1],
        "strided": grid[:1, 0],
        "empty": grid[:0],
    }
    tensors |= {"expanded": grid[0, 0].expand(9), 'é"': torch.nn.Parameter(grid)}
    tensor_file.write(tmp_path / "t", tensors, {"note": "x"})
    for read in (load_file(tmp_path / "t"), tensor_file.read(tmp_path / "t")[0]):
        torch.testing.assert_close(read, tensors, rtol=0, atol=0)


def test_a_file_is_described_and_verified_without_its_tensors(tmp_path):
    path = tmp_path / "t"
    tensor_file.write(path, {"a": torch.ones(3).bfloat16(), "b": torch.ones(2, 5)}, {"note": "x"})
    header = safetensors_file.read_header(path)
    assert header.entries == {"b": ("F32", (2, 5), (0, 40)), "a": ("BF16", (3,), (40, 46))}
    assert header.metadata["note"] == "x"
    safetensors_file.verify(path)
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(safetensors_file.DamagedFileError, match="checksum"):
        safetensors_file.verify(path)


@pytest.mark.parametrize("content", [b"", b"my own notes", b"\2" + bytes(7) + b"[]"])
def test_another_kind_of_file_has_no_header(tmp_path, content):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(safetensors_file.DamagedFileError, match="no safetensors header"):
        safetensors_file.read_header(tmp_path / "t")
