"""A training job, from opened files to the best model in a run folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from recloom.data.encoder import Encoder
from recloom.data.loader import Loader
from recloom.data.preparation import Dataset, Prepared
from recloom.data.rows import Rows
from recloom.errors import UserError
from recloom.job import continuing, run_folder
from recloom.job.config import Config
from recloom.job.device import choose_device, explained_gpu_memory
from recloom.job.hooks import JobHooks
from recloom.job.inputs import Inputs
from recloom.job.metrics import build_metrics, build_train_metrics
from recloom.job.model import DIVERGED, SCORING_BATCH, Objective, RankingModel, build_model
from recloom.job.optimizers import build_optimizers, build_schedules
from recloom.job.report.page import write_report
from recloom.job.run_files import MANIFEST
from recloom.job.warm_start import EarlierRun
from recloom.train import Hook, Run, Trainer

_STEPS_PER_EPOCH = 200  # what the automatic batch size aims for


@dataclass(frozen=True)
class Outcome:
    epochs: int
    best_epoch: int
    metrics: Mapping[str, float]  # of the best validation
    out_of_time: bool


def train(
    inputs: Inputs, folder: Path, resume: bool, on_prepared: Callable[[Prepared], None]
) -> Outcome:
    config = inputs.config
    _require_a_table(config)
    if config.run.threads:
        torch.set_num_threads(config.run.threads)
    device = choose_device(config.run.device)
    metrics, hooks = build_metrics(config), JobHooks(config, folder)
    with run_folder.writing_to(folder, resume) as cache, explained_gpu_memory():
        described, files = (folder / MANIFEST).exists(), continuing.fingerprints(config)
        if described:
            config = _with_batch_size(config, continuing.stored_config(folder).training.batch_size)
            continuing.check_resumable(folder, config, files)
        starts_warm = config.training.init_from and not run_folder.has_checkpoint(folder)
        earlier = EarlierRun(config) if starts_warm else None

        seed = config.training.seed
        dataset = Dataset(inputs.train, inputs.valid, config.data, config.columns, seed)
        if described:
            encoder = run_folder.read_encoder(folder, continuing.stored_config(folder))
        else:
            encoder = dataset.fit(None if earlier is None else earlier.encoder)
        data = dataset.prepare(encoder, cache)
        on_prepared(data)
        automatic = np.clip(2 ** (len(data.train) // _STEPS_PER_EPOCH).bit_length(), 32, 4096)
        config = _with_batch_size(config, int(automatic))
        if not described:
            run_folder.describe_run(folder, inputs, config, data, files)

        settings, model = config.training, _initial_model(config, encoder, data.train, earlier)
        model.to(device)  # only now, so that a seed gives the same weights on every device
        trainer = Trainer(
            model,
            Objective(config.data.labels).step,
            build_optimizers(settings, model),
            hooks=[_OnStart(lambda: run_folder.write_config(folder, config, inputs)), *hooks.all],
            metrics=metrics,
            train_metrics=build_train_metrics(config),
            schedule=build_schedules(config.schedule),
            accumulate=settings.accumulate,
            clip_norm=settings.clip_norm or None,
            autocast=torch.bfloat16 if settings.precision == "bfloat16" else None,
            validate_every=settings.validate_every or None,
            device=None if device.type == "cpu" else device,
        )
        try:
            run = trainer.fit(
                Loader(data.train, encoder, int(settings.batch_size), seed),
                Loader(data.valid, encoder, SCORING_BATCH),
                epochs=settings.epochs,
                resume=resume,
            )
        except FloatingPointError:
            raise UserError(DIVERGED) from None
        write_report(folder)
    best, limit = hooks.best.state, hooks.time_limit
    if not best.epoch:  # it was lost, and the resumed run had no validation left to replace it
        raise UserError(f"{folder} has no validated model. Resume it with more --epochs.")
    return Outcome(run.epoch, best.epoch, best.metrics, limit is not None and limit.reached)


class _OnStart(Hook):
    """For what must wait until the checkpoint has been accepted."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_start(self, run: Run) -> None:
        self._action()


def _with_batch_size(config: Config, automatic: int | str) -> Config:
    if config.training.batch_size != "auto":
        return config
    training = config.training.model_copy(update={"batch_size": automatic})
    return config.model_copy(update={"training": training})


def _require_a_table(config: Config) -> None:
    roles = {column.role for column in config.columns.values()} - {"ignored"}
    if not roles:
        raise UserError(
            "No column is left to learn from. `recloom init` shows why each is ignored, and "
            "--set columns.NAME=id (or number, or list) overrules that."
        )
    if roles == {"number"} and not config.data.bins:
        raise UserError("With only numbers, the models need their bins. Set data.bins above 0.")


def _initial_model(
    config: Config, encoder: Encoder, rows: Rows, earlier: EarlierRun | None
) -> RankingModel:
    torch.manual_seed(config.training.seed)
    model = build_model(config, encoder)
    if earlier is not None:
        earlier.initialise(model)
        return model
    # Starting at each label's average spares a rare label its first epochs.
    positives, negatives = (np.count_nonzero(rows.labels == value, axis=0) for value in (1, 0))
    with torch.no_grad():
        model.head.bias.copy_(torch.from_numpy(np.log(positives / negatives)))
    return model
