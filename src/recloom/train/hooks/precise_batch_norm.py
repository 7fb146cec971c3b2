"""Batch-norm statistics that belong to the current weights."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom._torch import private
from recloom._torch.devices import where_float64_works
from recloom.errors import whole_number
from recloom.train.feed import Feed
from recloom.train.hook import Hook
from recloom.train.run import Run


class PreciseBatchNorm(Hook):
    """Before each validation, sets the running statistics to the true ones of some batches.

    A moving average lags behind the weights, and does not fit averaged weights at all. Without
    validation, this runs at the end of each epoch. Frozen layers are left alone.

    Args:
        batches: Training data. If it keeps its place or has persistent workers, not the object
            that `fit` is iterating.
        count: How many of them to use.
    """

    order = 30  # after `WeightAverage` has put its weights in

    def __init__(self, batches: Iterable[Any], count: int = 200) -> None:
        self._batches, self._count = batches, whole_number("count", count)

    def on_start(self, run: Run) -> None:
        if not _layers(run.model):
            raise ValueError("PreciseBatchNorm needs a model with batch-norm layers. Remove it.")

    def on_phase_start(self, run: Run) -> None:
        if run.phase == "valid":
            self._measure(run)

    def on_phase_end(self, run: Run) -> None:
        if not run.validates:
            self._measure(run)

    def _measure(self, run: Run) -> None:
        moments = {layer: _Moments() for layer in _layers(run.model)}
        with contextlib.ExitStack() as undo:
            for module in run.model.modules():
                undo.callback(setattr, module, "training", module.training)
                module.training = module in moments  # dropout stays off, as it will be in use
            for layer, own in moments.items():
                undo.enter_context(layer.register_forward_pre_hook(own.add))
                undo.callback(setattr, layer, "track_running_stats", True)
                layer.track_running_stats = False  # so an interruption leaves them as they were
            batches = undo.enter_context(contextlib.closing(iter(Feed(self._batches))))
            for batch, _ in itertools.islice(batches, self._count):
                run.forward(batch)
        for layer, own in moments.items():
            own.pool(layer.num_features, run.process_group)
        if not any(own.count for own in moments.values()):
            raise ValueError("PreciseBatchNorm got no batches. Give it a list or a DataLoader.")
        for layer, own in moments.items():
            if own.count and layer.running_mean is not None and layer.running_var is not None:
                layer.running_mean.copy_(own.mean)
                layer.running_var.copy_(own.squares / max(own.count - 1, 1))


def _layers(model: nn.Module) -> list[private.BatchNorm]:
    return [
        module
        for module in model.modules()
        if isinstance(module, private.BatchNorm)
        and module.track_running_stats
        and (module.weight is None or module.weight.requires_grad)
    ]


class _Moments:
    """Each channel's mean and sum of squared deviations, merged by Chan's formula."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self.squares: Any = 0.0

    def add(self, layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if (values := where_float64_works(inputs[0]).double()).numel():
            variance, mean = torch.var_mean(values, [0, *range(2, values.dim())], correction=0)
            count = values.numel() // values.shape[1]
            self._merge(count, mean, variance * count)

    def _merge(self, count: int, mean: torch.Tensor, squares: torch.Tensor) -> None:
        gap, share = mean - self.mean, count / (self.count + count)
        self.squares = self.squares + squares + gap * gap * self.count * share
        self.mean, self.count = self.mean + gap * share, self.count + count

    def pool(self, channels: int, group: ProcessGroup) -> None:
        """Become those of all ranks' rows."""
        if group.size == 1:
            return
        every = torch.zeros(group.size, 3, channels, dtype=torch.float64, device="cpu")
        for row, value in zip(
            every[group.rank], (self.count, self.mean, self.squares), strict=True
        ):
            row.copy_(torch.as_tensor(value, dtype=torch.float64))
        self.count, self.mean, self.squares = 0, 0.0, 0.0
        for counts, mean, squares in group.add_up(every):
            if counts[0]:
                self._merge(int(counts[0]), mean, squares)
