"""A factorization model with a hook of its own.

python examples/custom_ranker.py FOLDER

Interrupt it and run it again: it goes on where it stopped.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split

from recloom import train
from recloom.embedding import BatchedEmbedding, RowwiseAdagrad, Table
from recloom.metrics import MetricSet, Task

USERS, ITEMS = 300, 200


class Factorization(nn.Module):
    def __init__(self, dim=8):
        super().__init__()
        self.tables = BatchedEmbedding([Table("user", USERS, dim), Table("item", ITEMS, dim)])
        self.head = nn.Linear(dim, 1)

    def forward(self, users, items):
        ids = torch.cat([users, items])
        user, item = self.tables.per_feature(ids, torch.arange(len(ids) + 1))
        return self.head(user * item)[:, 0]


def step(model, batch):
    users, items, clicks = batch
    logits = model(users, items)
    loss = functional.binary_cross_entropy_with_logits(logits, clicks)
    scores, labels = {"click": logits.sigmoid()}, {"click": clicks}
    return train.StepResult(loss, scores, labels, len(clicks), {"groups": users})


@dataclass
class Worst:
    loss: float = 0.0
    step: int = 0


class WorstBatch(train.Hook):
    """Finds the training batch with the highest loss. Checkpoints hold its `state`."""

    def __init__(self):
        self.state = Worst()

    def on_step(self, run):
        if run.phase == "train" and (loss := run.last_batch.loss.item()) > self.state.loss:
            self.state = Worst(loss, run.step)

    def on_end(self, run):
        print(f"The worst batch had loss {self.state.loss:.3f}, at step {self.state.step}.")


def simulated_clicks(rows=40_000):
    """Users click on items that match their hidden tastes."""
    users, items = torch.randint(USERS, [rows]), torch.randint(ITEMS, [rows])
    match = (torch.randn(USERS, 3)[users] * torch.randn(ITEMS, 3)[items]).sum(1)
    return TensorDataset(users, items, (2 * match).sigmoid().bernoulli())


def main(folder):
    torch.manual_seed(0)
    training, validation = random_split(simulated_clicks(), [0.8, 0.2])
    model = Factorization()
    trainer = train.Trainer(
        model,
        step,
        [torch.optim.Adam(model.head.parameters(), 0.02), RowwiseAdagrad(model, lr=0.2)],
        metrics=MetricSet([Task("click")], ["auc", "grouped_auc", "ndcg@10"]),
        schedule=train.schedules.warmup(0.05, train.schedules.cosine()),
        hooks=[
            train.ProgressBar(),
            train.LogLines(),
            train.NonFiniteGuard(),
            WorstBatch(),
            train.BestWeights(folder / "best.safetensors", "click/auc", mode="max"),
            train.Checkpoint(folder / "checkpoints", every=200),
        ],
    )
    batches = DataLoader(training, 256, shuffle=True), DataLoader(validation, 4096)
    run = trainer.fit(*batches, epochs=5, resume=True)
    print(f"AUC: {run.metrics['click/auc']:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/custom_ranker"))
