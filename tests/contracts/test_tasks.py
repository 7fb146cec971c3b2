"""What every task of the catalog must do. A task's `examples` are its labels."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch

from recloom.data.chunk import Chunk
from recloom.errors import UserError
from recloom.features.labels import TargetReader
from recloom.features.learning import Learner
from recloom.features.settings import EncodingSettings
from recloom.metrics import MetricSet, Task
from recloom.tasks import base
from recloom.tasks.catalog import TASKS, Label, guess_label
from recloom.tasks.objective import Objective
from tests.contracts.jobs import ship

every_task = pytest.mark.parametrize("name", TASKS)


def fitted(name, cells):
    """The task, the labels as `[rows, 1]`, and their scale."""
    task = Label(kind=name).task("y")
    reader = TargetReader([task])
    learner = Learner({}, reader, EncodingSettings(), None)
    chunk, targets = reader.read(Chunk(pa.record_batch({"y": cells}), str))
    learner.add(chunk, targets, np.ones(len(chunk), bool))
    return task, torch.from_numpy(targets.labels), learner.finish().scales[0]


def uneven(name):
    return [*TASKS[name].examples, *TASKS[name].examples[-1:] * 2]


@every_task
def test_it_is_inferred_from_its_examples_if_it_claims_to_be(name):
    label, _ = guess_label(dict.fromkeys(TASKS[name].examples, 10))
    assert (label.kind == name) == (TASKS[name].inferred_for != base.Task.inferred_for)


@every_task
def test_an_empty_cell_is_missing_and_a_word_is_refused(name):
    task = Label(kind=name).task("y")
    labels = task.read(Chunk(pa.record_batch({"y": [*task.examples, "", None]}), str))
    assert np.isnan(labels).tolist() == [False] * len(task.examples) + [True, True]
    with pytest.raises(UserError, match="column 'y': 'perhaps'"):
        task.read(Chunk(pa.record_batch({"y": [*task.examples, "perhaps"]}), str))


@every_task
def test_an_output_of_zero_is_the_best_constant(name):
    task, labels, scale = fitted(name, uneven(name))
    objective, constant = Objective([task], [scale]), torch.zeros(1, 1, requires_grad=True)
    losses = [objective.loss(constant.expand_as(labels) + x, labels, None) for x in (0, -0.1, 0.1)]
    assert losses[0] < min(losses[1:])
    assert torch.autograd.grad(losses[0], constant)[0].item() == pytest.approx(0, abs=1e-6)


@every_task
def test_a_weight_counts_as_repeats_and_a_missing_label_not_at_all(name):
    task, labels, scale = fitted(name, uneven(name))
    objective, outputs = Objective([task], [scale]), torch.randn(len(labels), 1)
    repeats = torch.arange(len(labels)) % 3
    repeated = [x.repeat_interleave(repeats, 0) for x in (outputs, labels)]
    expected = objective.loss(*repeated, None) * repeats.sum() / len(labels)
    torch.testing.assert_close(objective.loss(outputs, labels, repeats.float()), expected)
    masked = labels.where(repeats[:, None] > 0, torch.nan)
    torch.testing.assert_close(
        objective.loss(outputs, masked, repeats.float() + ~(repeats > 0)), expected
    )


@every_task
@pytest.mark.parametrize("other", TASKS)
def test_beside_another_task_it_is_as_it_is_alone(name, other):
    tasks, labels, scales = zip(*(fitted(x, uneven(x)) for x in (name, other, name)), strict=True)
    labels, outputs = torch.cat([x[:4] for x in labels], 1), torch.randn(4, 3)
    alone = [Objective([task], [scale]) for task, scale in zip(tasks, scales, strict=True)]
    columns = list(zip(alone, outputs.split(1, 1), labels.split(1, 1), strict=True))
    together = Objective(tasks, scales)
    losses = torch.stack([objective.loss(x, y, None) for objective, x, y in columns])
    torch.testing.assert_close(together.loss(outputs, labels, None), losses.mean())
    scores = torch.cat([objective.scores(x) for objective, x, _ in columns], 1)
    torch.testing.assert_close(together.scores(outputs), scores)


@every_task
def test_its_metrics_take_its_scores(name):
    task, labels, scale = fitted(name, uneven(name))
    scores = Objective([task], [scale]).scores(torch.randn(len(labels), 1))
    metrics = MetricSet([Task("y")], [*task.metrics, *task.grouped_metrics])
    for p, y in ((scores[:, 0], labels[:, 0]), (torch.tensor([task.typical]),) * 2):
        metrics.update({"y": p}, {"y": y}, groups=torch.zeros(len(p), dtype=torch.int64))
    assert np.isfinite(list(metrics.compute().values())).all()
    assert task.headline in task.metrics
    assert set(task.spelling) <= task.Options.model_fields.keys() <= Label.model_fields.keys()


@every_task
def test_a_job_learns_it_and_ships(name, recloom, tmp_path):
    task = TASKS[name]
    labels = task.examples * 150
    table = pa.table({"x": [f"of {y}" for y in labels], "y": labels})
    pyarrow.csv.write_csv(table, tmp_path / "rows.csv")
    options = "--label=y", f"--set=labels.y={name}", "--set=columns.x=id"
    metrics = ship(recloom, tmp_path, *options, onnx=True)
    assert metrics.keys() == {"rows", *(f"y/{metric}" for metric in task.metrics)}
    assert metrics[f"y/{task.headline}"] > 0.9
    assert task.metrics[task.headline] in (tmp_path / "run/report.html").read_text("utf-8")
