"""The hooks that a config asks for."""

from dataclasses import replace
from pathlib import Path

from recloom import train
from recloom.errors import UserError
from recloom.job.config import Config, HookSettings, RunSettings
from recloom.job.importing import built, users_class
from recloom.job.report.facts import BestCurves
from recloom.job.run_files import (
    BEST,
    CHECKPOINTS,
    HEADLINES,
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
    def __init__(self, config: Config, folder: Path, chosen: list[Hook]) -> None:
        """`chosen` is from `chosen_hooks`."""
        training, run = config.training, config.run
        self.best = train.BestWeights(folder / WEIGHTS)
        self.time_limit = train.TimeLimit(60 * run.max_minutes) if run.max_minutes else None
        profiled = replace(USUAL_STEPS, active=run.profile_steps) if run.profile else None
        kinds = {name: label.kind for name, label in config.labels.items()}
        headlines = [f"{name}/{HEADLINES[kind]}" for name, kind in kinds.items()]
        hooks = [
            train.ProgressBar(),
            train.ModelSummary() if run.summary else None,
            train.LogLines(["loss", *headlines]),
            train.NonFiniteGuard(),
            train.History(folder / HISTORY, every=run.log_every),
            train.Predictions(folder / PREDICTIONS) if run.predictions else None,
            train.WeightAverage(training.average_decay) if training.average_decay else None,
            train.EarlyStopping(patience=training.patience),
            self.best,
            BestCurves(folder / BEST, [name for name in kinds if kinds[name] == "binary"]),
            self.time_limit,
            train.Profile(folder / TRACES, profiled, request=folder / REQUEST),
            *chosen,
            train.Checkpoint(
                folder / CHECKPOINTS, every=run.checkpoint_every or None, keep=run.keep_checkpoints
            ),
        ]
        self.all = [hook for hook in hooks if hook is not None]


def chosen_hooks(run: RunSettings, folder: Path) -> list[Hook]:
    """Those that may be refused. Making them writes nothing, so it can come first."""
    hooks = [_workload_hook(run, folder)] if run.record_workload else []
    if run.tensorboard:
        hooks.append(train.TensorBoard(folder / TENSORBOARD, every=run.log_every))
    return [*hooks, *map(_users_hook, run.hooks)]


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
    kind, where = users_class(settings.path, Hook, "run.hooks"), f"run.hooks: {settings.path!r}"
    if issubclass(kind, train.Checkpoint):
        raise UserError(f"{where} is a Checkpoint, and a job has its own. Remove it.")
    return built(kind, where, args=settings.args)
