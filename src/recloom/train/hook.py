"""The points at which the loop can be extended."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from recloom.train.run import Run


class Hook:
    """A hook extends the loop. Override the methods that you need.

    Attributes:
        state: What must survive a resume, as a dataclass or a `SimpleNamespace` of numbers, text,
            tensors and containers of them. A field that a checkpoint lacks keeps its default.
        order: Hooks are called by rising `order`, and then in the order in which they were given.
        every_rank: With a sharded model, whether it runs on all ranks, or only on rank 0.
    """

    state: Any = None
    order: ClassVar[int] = 0
    every_rank: ClassVar[bool] = True

    def on_start(self, run: Run) -> None:
        """This is called before any training. On a resume, all state has been restored."""

    def on_phase_start(self, run: Run) -> None:
        """A stretch of training, or a validation, begins. A resume does not repeat this."""

    def on_backward(self, run: Run) -> None:
        """A step's gradients are complete. Clipping and the optimizers come next."""

    def on_step(self, run: Run) -> None:
        """A batch of either phase is done. In training, the optimizers have had their turn."""

    def on_phase_end(self, run: Run) -> None:
        """A phase has ended, and `run.metrics` holds its results."""

    def on_end(self, run: Run) -> None:
        """The last epoch is done, or a hook has stopped the run."""

    def on_exception(self, run: Run) -> None:
        """An error or an interrupt, `run.exception`, has ended the run. It is raised afterwards."""

    def state_dict(self) -> dict[str, Any]:
        """Return the fields of `state`. To save other things, override this and its inverse."""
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
