"""Stopping before NaN or infinity reaches a weight."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from recloom.embedding import internals
from recloom.embedding.operator.base import Operator
from recloom.profiler import annotate
from recloom.train import gradients
from recloom.train.device_watch import DeviceWatch
from recloom.train.finite import all_finite
from recloom.train.hook import Hook
from recloom.train.run import Run


class NonFiniteGuard(Hook):
    """Raises `FloatingPointError` for a training loss or a gradient that is not finite.

    No optimizer applies that step, and no checkpoint is taken after it. On a GPU the error comes a
    few steps later, if the dense optimizers are `fused`; otherwise each step waits for the device.
    """

    order = 10  # after hooks that change gradients

    def __init__(self) -> None:
        self._watch: DeviceWatch | None = None
        self._chosen = False

    def on_start(self, run: Run) -> None:
        self._watch, self._chosen = None, False

    def on_step(self, run: Run) -> None:
        if run.accumulating:
            self._check(run, [])

    @annotate("recloom.hooks.guard")
    def on_backward(self, run: Run) -> None:
        optimizers = run.optimizers
        found = [*map(gradients.values, gradients.dense(optimizers))]
        for optimizer in gradients.sparse(optimizers):
            found += internals.gradient_sources(optimizer)
        self._check(run, found)

    def on_end(self, run: Run) -> None:
        if self._watch is not None:
            self._watch.close()

    def on_exception(self, run: Run) -> None:
        self.on_end(run)

    def _check(self, run: Run, found: list[torch.Tensor]) -> None:
        assert run.last_batch is not None
        loss, rows = run.last_batch.loss, run.last_batch.rows
        if not self._chosen and run.ranks == 1 and DeviceWatch.suits(run.optimizers, loss.device):
            self._watch = DeviceWatch(run.optimizers, loss.device)
        self._chosen = True
        if self._watch is not None:
            self._settle(wait=False)
            self._watch.add([loss if rows else loss.new_zeros(()), *found], _place(run))
        elif rows and not math.isfinite(value := loss.item()):
            error = _error(f"The loss is {value}", _place(run))
            if run.ranks > 1:
                error.add_note("If a rank's batch is empty, its step must return rows=0.")
            raise error
        elif run.process_group.maximum(not all_finite(found))[0]:
            raise _error(f"The gradient of {_culprit(run)} is not finite", _place(run))
        elif not loss.is_cpu:  # the wait is over already, and a bad id should stop this step too
            for operator in gradients.operators(run.optimizers):
                operator.synchronize()

    def _settle(self, *, wait: bool) -> None:
        if self._watch is not None and (place := self._watch.first_bad(wait=wait)):
            raise _error("The loss or a gradient is not finite", place)


def raise_deferred_errors(model: nn.Module, hooks: Iterable[Hook]) -> None:
    """Wait for a GPU and raise what it has found, as must be done before showing or saving results.

    Operators put off their errors of bad input, and guards theirs of values that are not finite.
    """
    for module in model.modules():
        if isinstance(module, Operator):
            module.synchronize()
    for hook in hooks:
        if isinstance(hook, NonFiniteGuard):
            hook._settle(wait=True)


def _culprit(run: Run) -> str:
    for name, parameter in run.model.named_parameters():
        if parameter.grad is not None and not gradients.values(parameter.grad).isfinite().all():
            return repr(name)
    return "the embeddings"


def _place(run: Run) -> str:
    return f"step {run.step + 1} (epoch {run.epoch}, batch {run.batches_done})"


def _error(problem: str, place: str) -> FloatingPointError:
    return FloatingPointError(
        f"{problem} at {place}, so no weight was updated. Lower the learning rates, or look for "
        "NaN in that batch."
    )
