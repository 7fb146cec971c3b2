"""Training a job on all of its ranks, from opened files to the best model in a run folder."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom.artifact import run_folder
from recloom.errors import UserError
from recloom.features.dataset import Prepared
from recloom.job import trust
from recloom.job.batches import SCORING_BATCH, Loader
from recloom.job.config.writing import config_text
from recloom.job.forward import DIVERGED, measure
from recloom.job.importing import model_spec
from recloom.job.metrics import build_metrics, build_train_metrics, check_labels, check_metrics
from recloom.job.model import build_model
from recloom.job.report.page import write_report
from recloom.job.training import ranks
from recloom.job.training.hooks import JobHooks, chosen_hooks
from recloom.job.training.job import Outcome, TrainingJob
from recloom.job.training.listener import Listener
from recloom.job.training.memory import require_memory
from recloom.job.training.optimizers import build_optimizers, build_schedules
from recloom.job.training.preparing import Ready, prepare
from recloom.job.training.warm_start import EarlierRun
from recloom.models.catalog import MODELS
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
            return _import_code(job, announced=not group.rank)

        own_rows: list[Prepared] = []  # Only rank 0 has them.

        def lock_and_prepare() -> dict[str, Any]:
            inputs = job.inputs
            held.enter_context(run_folder.writing_to(folder, job.resume))
            if inputs.cache is not None:
                held.callback(inputs.cache.trim)
            message, data = prepare(inputs, folder, job.place.by_torchrun, job.listener)
            own_rows.append(data)
            return message

        chosen = group.together(check_early)
        message = group.on_first(lock_and_prepare)
        ready = group.together(lambda: Ready.open(message, own_rows.pop() if own_rows else None))
        config = ready.config
        group.together(lambda: _check(ready, group))
        hooks = JobHooks(config.training, config.run, config.tasks, folder, chosen)
        rewrite = _OnStart(
            lambda: run_folder.write_config(folder, config_text(config, job.inputs.reasons))
        )
        run = _fit(ready, group, [rewrite, *hooks.all], job.resume, job.listener)
        group.on_first(lambda: str(write_report(folder)))
    best, limit = hooks.best.state, hooks.time_limit
    if not best.metrics:  # It was lost, and the resumed run had no validation left to replace it.
        raise UserError(f"{folder} has no validated model. Resume it with more --epochs.")
    return Outcome(
        ready.config, run.epoch, best.epoch, best.metrics, limit is not None and limit.reached
    )


def _import_code(job: TrainingJob, announced: bool) -> list[Hook]:
    """Import the user's model and make the hooks, which a stored run may be the one to name."""
    config = job.config
    resumes, earlier = job.resume and run_folder.is_run(job.folder), config.training.init_from
    stored = [job.folder] * resumes + [Path(earlier)] * bool(earlier)
    paths = [] if config.model.name in MODELS else [config.model.name]
    paths += [hook.path for hook in config.run.hooks if resumes]
    if stored and announced:
        trust.announce(stored[0], paths)
    with ExitStack() as guards:
        for folder in stored if paths else ():
            guards.enter_context(trust.importing_for(folder, job.trust_code))
        model_spec(config.model.name).load()
        return chosen_hooks(config.run, job.folder)


def _check(ready: Ready, group: ProcessGroup) -> None:
    """Refuse at once what would otherwise fail only after an epoch, or exhaust the memory."""
    config = ready.config
    check_labels(config, ready.valid.labels)
    if config.metrics.train_window:
        check_labels(config, ready.train.labels)
    require_memory(config, ready.shape, group)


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
            validate_first=bool(settings.init_from),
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
            # The ranks must drop out different units.
            torch.manual_seed(config.training.seed + group.rank)
        else:
            listener.on_planned(outer.plan)
    if ready.starts_warm:
        group.together(lambda: EarlierRun(config).initialise(model))
    return outer, model
