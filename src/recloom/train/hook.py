"""The points at which the loop can be extended."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from recloom.train.run import Run


class Hook:
    """Override what you need.

    Attributes:
        state: What must survive a resume, as a dataclass or a `SimpleNamespace` of numbers, text,
            tensors and containers of them. A field that a checkpoint lacks keeps its default.
        order: Hooks are called by rising `order`, and then in the order in which they were given.
        every_rank: With a sharded model, whether it runs on all ranks, or only on rank 0.
    """

    state: Any = None
    order: ClassVar[int] = 0
    every_rank: ClassVar[bool] = True

    def on_start(self, run: "Run") -> None:
        """Before anything is trained; on a resume, after all state has been restored."""

    def on_phase_start(self, run: "Run") -> None:
        """Before a stretch of training, or a validation. A resume does not repeat it."""

    def on_backward(self, run: "Run") -> None:
        """When a step's gradients are complete, before clipping and the optimizers."""

    def on_step(self, run: "Run") -> None:
        """After each batch of either phase; in training, after the optimizers."""

    def on_phase_end(self, run: "Run") -> None:
        """When `run.metrics` holds the phase's results."""

    def on_end(self, run: "Run") -> None:
        """After the last epoch or a stop."""

    def on_exception(self, run: "Run") -> None:
        """On any error or interrupt, `run.exception`, which then goes on."""

    def _settle(self) -> None:
        """Wait for the device, and raise any error that this hook has put off."""

    def state_dict(self) -> dict[str, Any]:
        """The fields of `state`. Override this and `load_state_dict` to save something else."""
        if dataclasses.is_dataclass(self.state):
            return {f.name: getattr(self.state, f.name) for f in dataclasses.fields(self.state)}
        if isinstance(self.state, dict):
            return dict(self.state)
        if self.state is not None and not hasattr(self.state, "__dict__"):
            raise TypeError(
                f"{type(self).__name__}.state needs named fields. Use a dataclass or a dictionary."
            )
        return {} if self.state is None else dict(vars(self.state))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It gets the saved entries, and the current value of any that were not saved."""
        if dataclasses.is_dataclass(self.state):
            for name in self.state_dict().keys() & state.keys():
                object.__setattr__(self.state, name, state[name])  # it may be frozen
        elif self.state is not None:
            (self.state if isinstance(self.state, dict) else vars(self.state)).update(state)
