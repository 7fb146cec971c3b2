"""A training job, from opened files to the best model in a run folder."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from torch import nn

from recloom.data.loader import Loader
from recloom.data.preparation import Prepared
from recloom.errors import UserError
from recloom.job import ranks, run_folder
from recloom.job.config import Config
from recloom.job.device import explained_gpu_memory
from recloom.job.hooks import JobHooks
from recloom.job.inputs import Inputs
from recloom.job.launch import Place
from recloom.job.metrics import build_metrics, build_train_metrics
from recloom.job.model import DIVERGED, SCORING_BATCH, Objective, RankingModel, build_model
from recloom.job.optimizers import build_optimizers, build_schedules
from recloom.job.preparing import Ready, prepare
from recloom.job.report.page import write_report
from recloom.job.warm_start import EarlierRun
from recloom.metrics import MetricSet
from recloom.sharding import Plan
from recloom.sharding.team import Team
from recloom.train import Hook, Run, Trainer


@dataclass(frozen=True)
class Outcome:
    epochs: int
    best_epoch: int
    metrics: Mapping[str, float]  # of the best validation
    out_of_time: bool


class Frontend(Protocol):
    """The command's side of a job. Only rank 0 uses it."""

    @property
    def inputs(self) -> Inputs: ...
    def on_prepared(self, data: Prepared) -> None: ...
    def on_planned(self, plan: Plan) -> None: ...


def train(config: Config, folder: Path, resume: bool, place: Place, frontend: Frontend) -> Outcome:
    with ranks.joined(config, place) as team, ExitStack() as held, explained_gpu_memory():
        metrics, hooks = team.together(lambda: (build_metrics(config), JobHooks(config, folder)))

        def lock_and_prepare() -> dict[str, Any]:
            inputs = frontend.inputs
            held.enter_context(run_folder.writing_to(folder, resume))
            return prepare(inputs, folder, frontend.on_prepared)

        message = team.on_first(lock_and_prepare)
        ready = team.together(lambda: Ready.open(folder, message))
        rewrite = _OnStart(lambda: run_folder.write_config(folder, ready.config, frontend.inputs))
        run = _fit(ready, team, [rewrite, *hooks.all], metrics, resume, frontend)
        team.on_first(lambda: str(write_report(folder)))
    best, limit = hooks.best.state, hooks.time_limit
    if not best.epoch:  # it was lost, and the resumed run had no validation left to replace it
        raise UserError(f"{folder} has no validated model. Resume it with more --epochs.")
    return Outcome(run.epoch, best.epoch, best.metrics, limit is not None and limit.reached)


def _fit(
    ready: Ready,
    team: Team,
    hooks: list[Hook],
    metrics: MetricSet,
    resume: bool,
    frontend: Frontend,
) -> Run:
    config, settings = ready.config, ready.config.training
    outer, model = _initial_model(ready, team, frontend)
    trainer = Trainer(
        outer,
        Objective(config.data.labels).step,
        build_optimizers(settings, model),
        hooks=hooks,
        metrics=metrics,
        train_metrics=build_train_metrics(config),
        schedule=build_schedules(config.schedule),
        accumulate=settings.accumulate,
        clip_norm=settings.clip_norm or None,
        autocast=torch.bfloat16 if settings.precision == "bfloat16" else None,
        validate_every=settings.validate_every or None,
        device=None if team.device.type == "cpu" else team.device,
    )
    try:
        return trainer.fit(
            Loader(ready.train, ready.shape, int(settings.batch_size), settings.seed, team.share),
            Loader(ready.valid, ready.shape, SCORING_BATCH, None, team.share),
            epochs=settings.epochs,
            resume=resume,
        )
    except FloatingPointError:
        raise UserError(DIVERGED) from None


class _OnStart(Hook):
    """For what must wait until the checkpoint has been accepted."""

    every_rank = False

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_start(self, run: Run) -> None:
        self._action()


def _initial_model(ready: Ready, team: Team, frontend: Frontend) -> tuple[nn.Module, RankingModel]:
    """What the trainer takes, and the model in it."""
    config = ready.config

    def build() -> RankingModel:
        torch.manual_seed(config.training.seed)
        model = build_model(config, ready.shape)
        # Starting at each label's average spares a rare label its first epochs.
        model.head.bias.detach().copy_(torch.tensor(ready.log_odds))
        return model

    outer: nn.Module
    if team.size == 1:
        outer = model = build().to(team.device)
    else:
        outer = ranks.sharded(build, config, ready.shape, ready.train, team)
        model = cast(RankingModel, outer.module)
        if team.rank:
            torch.manual_seed(config.training.seed + team.rank)  # for dropout
        else:
            frontend.on_planned(outer.plan)
    if ready.starts_warm:
        team.together(lambda: EarlierRun(config).initialise(model))
    return outer, model
