"""What hooks can see of a training run."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom._io.files import remove_partials
from recloom.train.feed import Feed
from recloom.train.setup import Setup
from recloom.train.state import LastBatch, LoopState, Phase, StepResult


class Run:
    """A read-only view of a run, and a way to end it."""

    __slots__ = ("_epochs", "_setup", "_state", "_steps", "_train", "_valid")

    def __init__(
        self,
        setup: Setup,
        state: LoopState,
        train: Feed,
        valid: Feed | None,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self._setup, self._state, self._train, self._valid = setup, state, train, valid
        self._epochs, self._steps = epochs, steps

    @property
    def model(self) -> nn.Module:
        return self._setup.model

    @property
    def optimizers(self) -> tuple[torch.optim.Optimizer, ...]:
        return tuple(self._setup.optimizers)

    @property
    def rank(self) -> int:
        """This process, from 0, if the model is sharded."""
        return self._setup.process_group.rank

    @property
    def ranks(self) -> int:
        return self._setup.process_group.size

    @property
    def process_group(self) -> ProcessGroup:
        """For Recloom's own hooks, which combine the ranks' results."""
        return self._setup.process_group

    @property
    def phase(self) -> Phase:
        return self._state.phase

    @property
    def epoch(self) -> int:
        """Counted from 1. It is 0 in a validation of the starting weights."""
        return self._state.position.epoch

    @property
    def epochs(self) -> int | None:
        """The most that will run; None if only the steps are limited."""
        return self._epochs

    @property
    def epoch_done(self) -> bool:
        """Whether the epoch's batches have run out."""
        return self._state.position.epoch_done

    @property
    def step(self) -> int:
        """Optimizer steps so far."""
        return self._state.position.step

    @property
    def progress(self) -> float:
        """From 0 to 1 over the whole run. It moves by epochs if nothing else can be counted."""
        position, count = self._state.position, self._train.count
        part = 1 if position.epoch_done else position.batches / count if count else 0
        by_epochs = (position.epoch - 1 + part) / self._epochs if self._epochs else 0
        return min(1.0, max(by_epochs, position.step / self._steps if self._steps else 0))

    @property
    def batches_done(self) -> int:
        """Of this epoch's training, or of this validation."""
        return self._state.position.batches if self.phase == "train" else self._state.valid_batches

    @property
    def batch_count(self) -> int | None:
        """Likewise, if the batches have a length."""
        return (self._train if self.phase == "train" or not self._valid else self._valid).count

    @property
    def last_batch(self) -> LastBatch | None:
        return self._state.last_batch

    @property
    def accumulating(self) -> bool:
        """Whether the last batch's gradients still wait for those of more batches."""
        return self._state.accumulating

    @property
    def metrics(self) -> Mapping[str, float]:
        """Of the phase that ended last: its mean "loss", and its metrics."""
        return MappingProxyType(self._state.position.metrics)

    @property
    def validates(self) -> bool:
        """Whether the run has validation batches."""
        return self._valid is not None

    @property
    def validation_due(self) -> bool:
        """Whether a validation comes before any more training."""
        position, every = self._state.position, self._setup.validate_every
        if self._valid is None or position.step == position.validated_step:
            return False
        # A pause leaves no mark on the run, but a run that has had no validation has no model.
        first = self._state.paused and not position.has_validated
        return first or self._finished or (position.step % every == 0 if every else self.epoch_done)

    @property
    def stopping(self) -> bool:
        """Whether training is at its end: a hook has asked, or the epochs or steps are done."""
        return self._state.paused or self._finished

    @property
    def _finished(self) -> bool:
        position = self._state.position
        return (
            position.stopped
            or (self._steps is not None and position.step >= self._steps)
            or (position.epoch_done and self._epochs is not None and position.epoch >= self._epochs)
        )

    @property
    def resumed(self) -> bool:
        """Whether the run started from a checkpoint."""
        return self._state.resumed

    @property
    def exception(self) -> BaseException | None:
        """What ended the run, in `on_exception`."""
        return self._state.exception

    def stop(self, *, resumable: bool = False) -> None:
        """End training after this step and a last validation. Nothing can undo it.

        A resume finds the run stopped too, unless the stop is `resumable`. Then it goes on as if
        there had been none, and the last validation is left out unless it would be the first.
        A stop on one rank reaches all of them, when the hooks before `Checkpoint` have been called.
        """
        if self.ranks > 1:
            self._state.wants_pause |= resumable
            self._state.wants_stop |= not resumable
        elif resumable:
            self._state.paused = True
        else:
            self._state.position.stopped = True

    def forward(self, batch: Any) -> StepResult:
        """Run the step function on a batch, without gradients, metrics or hooks."""
        with torch.no_grad():
            return self._setup.forward(batch)

    def claim(self, path: Path, *, early: bool = False) -> None:
        """Prepare a built-in hook's file, which is `early` if it can precede every checkpoint."""
        if self.rank:
            return
        if path.exists() and not (self._state.may_resume if early else self.resumed):
            raise FileExistsError(f"{path} already exists. Choose another path, or remove it.")
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partials(path.parent, path.name)
