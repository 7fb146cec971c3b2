"""The loop and the command on the GPU kernels."""

import json

import pyarrow.csv
import pytest
import torch
from torch import nn

from recloom.embedding import SGD, EmbeddingCollection, SparseBatch, Table, kernels
from recloom.train import Checkpoint, Hook, NonFiniteGuard, Trainer
from tests.gpu.plugin import HAS_GPU
from tests.gpu.test_faults import no_waiting

pytestmark = pytest.mark.own_device
DEVICE = "cuda" if HAS_GPU else "cpu"


def batch(id=1, scale=1.0):
    return {"ids": SparseBatch.from_lists({"t": [[id], [2]]}), "scale": torch.tensor(scale)}


def trainer(*hooks, fused=True, **options):
    torch.manual_seed(0)
    model = nn.ModuleList([EmbeddingCollection([Table("t", 5, 4)]), nn.Linear(4, 1)]).to(DEVICE)

    def step(model, batch):
        return model[1](model[0].pooled(batch["ids"])).square().mean() * batch["scale"]

    optimizers = [torch.optim.Adam(model[1].parameters(), fused=fused), SGD(model, lr=0.1)]
    hooks = [NonFiniteGuard(), *hooks]
    return model, Trainer(model, step, optimizers, hooks=hooks, device=DEVICE, **options)


@pytest.mark.parametrize("heard", [False, True])
@pytest.mark.parametrize("fused", [True, False] if HAS_GPU else [True])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (batch(id=5), IndexError, r"indices\[0\] is 5"),
        (batch(scale=torch.nan), FloatingPointError, r"at step 3 \(epoch 1, batch 3\)"),
    ],
    ids=["id", "nan"],
)
def test_a_bad_step_reaches_no_weight_and_no_checkpoint(
    tmp_path, monkeypatch, bad, error, message, fused, heard
):
    if not heard:
        monkeypatch.setattr("recloom._torch.host_buffer.HostBuffer.news", lambda self: False)
    expected, good = trainer(fused=fused)
    good.fit([batch(), batch()])
    model, failing = trainer(Checkpoint(tmp_path, every=2), fused=fused)
    with pytest.raises(error, match=message):
        failing.fit([batch(), batch(), bad, batch(), batch()])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    sparse = failing._setup.optimizers[1]
    assert [state["step"] for state in sparse.state.values()] == [2]
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000002.safetensors"]


def test_a_bad_id_in_validation_is_raised():
    with pytest.raises(IndexError, match=r"indices\[0\] is 7"):
        trainer()[1].fit([batch()], [batch(id=7)])


def test_the_guard_does_not_wait(monkeypatch):
    class Strict(Hook):
        """Covers the guard, clipping and the optimizers. On a CPU, the loop reads the loss."""

        def on_backward(self, run):
            self.mode = no_waiting(monkeypatch)
            if run.step:
                self.mode.__enter__()

        def on_step(self, run):
            if run.step > 1:
                self.mode.__exit__(None, None, None)

    assert trainer(Strict(), clip_norm=0.1 if HAS_GPU else None)[1].fit([batch()] * 3).step == 3


def test_a_job_learns_what_it_does_on_the_cpu_and_resumes_there(
    recloom, log, tmp_path, monkeypatch
):
    from recloom.embedding.kernels.cpu import backend

    data = tmp_path / "log.csv"
    pyarrow.csv.write_csv(log[:300], data)
    common = [data, "--label", "click", "--batch-size", 90, "--set", "model.dropout=0"]
    recloom("train", *common, "--epochs", 1, "--device", DEVICE, "--out", tmp_path / "gpu")
    monkeypatch.setattr(kernels, "_tuned", lambda device: backend)
    recloom("train", "--resume", "--epochs", 2, "--device", "cpu", "--out", tmp_path / "gpu")
    recloom("train", *common, "--epochs", 2, "--device", "cpu", "--out", tmp_path / "cpu")
    ours, theirs = (
        json.loads(recloom("evaluate", tmp_path / name, data, "--json").out)
        for name in ("gpu", "cpu")
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
