"""Small training jobs, and hooks that watch them."""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from recloom.embedding import BatchedEmbedding, RowwiseAdagrad, Table
from recloom.metrics import MetricSet, Task
from recloom.train import Hook, StepResult, Trainer

BATCHES = [torch.eye(2), torch.ones(1, 2)]


def regression(model, x):
    output, target = model(x), x.sum(1, keepdim=True)
    return StepResult((output - target).square().mean(), output, target, len(x))


def scripted(losses):
    """A step whose validation loss is each of these in turn."""
    values = iter([loss for loss in losses for _ in BATCHES])
    return lambda model, x: (
        regression(model, x)
        if model.training
        else StepResult(torch.tensor(loss := next(values)), x * loss, x[:, 0])
    )


def fit(hooks=(), step=regression, *, model=None, valid=BATCHES, train=BATCHES, **options):
    model = model or nn.Linear(2, 1)
    names = "epochs", "steps", "resume", "validate_first"
    limits = {name: options.pop(name) for name in names if name in options}
    trainer = Trainer(model, step, torch.optim.SGD(model.parameters(), 0.1), hooks=hooks, **options)
    return trainer.fit(train, valid, **({"epochs": 2} | limits))


def on(**events):
    """A hook from functions of the run: `on(step=f)`."""
    return type("Inline", (Hook,), {f"on_{k}": staticmethod(f) for k, f in events.items()})()


@dataclass
class Seen:
    events: list = field(default_factory=list)


class Log(Hook):
    """Notes each event, in state that checkpoints hold."""

    def __init__(self):
        self.state = Seen()

    def __getattribute__(self, name):
        if name in ("on_start", "on_end", "on_exception") or not name.startswith("on_"):
            return super().__getattribute__(name)

        def note(run):
            ended = dict(run.metrics) if name == "on_phase_end" else None
            self.state.events.append((name[3:], run.epoch, run.phase, run.step, repr(ended)))

        return note


class Ranker(nn.Module):
    """Has tables, batch norm, and noise from all three global generators."""

    def __init__(self):
        super().__init__()
        self.tables = BatchedEmbedding([Table("a", 9, 4), Table("b", 5, 4, dtype=torch.bfloat16)])
        self.top = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, ids):
        pooled = self.tables(ids.T.flatten(), torch.arange(ids.numel() + 1))
        return self.top(pooled)[:, 0] + 0.1 * (random.random() + np.random.random())


def rank(model, batch):
    logits, labels = model(batch[0]), batch[1]
    loss = functional.binary_cross_entropy_with_logits(logits, labels)
    return StepResult(loss, {"t": logits.sigmoid()}, {"t": labels}, len(labels))


def clicks(rows=18):
    ids = torch.randint(5, (rows, 2), generator=torch.Generator().manual_seed(rows))
    return TensorDataset(ids, (ids[:, 0] > 2).float())


def ranking_job(hooks, seed=0, loader=None, **options):
    """A trainer, and its five training and two validation batches."""
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)
    model = Ranker()
    optimizers = [torch.optim.AdamW(model.top.parameters(), 0.05), RowwiseAdagrad(model, 0.1)]
    sets = {
        name: MetricSet([Task("t")], ["auc"], window=9) for name in ("metrics", "train_metrics")
    }
    trainer = Trainer(model, rank, optimizers, hooks=hooks, **sets, **options)
    train = loader() if loader else DataLoader(clicks(), 4, shuffle=True)
    return trainer, train, DataLoader(clicks(8), 4)
