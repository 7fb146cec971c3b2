"""An image classifier, to show that the loop is not only for ranking.

python examples/digits.py

It needs scikit-learn, which ships the images: UCI's handwritten digits (Alpaydin and Kaynak).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split

from recloom import train
from recloom.metrics import MetricSet, Task


def step(model, batch):
    images, digits = batch
    logits = model(images)
    loss = functional.cross_entropy(logits, digits)
    return train.StepResult(loss, {"digit": logits}, {"digit": digits}, len(digits))


def main():
    torch.manual_seed(0)
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    training, validation = random_split(
        TensorDataset(images, torch.tensor(data.target)), [0.8, 0.2]
    )
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    trainer = train.Trainer(
        model,
        step,
        torch.optim.AdamW(model.parameters(), 0.01),
        metrics=MetricSet([Task("digit")], ["multiclass_recall@1"]),
        schedule=train.schedules.cosine(),
        clip_norm=1.0,
        hooks=[
            train.ModelSummary(),
            train.LogLines(),
            train.WeightAverage(0.9),
            train.PreciseBatchNorm(DataLoader(training, 256)),
        ],
    )
    run = trainer.fit(DataLoader(training, 64, shuffle=True), DataLoader(validation, 256), epochs=6)
    print(f"Accuracy: {run.metrics['digit/multiclass_recall@1']:.4f}")


if __name__ == "__main__":
    main()
