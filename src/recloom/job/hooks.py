"""The hooks that a config asks for."""

import importlib
import inspect
import sys
from dataclasses import replace
from pathlib import Path

from recloom import train
from recloom.errors import UserError
from recloom.job.config import Config, HookSettings, RunSettings
from recloom.job.report.facts import BestCurves
from recloom.job.run_files import (
    BEST,
    CHECKPOINTS,
    HISTORY,
    PREDICTIONS,
    TENSORBOARD,
    TRACES,
    WEIGHTS,
    WORKLOAD,
)
from recloom.train import Hook
from recloom.train.hooks.profile import REQUEST, USUAL_STEPS


class JobHooks:
    """Making them writes nothing, so a mistake in them shows before the data is read."""

    def __init__(self, config: Config, folder: Path) -> None:
        training, run = config.training, config.run
        self.best = train.BestWeights(folder / WEIGHTS)
        self.time_limit = train.TimeLimit(60 * run.minutes) if run.minutes else None
        profiled = replace(USUAL_STEPS, active=run.profile_steps) if run.profile else None
        hooks = [
            train.ProgressBar(),
            train.ModelSummary() if run.summary else None,
            train.LogLines(["loss", *(f"{label}/auc" for label in config.data.labels)]),
            train.NonFiniteGuard(),
            train.History(folder / HISTORY, every=run.log_every),
            train.TensorBoard(folder / TENSORBOARD, every=run.log_every)
            if run.tensorboard
            else None,
            train.Predictions(folder / PREDICTIONS) if run.predictions else None,
            train.WeightAverage(training.average_decay) if training.average_decay else None,
            train.EarlyStopping(patience=training.patience),
            self.best,
            BestCurves(folder / BEST),
            self.time_limit,
            train.Profile(folder / TRACES, profiled, request=folder / REQUEST),
            _workload_hook(run, folder) if run.record_workload else None,
            *map(_users_hook, run.hooks),
            train.Checkpoint(
                folder / CHECKPOINTS, every=run.checkpoint_every or None, keep=run.keep_checkpoints
            ),
        ]
        self.all = [hook for hook in hooks if hook is not None]


def _workload_hook(run: RunSettings, folder: Path) -> Hook:
    if 0 < run.record_end < run.record_start:
        raise UserError("run.record_end is before run.record_start. Raise it, or set it to 0.")
    return train.RecordWorkload(
        folder / WORKLOAD,
        start=run.record_start,
        end=run.record_end or None,
        interval=run.record_interval,
    )


def _users_hook(settings: HookSettings) -> Hook:
    path, where = settings.path, f"run.hooks: {settings.path!r}"
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise UserError(f"{where} is not an import path. Write it as 'my_module:MyHook'.")
    # Unlike `python -m`, an installed command does not look in the current folder.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
        importlib.invalidate_caches()
    try:
        kind = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise UserError(
            f"{where} cannot be imported ({error}). Put the module in the current folder or on "
            "PYTHONPATH."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, Hook)) or issubclass(
        kind, train.Checkpoint
    ):
        raise UserError(
            f"{where} must name a subclass of recloom.train.Hook, other than Checkpoint. Check "
            f"that {module} defines it."
        )
    try:
        inspect.signature(kind).bind(**settings.args)
    except TypeError as error:
        raise UserError(
            f"{where}: {error}. Give its arguments as args = {{ name = value }}."
        ) from None
    try:
        return kind(**settings.args)
    except ValueError as error:
        raise UserError(f"{where} refuses its args: {error}") from None
