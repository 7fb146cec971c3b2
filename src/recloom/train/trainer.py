"""The training loop."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, Protocol

import torch
from torch import nn

from recloom.train.hook import Hook
from recloom.train.run import LoopState, Phase, Run, StepResult


class Metrics(Protocol):
    """What the loop needs of its metrics. `recloom.metrics.MetricSet` is one."""

    def reset(self) -> None: ...
    def update(self, output: Any, target: Any, /) -> None: ...
    def compute(self) -> dict[str, float]: ...


class Trainer:
    """Trains a module. All else, from the progress bar to checkpoints, is a hook.

        def step(model, batch):
            x, y = batch
            return StepResult(functional.mse_loss(model(x), y), rows=len(x))

        Trainer(model, step, [optimizer], hooks=[ProgressBar()]).fit(batches, epochs=3)

    Args:
        model: Any module.
        step: Runs the model on a batch and computes the loss.
        optimizers: All are stepped after every training batch.
        metrics: Given the output and target of every validation batch.
        hooks: Called in this order.
    """

    def __init__(
        self,
        model: nn.Module,
        step: Callable[[nn.Module, Any], StepResult],
        optimizers: Sequence[torch.optim.Optimizer],
        *,
        metrics: Metrics | None = None,
        hooks: Iterable[Hook] = (),
    ) -> None:
        self._model, self._step, self._optimizers = model, step, tuple(optimizers)
        self._metrics, self._hooks = metrics, tuple(hooks)

    def fit(
        self, train: Iterable[Any], valid: Iterable[Any] | None = None, *, epochs: int = 1
    ) -> Run:
        """Go through `train`, and then `valid`, once per epoch."""
        if epochs < 1:
            raise ValueError(f"epochs must be at least 1, got {epochs}.")
        state = LoopState()
        run = Run(self._model, self._optimizers, epochs, state)
        try:
            for hook in self._hooks:
                hook.on_start(run)
            while state.epoch < epochs and not run.stopping:
                state.epoch += 1
                self._run_phase(run, state, "train", train)
                if valid is not None:
                    self._run_phase(run, state, "valid", valid)
            for hook in self._hooks:
                hook.on_end(run)
        except BaseException as error:
            for hook in self._hooks:
                try:
                    hook.on_exception(run)
                except Exception as failure:  # the other hooks must still get to clean up
                    error.add_note(f"{type(hook).__name__}.on_exception also failed: {failure!r}")
            raise
        return run

    def _run_phase(self, run: Run, state: LoopState, phase: Phase, batches: Iterable[Any]) -> None:
        training = phase == "train"
        metrics = None if training else self._metrics
        state.phase, state.batches_done = phase, 0
        state.batch_count = _length(batches)
        self._model.train(training)
        if metrics is not None:
            metrics.reset()
        for hook in self._hooks:
            hook.on_phase_start(run)

        loss: torch.Tensor | float = 0.0
        rows = 0
        for batch in batches:
            with torch.set_grad_enabled(training):
                result = self._step(self._model, batch)
            if training:
                self._learn(result.loss)
                state.step += 1
            elif metrics is not None:
                metrics.update(result.output, result.target)
            state.last_batch = result = result._replace(loss=result.loss.detach())
            state.batches_done += 1
            loss, rows = loss + result.loss.double() * result.rows, rows + result.rows
            for hook in self._hooks:
                hook.on_step(run)
            if training and run.stopping:
                break
        if not state.batches_done:
            raise ValueError(
                f"There were no {phase} batches in epoch {state.epoch}. Pass something that can "
                "be iterated once per epoch, such as a list or a DataLoader, not a generator."
            )

        state.metrics = {"loss": float(loss) / rows if rows else torch.nan}
        if metrics is not None:
            state.metrics |= metrics.compute()
        for hook in self._hooks:
            hook.on_phase_end(run)

    def _learn(self, loss: torch.Tensor) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in self._optimizers:
            optimizer.step()


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a dataset without a length
        return None
