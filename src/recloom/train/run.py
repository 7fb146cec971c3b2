"""What hooks can see of a training run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

Phase = Literal["train", "valid"]


class StepResult(NamedTuple):
    """What a step function returns for one batch."""

    loss: torch.Tensor
    output: Any = None  # with `target`, goes to the metrics
    target: Any = None
    rows: int = 1  # the batch's weight in the phase's mean loss


@dataclass
class LoopState:
    """The loop's own variables. Only the trainer holds this."""

    phase: Phase = "train"
    epoch: int = 0
    step: int = 0
    batches_done: int = 0
    batch_count: int | None = None
    last_batch: StepResult | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Run:
    """A read-only view of a run, and a way to end it."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        epochs: int,
        state: LoopState,
    ) -> None:
        self._model, self._optimizers, self._epochs = model, tuple(optimizers), epochs
        self._state = state
        self._stopping = False

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizers(self) -> tuple[torch.optim.Optimizer, ...]:
        return self._optimizers

    @property
    def epochs(self) -> int:
        """The most epochs that will run."""
        return self._epochs

    @property
    def epoch(self) -> int:
        """Counted from 1."""
        return self._state.epoch

    @property
    def phase(self) -> Phase:
        return self._state.phase

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._state.step

    @property
    def batches_done(self) -> int:
        """In this phase."""
        return self._state.batches_done

    @property
    def batch_count(self) -> int | None:
        """In this phase, if its batches have a length."""
        return self._state.batch_count

    @property
    def last_batch(self) -> StepResult | None:
        """With the loss detached."""
        return self._state.last_batch

    @property
    def metrics(self) -> Mapping[str, float]:
        """Of the phase that ended last: its mean "loss" and, for validation, the metrics."""
        return MappingProxyType(self._state.metrics)

    @property
    def stopping(self) -> bool:
        return self._stopping

    def stop(self) -> None:
        """End training after this step. Validation still runs to its end. It cannot be undone."""
        self._stopping = True
