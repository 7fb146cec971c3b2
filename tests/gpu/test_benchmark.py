import pytest
import torch

from benchmarks import gpu
from tests.gpu.plugin import HAS_GPU


@pytest.mark.own_device
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_the_benchmark_gives_every_cell(monkeypatch):
    monkeypatch.setattr(gpu, "BATCHES", 1)
    workload = gpu.case("single")[0].scaled(rows=1e-5, batch=1e-3)
    cells = gpu.measure(workload, torch.device("cuda" if HAS_GPU else "cpu"), 0, copy_bytes=4096)
    assert len(cells) == 9
    assert min(float(cells[0]), float(cells[3]), float(cells[4].split()[0])) > 0
