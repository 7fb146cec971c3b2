"""The loop's variables, and what a step function returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from signal import Signals
from typing import Any, Literal, NamedTuple

import torch

from recloom._torch.devices import where_float64_works

Phase = Literal["train", "valid"]


class StepResult(NamedTuple):
    """What a step function returns for one batch."""

    loss: torch.Tensor  # the mean over the batch
    output: Any = None  # with `target`, goes to the metrics
    target: Any = None
    rows: int = 1  # the batch's weight in the phase's loss, and among accumulated batches
    metric_inputs: Mapping[str, Any] | None = None  # more keywords for the metrics' `update`


class LastBatch(NamedTuple):
    """The batch that has just run. Its tensors are detached."""

    loss: torch.Tensor
    output: Any
    target: Any
    data: Any  # the batch itself
    rows: int
    fetch_seconds: float  # spent waiting for it


@dataclass
class Mean:
    """A phase's loss. On a GPU the total stays there, so that the loop never waits for it."""

    total: float | torch.Tensor = 0.0
    rows: int = 0

    def add(self, loss: torch.Tensor, rows: int) -> None:
        if rows:  # the mean loss of no rows may well be NaN
            loss = where_float64_works(loss)
            self.total = self.total + (loss.item() if loss.is_cpu else loss.double()) * rows
            self.rows += rows

    def value(self) -> float:
        return float(self.total) / self.rows if self.rows else torch.nan


@dataclass
class Position:
    """How far the run has come. A checkpoint holds all of this."""

    epoch: int = 0
    step: int = 0
    batches: int = 0  # of this epoch's training
    epoch_done: bool = True
    training: bool = False  # between a training phase's start and its end
    validated_step: int = 0  # -1 while the starting weights wait for their validation
    validates_first: bool = False
    stopped: bool = False  # for good
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def has_validated(self) -> bool:
        return self.validated_step >= (0 if self.validates_first else 1)


@dataclass
class LoopState:
    """Hooks see this only through `Run`."""

    position: Position = field(default_factory=Position)
    train_loss: Mean = field(default_factory=Mean)
    phase: Phase = "train"
    valid_batches: int = 0
    last_batch: LastBatch | None = None
    accumulating: bool = False
    paused: bool = False  # stopped, but a resume goes on
    # With several ranks, these two wait until all have heard of them.
    wants_pause: bool = False
    wants_stop: bool = False
    signal: Signals | None = None  # that any of several ranks has received
    may_resume: bool = False  # it was asked to, but may have found no checkpoint
    resumed: bool = False
    exception: BaseException | None = None
    # A checkpoint that is taken during a validation leads to its start, so it holds these.
    hooks_before_validation: dict[str, Any] | None = None
