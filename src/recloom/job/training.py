"""A training job, from opened files to the best model in a run folder."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom.data.loader import Loader
from recloom.data.preparation import Prepared
from recloom.errors import UserError
from recloom.job import ranks, run_folder
from recloom.job.config import Config
from recloom.job.device import explained_gpu_memory
from recloom.job.hooks import JobHooks, chosen_hooks
from recloom.job.inputs import Inputs
from recloom.job.launch import Place
from recloom.job.metrics import build_metrics, build_train_metrics, check_metrics
from recloom.job.model import build_model, model_class
from recloom.job.notes import data_notes, leak_warnings
from recloom.job.objective import DIVERGED, SCORING_BATCH, Objective
from recloom.job.optimizers import build_optimizers, build_schedules
from recloom.job.preparing import Ready, prepare
from recloom.job.report.page import write_report
from recloom.job.warm_start import EarlierRun
from recloom.sharding import Plan
from recloom.train import Hook, Run, Trainer


@dataclass(frozen=True)
class Outcome:
    config: Config
    epochs: int
    best_epoch: int
    metrics: Mapping[str, float]  # of the best validation
    out_of_time: bool


class Frontend(Protocol):
    """The user's side of a job. Only rank 0 uses it."""

    @property
    def inputs(self) -> Inputs: ...
    def note(self, text: str) -> None: ...
    def warn(self, text: str) -> None: ...
    def on_planned(self, plan: Plan) -> None: ...


def train(config: Config, folder: Path, resume: bool, place: Place, frontend: Frontend) -> Outcome:
    with ranks.joined(config, place) as process_group, ExitStack() as held, explained_gpu_memory():

        def check_early() -> list[Hook]:
            check_metrics(config)
            model_class(config)
            return chosen_hooks(config.run, folder)

        def tell(data: Prepared, reused: bool) -> None:
            for text in data_notes(frontend.inputs.config, data, reused):
                frontend.note(text)
            for text in leak_warnings(frontend.inputs.config, data):
                frontend.warn(text)

        def lock_and_prepare() -> dict[str, Any]:
            inputs = frontend.inputs
            held.enter_context(run_folder.writing_to(folder, resume))
            if inputs.store is not None:
                held.callback(inputs.store.trim)
            return prepare(inputs, folder, place.by_torchrun, tell)

        chosen = process_group.together(check_early)
        message = process_group.on_first(lock_and_prepare)
        ready = process_group.together(lambda: Ready.open(message))
        hooks = JobHooks(ready.config, folder, chosen)
        rewrite = _OnStart(lambda: run_folder.write_config(folder, ready.config, frontend.inputs))
        run = _fit(ready, process_group, [rewrite, *hooks.all], resume, frontend)
        process_group.on_first(lambda: str(write_report(folder)))
    best, limit = hooks.best.state, hooks.time_limit
    if not best.epoch:  # it was lost, and the resumed run had no validation left to replace it
        raise UserError(f"{folder} has no validated model. Resume it with more --epochs.")
    return Outcome(
        ready.config, run.epoch, best.epoch, best.metrics, limit is not None and limit.reached
    )


def _fit(
    ready: Ready, process_group: ProcessGroup, hooks: list[Hook], resume: bool, frontend: Frontend
) -> Run:
    config, settings = ready.config, ready.config.training
    outer, model = _initial_model(ready, process_group, frontend)
    trainer = Trainer(
        outer,
        Objective(config, ready.shape, ready.mean_weight, process_group.device).step,
        build_optimizers(settings, model),
        hooks=hooks,
        metrics=build_metrics(config),
        train_metrics=build_train_metrics(config),
        schedule=build_schedules(config.schedule),
        accumulate=settings.accumulate,
        clip_norm=settings.clip_norm or None,
        autocast=torch.bfloat16 if settings.precision == "bfloat16" else None,
        validate_every=settings.validate_every or None,
        device=None if process_group.device.type == "cpu" else process_group.device,
    )
    try:
        return trainer.fit(
            Loader(
                ready.train,
                ready.shape,
                int(settings.batch_size),
                settings.seed,
                process_group.share,
            ),
            Loader(ready.valid, ready.shape, SCORING_BATCH, None, process_group.share),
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


def _initial_model(
    ready: Ready, process_group: ProcessGroup, frontend: Frontend
) -> tuple[nn.Module, nn.Module]:
    """What the trainer takes, and the model in it."""
    config = ready.config

    def build() -> nn.Module:
        torch.manual_seed(config.training.seed)
        return build_model(config, ready.shape)

    outer: nn.Module
    if process_group.size == 1:
        outer = model = build().to(process_group.device)
    else:
        outer = ranks.sharded(build, config, ready.shape, ready.train, process_group)
        model = outer.module
        if process_group.rank:
            torch.manual_seed(config.training.seed + process_group.rank)  # for dropout
        else:
            frontend.on_planned(outer.plan)
    if ready.starts_warm:
        process_group.together(lambda: EarlierRun(config).initialise(model))
    return outer, model
