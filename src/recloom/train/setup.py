"""What a run is made of."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom.profiler import annotate
from recloom.sharding import ShardedModel
from recloom.sharding.internals import call_count
from recloom.train.schedules import Schedule
from recloom.train.state import StepResult
from recloom.train.transfer import Transfer

StepFunction = Callable[[Any, Any], StepResult | torch.Tensor]


class Metrics(Protocol):
    """What the loop needs of its metrics. `recloom.metrics.MetricSet` is one."""

    def reset(self) -> None: ...
    def update(self, output: Any, target: Any, /) -> None: ...
    def compute(self) -> dict[str, float]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Setup:
    """This holds `Trainer`'s checked arguments, except the hooks, which see it through `Run`."""

    outer: nn.Module  # what the step function gets
    model: nn.Module  # the same or, if that is a ShardedModel, the module in it
    process_group: ProcessGroup
    step: StepFunction
    optimizers: Sequence[torch.optim.Optimizer]
    metrics: Metrics | None
    train_metrics: Metrics | None
    schedules: Sequence[Schedule | None]  # one for each optimizer
    accumulate: int
    clip_norm: float | None
    autocast: torch.dtype | None
    validate_every: int | None
    transfer: Transfer | None

    def send_ahead(self, batch: Any) -> Any:
        """Move a coming batch of a sharded model, and start the exchange of its ids."""
        assert isinstance(self.outer, ShardedModel)
        batch = batch if self.transfer is None else self.transfer(batch)
        self.outer.prefetch(batch)
        return batch

    @annotate("recloom.forward")
    def forward(self, batch: Any) -> StepResult:
        if self.transfer is not None:
            batch = self.transfer(batch)
        sharded = self.outer if isinstance(self.outer, ShardedModel) else None
        calls = None if sharded is None else call_count(sharded)
        if self.autocast is None:
            result = self.step(self.outer, batch)
        else:
            with self._autocast():
                result = self.step(self.outer, batch)
        if sharded is not None and calls == call_count(sharded):
            raise RuntimeError(
                "The step function must call the sharded model itself. Through its parts, the "
                "ranks' dense gradients would not be averaged."
            )
        if isinstance(result, torch.Tensor):
            result = StepResult(result)
        if not (isinstance(result, StepResult) and isinstance(result.loss, torch.Tensor)):
            raise TypeError(
                "The step function must return the loss as a tensor, or a StepResult that holds "
                f"one, not {type(getattr(result, 'loss', result)).__name__}."
            )
        if result.loss.numel() != 1:
            raise ValueError(f"The loss has shape {list(result.loss.shape)}. Return its mean().")
        return result if type(result.rows) is int else result._replace(rows=int(result.rows))

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        parameter = next(self.model.parameters(), None)
        return torch.autocast("cpu" if parameter is None else parameter.device.type, self.autocast)
