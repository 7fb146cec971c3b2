"""Training a job on all of its ranks, from opened files to the best model in a run folder."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom.artifact import run_folder
from recloom.errors import UserError
from recloom.job.batches import SCORING_BATCH, Loader
from recloom.job.config.writing import config_text
from recloom.job.forward import DIVERGED, measure
from recloom.job.importing import model_spec
from recloom.job.metrics import build_metrics, build_train_metrics, check_metrics
from recloom.job.model import build_model
from recloom.job.report.page import write_report
from recloom.job.training import ranks
from recloom.job.training.hooks import JobHooks, chosen_hooks
from recloom.job.training.job import Outcome, TrainingJob
from recloom.job.training.listener import Listener
from recloom.job.training.optimizers import build_optimizers, build_schedules
from recloom.job.training.preparing import Ready, prepare
from recloom.job.training.warm_start import EarlierRun
from recloom.tasks.objective import Objective
from recloom.train import Hook, Run, StepResult, Trainer


def train(job: TrainingJob) -> Outcome:
    asked, folder = job.config, job.folder
    with (
        ranks.joined(asked.run, asked.sharding.timeout, job.place) as group,
        ExitStack() as held,
        ranks.explained_gpu_memory(),
    ):

        def check_early() -> list[Hook]:
            check_metrics(asked.metrics, grouped=bool(asked.data.group))
            model_spec(asked.model.name).load()
            return chosen_hooks(asked.run, folder)

        def lock_and_prepare() -> dict[str, Any]:
            inputs = job.inputs
            held.enter_context(run_folder.writing_to(folder, job.resume))
            if inputs.cache is not None:
                held.callback(inputs.cache.trim)
            return prepare(inputs, folder, job.place.by_torchrun, job.listener)

        chosen = group.together(check_early)
        message = group.on_first(lock_and_prepare)
        ready = group.together(lambda: Ready.open(message))
        config = ready.config
        hooks = JobHooks(config.training, config.run, config.tasks, folder, chosen)
        rewrite = _OnStart(
            lambda: run_folder.write_config(folder, config_text(config, job.inputs.reasons))
        )
        run = _fit(ready, group, [rewrite, *hooks.all], job.resume, job.listener)
        group.on_first(lambda: str(write_report(folder)))
    best, limit = hooks.best.state, hooks.time_limit
    if not best.epoch:  # It was lost, and the resumed run had no validation left to replace it.
        raise UserError(f"{folder} has no validated model. Resume it with more --epochs.")
    return Outcome(
        ready.config, run.epoch, best.epoch, best.metrics, limit is not None and limit.reached
    )


def _fit(
    ready: Ready, group: ProcessGroup, hooks: list[Hook], resume: bool, listener: Listener
) -> Run:
    config, settings = ready.config, ready.config.training
    outer, model = _initial_model(ready, group, listener)
    objective = Objective(config.tasks, ready.shape.scales, ready.mean_weight, group.device)
    trainer = Trainer(
        outer,
        lambda model, batch: StepResult(*measure(objective, model, batch)),
        build_optimizers(settings, model),
        hooks=hooks,
        metrics=build_metrics(config),
        train_metrics=build_train_metrics(config),
        schedule=build_schedules(config.schedule),
        accumulate=settings.accumulate,
        clip_norm=settings.clip_norm or None,
        autocast=torch.bfloat16 if settings.precision == "bfloat16" else None,
        validate_every=settings.validate_every or None,
        device=None if group.device.type == "cpu" else group.device,
    )
    try:
        return trainer.fit(
            Loader(
                ready.train,
                ready.shape,
                settings.batch_size,
                settings.seed,
                group.share,
            ),
            Loader(ready.valid, ready.shape, SCORING_BATCH, None, group.share),
            epochs=settings.epochs,
            resume=resume,
        )
    except FloatingPointError:
        raise UserError(DIVERGED) from None


class _OnStart(Hook):
    """Runs an action that must wait until the checkpoint has been accepted."""

    every_rank = False

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_start(self, run: Run) -> None:
        self._action()


def _initial_model(
    ready: Ready, group: ProcessGroup, listener: Listener
) -> tuple[nn.Module, nn.Module]:
    """Give what the trainer takes, and the model in it."""
    config = ready.config

    def build() -> nn.Module:
        torch.manual_seed(config.training.seed)
        return build_model(config.model, config.columns, ready.shape)

    outer: nn.Module
    if group.size == 1:
        outer = model = build().to(group.device)
    else:
        outer = ranks.sharded(build, config, ready.shape, ready.train, group)
        model = outer.module
        if group.rank:
            torch.manual_seed(
                config.training.seed + group.rank
            )  # The ranks must drop out different units.
        else:
            listener.on_planned(outer.plan)
    if ready.starts_warm:
        group.together(lambda: EarlierRun(config).initialise(model))
    return outer, model
