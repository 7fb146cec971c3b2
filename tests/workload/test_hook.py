import pytest
import torch
from torch import nn

from recloom import train
from recloom.embedding import SGD
from recloom.workload import Workload
from tests.workload.traffic import joined, operator, record, single, zipf_ids

BATCHES = [joined([single(own)]) for own in zipf_ids(500, 1, (10, 64))]
VALID = [joined([([50], range(50))])]


class Fail(train.Hook):
    def on_step(self, run):
        if run.step == 14:
            raise KeyError


def fit(*hooks, model=None, resume=False):
    op = operator(500)
    model = model or op

    def step(_, batch):
        return train.StepResult(op(*batch).sum())

    trainer = train.Trainer(model, step, [SGD(op, 0.1)], hooks=hooks)
    return trainer.fit(BATCHES, VALID, epochs=2, resume=resume)


def test_only_training_is_recorded(tmp_path):
    run = fit(train.RecordWorkload(tmp_path / "w.json"))
    assert Workload.load(tmp_path / "w.json") == record(operator(500), (BATCHES * 2)[:16])
    assert not run.model._observers
    with pytest.raises(FileExistsError):
        fit(train.RecordWorkload(tmp_path / "w.json"))


def test_a_failed_run_writes_what_it_has_and_resumes_exactly(tmp_path):
    def hooks():
        recording = train.RecordWorkload(tmp_path / "w.json", start=1, interval=2, burst=1)
        return recording, train.Checkpoint(tmp_path / "checkpoints", every=3)

    with pytest.raises(KeyError):
        fit(*hooks(), Fail())
    assert Workload.load(tmp_path / "w.json").recloom.batches == 7
    fit(*hooks(), resume=True)
    assert Workload.load(tmp_path / "w.json") == record(operator(500), (BATCHES * 2)[1::2])


@pytest.mark.parametrize(
    ("name", "options", "model", "message"),
    [
        ("file/w.json", {}, None, "No workload will be recorded"),
        ("w.json", {"start": 99}, None, "was not written: No batch was recorded in 20 calls"),
        ("w.json", {}, nn.Identity(), "holds 0 embedding operators"),
    ],
)
def test_trouble_is_only_a_warning(tmp_path, name, options, model, message):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match=message):
        run = fit(train.RecordWorkload(tmp_path / name, **options), model=model)
    assert run.step == 20


def test_the_model_is_the_same_with_and_without_it(tmp_path):
    runs = fit(), fit(train.RecordWorkload(tmp_path / "w.json", interval=1))
    assert torch.equal(*(run.model.weight("t0") for run in runs))
