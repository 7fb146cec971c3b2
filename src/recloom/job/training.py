"""A training job, from opened files to the best model in a run folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from recloom.data.loader import Loader
from recloom.data.preparation import Dataset, Prepared
from recloom.data.rows import Rows
from recloom.errors import UserError
from recloom.job.config import Config
from recloom.job.inputs import Inputs
from recloom.job.metrics import build_metrics
from recloom.job.model import SCORING_BATCH, Objective, build_model, build_optimizers
from recloom.job.run_folder import WEIGHTS, describe_run, new_run_folder
from recloom.train import Checkpoint, EarlyStopping, ProgressBar, Trainer

_STEPS_PER_EPOCH = 200  # what the automatic batch size aims for


@dataclass(frozen=True)
class Outcome:
    epochs: int
    best_epoch: int
    metrics: Mapping[str, float]  # on the validation rows, at the best epoch


def train(inputs: Inputs, folder: Path, on_prepared: Callable[[Prepared], None]) -> Outcome:
    config = inputs.config
    _require_a_table(config)
    metrics = build_metrics(config)
    with new_run_folder(folder) as cache:
        seed = config.training.seed
        data = Dataset(inputs.train, inputs.valid, config.data, config.columns, seed).prepare(cache)
        on_prepared(data)
        settings = config.training
        batch_size = settings.batch_size
        if batch_size == "auto":
            batch_size = int(
                np.clip(2 ** (len(data.train) // _STEPS_PER_EPOCH).bit_length(), 32, 4096)
            )
            settings = settings.model_copy(update={"batch_size": batch_size})
        describe_run(folder, inputs, config.model_copy(update={"training": settings}), data.encoder)

        torch.manual_seed(seed)
        model = build_model(config, data.encoder)
        with torch.no_grad():
            model.head.bias.copy_(_base_logits(data.train))
        objective, checkpoint = Objective(config.data.labels), Checkpoint(folder / WEIGHTS)
        shown = ["loss", *(f"{label}/auc" for label in config.data.labels)]
        trainer = Trainer(
            model,
            objective.step,
            build_optimizers(settings, model),
            metrics=metrics,
            hooks=[ProgressBar(shown), EarlyStopping(patience=settings.patience), checkpoint],
        )
        run = trainer.fit(
            Loader(data.train, data.encoder, batch_size, seed),
            Loader(data.valid, data.encoder, SCORING_BATCH),
            epochs=settings.epochs,
        )
    return Outcome(run.epoch, checkpoint.best_epoch, checkpoint.best_metrics)


def _require_a_table(config: Config) -> None:
    roles = {column.role for column in config.columns.values()} - {"ignored"}
    if not roles:
        raise UserError(
            "No column is left to learn from. `recloom init` shows why each is ignored, and "
            "--set columns.NAME=id (or number, or list) overrules that."
        )
    if roles == {"number"} and not config.data.bins:
        raise UserError("With only numbers, the models need their bins. Set data.bins above 0.")


def _base_logits(rows: Rows) -> torch.Tensor:
    """Each label's average as a logit. Starting there spares a rare label its first epochs."""
    positives, negatives = (np.count_nonzero(rows.labels == value, axis=0) for value in (1, 0))
    return torch.from_numpy(np.log(positives / negatives))
