"""Setting up a run, resuming it, and cleaning up after it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom.embedding.optim.combined import separated
from recloom.errors import positive_number, whole_number
from recloom.sharding import ShardedModel
from recloom.sharding.internals import group_of
from recloom.sharding.operator import ShardedEmbedding
from recloom.train.hook import Hook
from recloom.train.hooks.checkpoint import Checkpoint
from recloom.train.hooks.log_lines import LogLines
from recloom.train.hooks.non_finite_guard import NonFiniteGuard
from recloom.train.hooks.progress_bar import ProgressBar
from recloom.train.loop import Loop
from recloom.train.run import Run
from recloom.train.schedules import Schedule
from recloom.train.setup import Metrics, Setup, StepFunction
from recloom.train.transfer import Transfer


class Trainer:
    """Trains a module. Hooks ask for all else, from the progress bar to checkpoints.

        def step(model, batch):
            x, y = batch
            return StepResult(functional.mse_loss(model(x), y), rows=len(x))

        Trainer(model, step, [optimizer]).fit(batches, epochs=3)

    Args:
        model: Any module, or what `recloom.sharding.shard` has made of one.
        step: Runs the model on a batch, and returns the loss or a `StepResult`.
        optimizers: Dense and sparse alike.
        hooks: By default `ProgressBar`, `LogLines` and `NonFiniteGuard`.
        metrics: Given the output and target of each validation batch.
        train_metrics: Likewise in training. They are reset each epoch.
        schedule: A factor on the learning rates by progress, or one (or None) for each optimizer.
        accumulate: How many batches make one optimizer step.
        clip_norm: The most that the norm of all gradients together may be, tables included.
        autocast: `torch.bfloat16` runs the step function under autocast.
        validate_every: Validate after each so many steps, and not after each epoch.
        device: Move each batch there, ahead of the step function. The model must be there already.
    """

    def __init__(
        self,
        model: nn.Module,
        step: StepFunction,
        optimizers: torch.optim.Optimizer | Iterable[torch.optim.Optimizer],
        *,
        hooks: Iterable[Hook] | None = None,
        metrics: Metrics | None = None,
        train_metrics: Metrics | None = None,
        schedule: Schedule | Sequence[Schedule | None] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        autocast: torch.dtype | None = None,
        validate_every: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        every = separated(optimizers)
        hooks = [ProgressBar(), LogLines(), NonFiniteGuard()] if hooks is None else list(hooks)
        for hook in hooks:
            if not isinstance(hook, Hook):
                raise TypeError(f"Each hook must be an instance of a Hook subclass, got {hook!r}.")
        checkpoints = [hook for hook in hooks if isinstance(hook, Checkpoint)]
        if len(checkpoints) > 1:
            raise ValueError("Pass one Checkpoint hook, so that it is clear what a resume loads.")
        schedules = list(schedule) if isinstance(schedule, Sequence) else [schedule] * len(every)
        if len(schedules) != len(every) or not all(s is None or callable(s) for s in schedules):
            raise ValueError(
                "schedule must be a function of progress, or a list with one for each optimizer. "
                "recloom.train.schedules has the usual ones."
            )
        if autocast not in (None, torch.bfloat16):
            raise ValueError(f"autocast must be torch.bfloat16 or None, got {autocast!r}.")
        if metrics is not None and metrics is train_metrics:
            raise ValueError("metrics and train_metrics must be two objects; make another.")
        module, group = model, ProcessGroup()
        if isinstance(model, ShardedModel):
            module, group = model.module, group_of(model)
            hooks = [hook for hook in hooks if hook.every_rank or not group.rank]
            device = device or (group.device if group.device.type != "cpu" else None)
        elif any(isinstance(child, ShardedEmbedding) for child in model.modules()):
            raise ValueError(
                "The model's tables are sharded. Pass what shard() has returned, as it is. To "
                "compile it, call model.module.compile()."
            )
        self._hooks = sorted(hooks, key=lambda hook: hook.order)
        self._checkpoint = checkpoints[0] if checkpoints else None
        self._setup = Setup(
            model,
            module,
            group,
            step,
            every,
            metrics,
            train_metrics,
            schedules,
            whole_number("accumulate", accumulate),
            None if clip_norm is None else positive_number("clip_norm", clip_norm),
            autocast,
            None if validate_every is None else whole_number("validate_every", validate_every),
            transfer=None if device is None else Transfer(torch.device(device)),
        )

    def fit(
        self,
        train: Iterable[Any],
        valid: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        resume: bool = False,
        validate_first: bool = False,
    ) -> Run:
        """Train until the epochs or the steps are done, or a hook stops it.

        Args:
            train: Iterated once per epoch.
            valid: Iterated once per validation.
            epochs: By default 1, or as many as `steps` takes.
            steps: The most optimizer steps.
            resume: Go on from the `Checkpoint` hook's newest checkpoint, if it has one.
            validate_first: Validate the starting weights too, as epoch 0, so that they stay the
                best if nothing beats them. A resumed run does as it was first told.
        """
        steps = None if steps is None else whole_number("steps", steps)
        epochs = (None if steps else 1) if epochs is None else whole_number("epochs", epochs)
        loop = Loop(self._setup, self._hooks, self._checkpoint, train, valid, epochs, steps)
        if resume and self._checkpoint is None:
            raise ValueError("There is nothing to resume from. Add the hook Checkpoint(folder).")
        if any(self._setup.schedules) and loop.train.count is None and steps is None:
            raise ValueError("A schedule needs an end, and the batches have no len(). Pass steps.")
        if self._setup.validate_every and valid is None:
            raise ValueError("validate_every needs validation batches: fit(train, valid).")
        if validate_first and valid is None:
            raise ValueError("validate_first needs validation batches: fit(train, valid).")
        loop.go(resume=resume, validate_first=validate_first)
        return loop.run
