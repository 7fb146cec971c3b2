import copy
import json
import math
import sys
import time

import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from recloom import train
from recloom.embedding import SGD, BatchedEmbedding, Table
from recloom.train import BestWeights, Checkpoint, EarlyStopping, Trainer
from recloom.train.finite import all_finite
from tests.train.jobs import BATCHES, fit, on, ranking_job, regression, scripted


def test_early_stopping_and_best_weights_agree_on_the_best(tmp_path):
    weights, best = {}, BestWeights(tmp_path / "best")
    remember = on(
        phase_end=lambda run: weights.update({run.epoch: run.model.weight.detach().clone()})
    )
    step = scripted([3.0, 4.0, 2.0, math.nan, 2.0, 1.0])
    run = fit([remember, EarlyStopping(patience=2), best], step, epochs=6)
    assert (run.epoch, best.state.epoch, best.state.metrics) == (5, 3, {"loss": 2})
    assert torch.equal(load_file(tmp_path / "best")["weight"], weights[3])
    with pytest.raises(FileExistsError):
        fit([best])


def test_a_metric_can_be_maximised():
    assert fit([EarlyStopping(mode="max", patience=1)], scripted([1.0, 2, 1]), epochs=9).epoch == 3


def test_following_a_metric_that_is_not_there():
    for hook in (EarlyStopping("los"), train.LogLines(["los"])):
        with pytest.raises(ValueError, match="Did you mean 'loss'"):
            fit([hook])
    with pytest.raises(ValueError, match="needs validation"):
        fit([EarlyStopping()], valid=None)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal, raising=False)
    fit([train.LogLines(seconds=1e-9), train.ProgressBar()], scripted([0.5, 0.25]))
    out, err = capsys.readouterr()
    assert not out
    assert "; valid loss 0.2500" in err
    assert ("\x1b" in err) == terminal
    assert ("Epoch 2 train: batch 1 of 2, loss" in err) != terminal


def test_history_is_strict_json(tmp_path):
    fit([train.History(tmp_path / "h", every=3)], scripted([0.5, math.nan]))
    lines = [
        json.loads(line, parse_constant=int) for line in (tmp_path / "h").read_text().splitlines()
    ]
    assert [(line["kind"], line["step"]) for line in lines] == [
        ("train", 2), ("valid", 2), ("step", 3), ("train", 4), ("valid", 4),
    ]  # fmt: skip
    assert [lines[1]["values"], lines[4]["values"]] == [{"loss": 0.5}, {"loss": None}]
    assert lines[2]["values"]["lr_0"] == 0.1


def test_tensorboard_reads_what_was_written_before_an_error(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    hook = train.TensorBoard(tmp_path, every=1)
    with pytest.raises(StopIteration):
        fit([hook], scripted([0.5]))
    events = reader.EventAccumulator(str(tmp_path)).Reload()
    assert [(point.step, point.value) for point in events.Scalars("valid/loss")] == [(2, 0.5)]
    assert len(events.Scalars("step/loss")) == 4
    assert hook._writer is None


def test_a_time_limit_pauses_the_run(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    tick = on(backward=lambda run: now.append(now.pop() + 1))
    for steps in (3, 6):
        run = fit([tick, train.TimeLimit(3), Checkpoint(tmp_path)], epochs=9, resume=True)
        assert (run.step, run.phase) == (steps, "train")


def test_validation_and_the_best_file_see_the_average_and_training_does_not(tmp_path):
    model, steps = nn.Linear(2, 1), []
    plain = fit(model=copy.deepcopy(model)).model
    note = on(step=lambda run: run.phase == "valid" or steps.append(model.weight.detach().clone()))
    average = train.WeightAverage(0.5)
    run = fit([average, note, BestWeights(tmp_path / "best")], model=model)
    shares = torch.tensor([1, 2, 4, 8]) / 15
    expected = (shares[:, None, None] * torch.stack(steps)).sum(0)
    torch.testing.assert_close(load_file(tmp_path / "best")["weight"], expected)
    with average.applied():
        assert run.metrics["loss"] == pytest.approx(
            regression(model, torch.cat(BATCHES)).loss.item()
        )
    assert torch.equal(model.weight, plain.weight)


@pytest.mark.parametrize("tables", [False, True])
def test_tables_are_averaged_on_request(tables):
    average = train.WeightAverage(tables=tables)
    trainer, batches, valid = ranking_job([average])
    trainer.fit(batches, valid)
    assert ("tables.b.weight" in average.state.averages) == tables
    assert {tensor.dtype for tensor in average.state.averages.values()} == {torch.float32}


@pytest.mark.parametrize("validates", [True, False])
def test_precise_batch_norm_has_the_statistics_of_all_rows_together(validates):
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.BatchNorm1d(3), nn.Linear(3, 1))
    batches = [torch.randn(size, 2) + size for size in (2, 5, 3)]
    hook = train.PreciseBatchNorm([*batches, torch.full((2, 2), 1e9)], count=3)
    fit([hook], model=model, train=batches, valid=batches if validates else None, epochs=1)
    inputs = model[0](torch.cat(batches))
    torch.testing.assert_close(model[2].running_mean, inputs.mean(0))
    torch.testing.assert_close(model[2].running_var, inputs.var(0))
    assert (model[2].training, model[2].track_running_stats) == (not validates, True)


def test_the_summary_counts_and_changes_nothing(capsys):
    summary, weights = train.ModelSummary(), []
    for hooks in ([summary], []):
        trainer, batches, _ = ranking_job(hooks)
        weights.append(trainer.fit(batches).model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (summary.dense_parameters, summary.table_parameters) == (16 + 9, 36 + 20)
    assert (summary.table_bytes, summary.flops) == (36 * 4 + 20 * 2, 2 * 4 * 8)
    assert "Ranker: 81 parameters" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "read"), [("p.csv", pyarrow.csv.read_csv), ("p.parquet", pyarrow.parquet.read_table)]
)
def test_predictions_are_of_the_best_whole_validation(tmp_path, name, read):
    def fail(run):
        assert (run.epoch, run.phase) != (4, "valid")

    with pytest.raises(AssertionError):
        fit(
            [
                train.Predictions(tmp_path / name, ids=lambda x: {"id": ["a"] * len(x)}),
                on(step=fail),
            ],
            scripted([3.0, 2, 5, 1]),
            epochs=4,
        )
    table = read(tmp_path / name).to_pydict()
    assert table.pop("id") == ["a"] * 3
    assert table == {"output_0": [2, 0, 2], "output_1": [0, 2, 2], "target": [1, 0, 1]}
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model, pooled: torch.tensor(math.inf), "The loss is inf"),
        (lambda model, pooled: (model["head"].bias * 0).sqrt().sum(), "gradient of 'head.bias'"),
        (lambda model, pooled: (pooled * 0).sqrt().sum(), "gradient of the embeddings"),
    ],
)
def test_the_guard_stops_before_any_weight_changes(tmp_path, spoil, message, accumulate):
    model = nn.ModuleDict({"op": BatchedEmbedding([Table("t", 3, 2)]), "head": nn.Linear(2, 1)})

    def step(model, bad):
        pooled = model["op"](torch.tensor([1]), torch.tensor([0, 1]))
        return model["head"](pooled).sum() + (spoil(model, pooled) if bad else 0)

    optimizers = [SGD(model, 0.1), torch.optim.Adam(model["head"].parameters())]
    hooks, before = [train.NonFiniteGuard(), Checkpoint(tmp_path, every=1)], copy.deepcopy(model)
    with pytest.raises(FloatingPointError, match=f"{message}.* at step 1"):
        Trainer(model, step, optimizers, hooks=hooks, accumulate=accumulate).fit([True, False])
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.glob("step*"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_element_is_found_anywhere(dtype, bad):
    big = torch.full([70], -torch.finfo(dtype).max, dtype=dtype)
    assert all_finite([big, big[:0], big[::2]])
    for place in range(70):
        spoilt = big.index_fill(0, torch.tensor(place), bad)
        assert not all_finite([big, spoilt, big])
        assert all_finite([spoilt[::2]]) == bool(place % 2)


def test_the_guard_passes_huge_and_sparse_gradients():
    model = nn.Embedding(4, 2, sparse=True)
    trainer = Trainer(model, lambda m, x: m(x).sum() * 1e30, torch.optim.SGD(model.parameters(), 0))
    assert trainer.fit([torch.tensor([1, 1, 2])]).step == 1
