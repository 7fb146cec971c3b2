import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from recloom import train
from tests.train.jobs import fit, ranking_job, scripted


@pytest.mark.parametrize(("losses", "best"), [([1.0, 2, 3], 0), ([2.0, 1, 3, 4], 1)])
def test_the_starting_weights_are_the_first_candidate(tmp_path, capsys, losses, best):
    model, kept = nn.Linear(2, 1), train.BestWeights(tmp_path / "best")
    start = model.weight.detach().clone()
    hooks = [kept, train.EarlyStopping(), train.LogLines(), train.WeightAverage()]
    run = fit(hooks, scripted(losses), model=model, epochs=9, validate_first=True)
    assert (run.epoch, kept.state.epoch, kept.state.metrics) == (best + 2, best, {"loss": 1})
    assert torch.equal(load_file(tmp_path / "best")["weight"], start) == (best == 0)
    assert capsys.readouterr().err.startswith(f"Before training: valid loss {losses[0]:.4f} (")


def test_it_does_not_change_the_training(tmp_path):
    def weights(first):
        hooks = [train.Checkpoint(tmp_path / str(first)), train.ModelSummary()]
        trainer, batches, valid = ranking_job(hooks)
        return trainer.fit(batches, valid, epochs=2, validate_first=first).model.state_dict()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


def test_it_needs_validation_batches():
    with pytest.raises(ValueError, match="validate_first needs validation batches"):
        fit(valid=None, validate_first=True)
