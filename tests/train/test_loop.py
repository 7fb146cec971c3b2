import copy
import itertools
import math
import time

import pytest
import torch
from torch import nn

from recloom.embedding import SGD, BatchedEmbedding, Table
from recloom.metrics import MetricSet, Task
from recloom.train import Hook, StepResult, Trainer, schedules
from tests.train.jobs import BATCHES, Log, fit, on, ranking_job, regression


def phases(log):
    return [event[1:4] for event in log.state.events if event[0] == "phase_end"]


def test_the_loop_is_a_plain_pytorch_loop():
    model = nn.Linear(2, 1)
    twin = copy.deepcopy(model)
    run = fit(model=model)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for x in BATCHES * 2:
        optimizer.zero_grad()
        regression(twin, x).loss.backward()
        optimizer.step()
    assert torch.equal(model.weight, twin.weight)
    assert run.metrics["loss"] == pytest.approx(regression(twin, torch.cat(BATCHES)).loss.item())


def test_hooks_see_each_event_in_order():
    log = Log()
    fit([log], epochs=1)
    assert [" ".join(map(str, event[:4])) for event in log.state.events] == [
        "phase_start 1 train 0",
        "backward 1 train 0", "step 1 train 1", "backward 1 train 1", "step 1 train 2",
        "phase_end 1 train 2",
        "phase_start 1 valid 2", "step 1 valid 2", "step 1 valid 2", "phase_end 1 valid 2",
    ]  # fmt: skip


def test_what_a_hook_reads_is_complete_and_read_only():
    class Slow(list):
        def __iter__(self):
            for batch in BATCHES:
                time.sleep(0.02)
                yield batch

    seen = []
    run = fit([on(step=lambda run: seen.append((run.progress, run.last_batch)))], train=Slow("ab"))
    assert [progress for progress, _ in seen] == [0.25, 0.5, 0.5, 0.5, 0.75, 1, 1, 1]
    last = seen[1][1]
    assert last.data is BATCHES[1]
    assert (last.rows, last.target.item(), last.output.shape) == (1, 2, (1, 1))
    assert last.fetch_seconds >= 0.02
    assert not last.loss.requires_grad
    assert not last.output.requires_grad
    for name in ("step", "stopping", "anything"):
        with pytest.raises(AttributeError):
            setattr(run, name, 0)
    with pytest.raises(TypeError):
        run.metrics["loss"] = 0


def test_a_stop_ends_training_but_validation_is_whole():
    run = fit([on(step=lambda run: run.stop())], epochs=5)
    assert (run.epoch, run.step, run.phase, run.batches_done) == (1, 1, "valid", 2)


def test_every_hook_hears_of_an_error_even_if_another_then_fails():
    def fail(run):
        raise KeyboardInterrupt

    heard = []
    hooks = [on(step=fail, exception=fail), on(exception=lambda run: heard.append(run.exception))]
    with pytest.raises(KeyboardInterrupt, match="on_exception also failed") as error:
        fit(hooks)
    assert heard == [error.value]


def test_a_stop_iteration_from_a_hook_is_an_error_not_the_end_of_a_phase():
    with pytest.raises(StopIteration):
        fit([on(step=lambda run: next(iter(())))])


@pytest.mark.parametrize(
    ("every", "ends"),
    [
        (3, "1t3 1v3 1t5 2t6 2v6 2t9 2v9 2t10 2v10"),
        (5, "1t5 1v5 2t10 2v10"),
        (99, "1t5 2t10 2v10"),
    ],
)
def test_validation_every_so_many_steps_leaves_training_as_it_was(every, ends):
    logs, weights = [Log(), Log()], []
    for log, options in zip(logs, [{"validate_every": every}, {}], strict=True):
        trainer, train, valid = ranking_job([log], **options)
        weights.append(trainer.fit(train, valid, epochs=2).model.state_dict())
    assert [f"{e}{phase[0]}{step}" for e, phase, step in phases(logs[0])] == ends.split()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_an_endless_stream_runs_for_so_many_steps():
    rates = []
    watch = on(backward=lambda run: rates.append(run.optimizers[0].param_groups[0]["lr"]))
    stream = itertools.cycle(BATCHES)
    run = fit([watch], train=stream, epochs=None, steps=4, schedule=schedules.linear())
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert (run.step, run.progress, run.phase) == (4, 1, "valid")


class Bags(nn.Module):
    """The same model on our tables or on PyTorch's. Two features share the table."""

    def __init__(self, ours):
        super().__init__()
        torch.manual_seed(0)
        self.head, rows = nn.Linear(6, 1), torch.randn(5, 3)
        self.table = (
            BatchedEmbedding([Table("t", 5, 3)], [0, 0])
            if ours
            else nn.EmbeddingBag(5, 3, mode="sum")
        )
        next(self.table.parameters()).detach().copy_(rows)

    def forward(self, ids):  # [rows, feature, 2 ids]
        if isinstance(self.table, nn.EmbeddingBag):
            return self.head(self.table(ids.flatten(0, 1)).view(len(ids), 6))
        return self.head(
            self.table(ids.transpose(0, 1).flatten(), torch.arange(0, ids.numel() + 1, 2))
        )


@pytest.mark.parametrize("clip_norm", [None, 0.5, 1e6])
@pytest.mark.parametrize("sizes", [[12], [4, 4, 4], [5, 1, 6], [7, 5]])
def test_accumulating_and_clipping_match_pytorch_on_one_big_batch(sizes, clip_norm):
    ours, theirs, ids = Bags(True), Bags(False), torch.randint(5, (12, 2, 2))
    optimizers = [torch.optim.SGD(ours.head.parameters(), 0.01), SGD(ours, 0.01)]

    def step(model, batch):
        return StepResult(model(batch).square().mean(), rows=len(batch))

    trainer = Trainer(ours, step, optimizers, hooks=[], accumulate=3, clip_norm=clip_norm)
    assert trainer.fit(ids.split(sizes), epochs=3).step == 3
    optimizer = torch.optim.SGD(theirs.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        step(theirs, ids).loss.backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), clip_norm or math.inf)
        optimizer.step()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))


def test_hooks_see_each_accumulated_batch():
    seen = []
    watch = on(step=lambda run: seen.append((run.step, run.accumulating)))
    fit([watch], train=BATCHES + BATCHES[:1], valid=None, epochs=1, accumulate=2)
    assert seen == [(0, True), (1, False), (2, False)]


def test_autocast():
    dtypes = set()
    run = fit(
        [on(step=lambda run: dtypes.add(run.last_batch.output.dtype))], autocast=torch.bfloat16
    )
    assert (dtypes, run.model.weight.dtype) == ({torch.bfloat16}, torch.float32)


def test_metrics_get_further_inputs_and_training_has_its_own():
    def step(model, x):
        values = {"t": x[:, 0]}
        return StepResult(model(x).sum(), values, values, 1, {"weights": 3 * x[:, 0]})

    log = Log()
    sets = {name: MetricSet([Task("t")], ["weight"]) for name in ("metrics", "train_metrics")}
    fit([log], step, valid=BATCHES[:1], **sets)
    ends = [event[4] for event in log.state.events if event[0] == "phase_end"]
    assert [end[-5:] for end in ends] == [" 6.0}", " 3.0}"] * 2


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (schedules.constant(0.5), [0.5] * 5),
        (schedules.linear(1, 0.2), [1, 0.8, 0.6, 0.4, 0.2]),
        (schedules.cosine(), [1, 0.853553, 0.5, 0.146447, 0]),
        (schedules.polynomial(2), [1, 0.5625, 0.25, 0.0625, 0]),
        (schedules.steps({0.75: 0.01, 0.5: 0.1}), [1, 1, 0.1, 0.01, 0.01]),
        (schedules.warmup(0.5, schedules.cosine(2)), [0, 1, 2, 1, 0]),
        (schedules.warmup(0), [1] * 5),
        (
            schedules.composite([(0.5, schedules.constant()), (0.5, schedules.linear())]),
            [1, 1, 1, 0.5, 0],
        ),
    ],
)
def test_schedules(schedule, values):
    assert [schedule(n / 4) for n in range(5)] == pytest.approx(values, abs=1e-6)


def test_each_optimizer_can_have_its_own_schedule():
    rates = []
    watch = on(step=lambda run: rates.append([o.param_groups[0]["lr"] for o in run.optimizers]))
    trainer, train, _ = ranking_job([watch], schedule=[None, schedules.linear()])
    run = trainer.fit(train, epochs=2)
    assert rates[-1] == pytest.approx([0.05, 0.01])
    assert run.optimizers[1].param_groups[0]["lr"] == 0.1  # ready for another fit


def test_a_frozen_layer_stays_in_eval_mode_and_others_train():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2), nn.Linear(2, 1)).eval()
    model[0].requires_grad_(False)
    fit(model=model, train=BATCHES[:1])
    assert [bool(layer.running_mean.any()) for layer in model[:2]] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": iter(BATCHES)}, "no train batches in epoch 2"),
        ({"valid": []}, "no valid batches"),
        ({"train": iter(BATCHES), "schedule": schedules.cosine()}, "Pass steps"),
        ({"schedule": [None, None]}, "one for each optimizer"),
        ({"schedule": lambda progress: math.nan}, "A schedule gave nan"),
        ({"valid": None, "validate_every": 2}, "needs validation"),
        ({"accumulate": 0}, "accumulate must be a whole number"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"clip_norm": -1}, "clip_norm must be"),
        ({"autocast": torch.float16}, "bfloat16 or None"),
        ({"resume": True}, "Add the hook Checkpoint"),
        ({"hooks": [Hook]}, "an instance"),
        ({"step": lambda model, x: 1.0}, "must return the loss"),
        ({"step": lambda model, x: model(x)}, "Return its mean"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.composite([(0.5, schedules.linear())]),
        lambda: schedules.steps({1000: 0.1}),
        lambda: schedules.warmup(500),
    ],
)
def test_schedules_are_by_progress_not_steps(make):
    with pytest.raises(ValueError, match=r"1; got"):
        make()
