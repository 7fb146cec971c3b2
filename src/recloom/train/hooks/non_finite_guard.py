"""Stopping before NaN or infinity reaches a weight."""

import math

from recloom.profiler import annotate
from recloom.train import gradients
from recloom.train.finite import all_finite
from recloom.train.hook import Hook
from recloom.train.run import Run


class NonFiniteGuard(Hook):
    """Raises `FloatingPointError` for a training loss or a gradient that is not finite.

    That happens before any optimizer steps, and no checkpoint is taken after it. On a GPU, it
    waits for the device once a step.
    """

    order = 10  # after hooks that change gradients

    def on_step(self, run: Run) -> None:
        if run.accumulating:
            _check_loss(run)

    @annotate("recloom.hooks.guard")
    def on_backward(self, run: Run) -> None:
        _check_loss(run)
        optimizers = run.optimizers
        found = [*map(gradients.values, gradients.dense(optimizers))]
        for optimizer in gradients.sparse(optimizers):
            found += optimizer._gradient_sources()
        if not all_finite(found):
            raise _error(run, f"The gradient of {_culprit(run)} is not finite")


def _check_loss(run: Run) -> None:
    batch = run.last_batch
    if batch is not None and batch.rows and not math.isfinite(loss := batch.loss.item()):
        raise _error(run, f"The loss is {loss}")


def _culprit(run: Run) -> str:
    for name, parameter in run.model.named_parameters():
        if parameter.grad is not None and not gradients.values(parameter.grad).isfinite().all():
            return repr(name)
    return "the embeddings"


def _error(run: Run, problem: str) -> FloatingPointError:
    return FloatingPointError(
        f"{problem} at step {run.step + 1} (epoch {run.epoch}, batch {run.batches_done}), so no "
        "weight was updated. Lower the learning rates, or look for NaN in that batch."
    )
