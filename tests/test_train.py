import copy
import math
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from recloom.train import Checkpoint, EarlyStopping, Hook, ProgressBar, StepResult, Trainer


def regression(model, x):
    return StepResult((model(x) - x.sum(1, keepdim=True)).square().mean(), rows=len(x))


def fit(hooks=(), step=regression, valid=True, epochs=2, model=None):
    model = model or nn.Linear(2, 1)
    trainer = Trainer(model, step, [torch.optim.SGD(model.parameters(), 0.1)], hooks=hooks)
    batches = [torch.eye(2), torch.ones(1, 2)]
    return trainer.fit(batches, batches if valid else None, epochs=epochs)


def scripted(losses):
    """A step whose validation loss is each of these in turn."""
    values = iter([loss for loss in losses for _ in range(2)])
    return lambda model, x: (
        regression(model, x) if model.training else StepResult(torch.tensor(next(values)))
    )


class Log(Hook):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda run: self.events.append(f"{name[3:]} {run.epoch} {run.phase} {run.step}")


def test_the_loop_is_a_plain_pytorch_loop():
    model = nn.Linear(2, 1)
    twin = copy.deepcopy(model)
    run = fit(model=model)
    optimizer, batches = torch.optim.SGD(twin.parameters(), 0.1), [torch.eye(2), torch.ones(1, 2)]
    for x in batches * 2:
        optimizer.zero_grad()
        regression(twin, x).loss.backward()
        optimizer.step()
    assert torch.equal(model.weight, twin.weight)
    assert run.metrics["loss"] == pytest.approx(regression(twin, torch.cat(batches)).loss.item())


def test_hooks_see_each_event_in_order():
    log = Log()
    run = fit([log], epochs=1)
    assert log.events == [
        "start 0 train 0",
        "phase_start 1 train 0", "step 1 train 1", "step 1 train 2", "phase_end 1 train 2",
        "phase_start 1 valid 2", "step 1 valid 2", "step 1 valid 2", "phase_end 1 valid 2",
        "end 1 valid 2",
    ]  # fmt: skip
    with pytest.raises(AttributeError):
        run.step = 0


def test_a_stop_ends_training_but_validation_is_whole():
    class Stop(Hook):
        def on_step(self, run):
            run.stop()

    run = fit([Stop()], epochs=5)
    assert (run.epoch, run.step, run.phase, run.batches_done) == (1, 1, "valid", 2)


def test_every_hook_hears_of_an_interrupt():
    class Faulty(Hook):
        def on_step(self, run):
            raise KeyboardInterrupt

        def on_exception(self, run):
            raise OSError(repr(sys.exception()))

    log = Log()
    with pytest.raises(KeyboardInterrupt, match=r"also failed.*KeyboardInterrupt"):
        fit([Faulty(), log])
    assert log.events[-1] == "exception 1 train 1"


def test_early_stopping_and_checkpoint_agree_on_the_best(tmp_path):
    class Remember(Hook):
        def on_phase_end(self, run):
            weights[run.epoch] = run.model.weight.detach().clone()

    weights, checkpoint = {}, Checkpoint(tmp_path / "best")
    step = scripted([3.0, 4.0, 2.0, math.nan, 2.0, 1.0])
    run = fit([Remember(), EarlyStopping(patience=2), checkpoint], step, epochs=6)
    assert (run.epoch, checkpoint.best_epoch, checkpoint.best_metrics) == (5, 3, {"loss": 2})
    assert torch.equal(load_file(tmp_path / "best")["weight"], weights[3])
    with pytest.raises(FileExistsError):
        fit([checkpoint])


def test_a_metric_can_be_maximised():
    assert fit([EarlyStopping(mode="max", patience=1)], scripted([1.0, 2, 1]), epochs=9).epoch == 3


def test_mistakes_that_would_go_unnoticed_are_errors():
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        fit([EarlyStopping("los")])
    with pytest.raises(ValueError, match="needs validation"):
        fit([EarlyStopping()], valid=False)
    with pytest.raises(ValueError, match="no train batches in epoch 2"):
        Trainer(nn.Linear(2, 1), regression, []).fit(iter([torch.eye(2)]), epochs=2)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_progress_bar_writes_to_standard_error(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    fit([ProgressBar()], scripted([0.5, 0.25]))
    out, err = capsys.readouterr()
    assert not out
    assert "valid loss 0.2500" in err
    assert ("Epoch 1 train" in err) == terminal
