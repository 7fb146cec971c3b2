"""What happens between backward and the optimizer's step."""

import threading
import warnings
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from recloom.embedding.inputs import plain
from recloom.embedding.kernels.interface import Gradient, Kernels, Lookups
from recloom.embedding.layout import Features

_PATIENCE = 100  # backward passes without a step, before a warning


class PendingGradients:
    """An operator's gradients that wait for a step. It plays the part of the tables' `.grad`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Each optimizer, and the tables that it trains.
        self.owners: weakref.WeakKeyDictionary[object, frozenset[int]] = weakref.WeakKeyDictionary()
        # Each gradient, and the tables that have yet to use it.
        self._waiting: list[tuple[Gradient, frozenset[int]]] = []
        self._passes_since_step = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PendingGradients, ()  # like `.grad`, left behind by a copy of the module

    def add(self, gradient: Gradient, tables: frozenset[int]) -> None:
        with self.lock:
            if orphans := tables.difference(*self.owners.values()):
                raise _no_optimizer_error(gradient.lookups.layout.features, min(orphans))
            self._waiting.append((gradient, tables))
            self._passes_since_step += 1
            if max(self._passes_since_step, len(self._waiting)) == _PATIENCE:
                name = gradient.lookups.layout.features.tables[min(self._waiting[0][1])].name
                warnings.warn(
                    f"Table {name!r} has had {_PATIENCE} backward passes and no update. Call "
                    "step() on its sparse optimizer too, unless you mean to accumulate so many.",
                    stacklevel=1,
                )

    def waiting_for(self, tables: Collection[int]) -> list[tuple[list[Gradient], list[int]]]:
        """The tables that have gradients, grouped by which they have."""
        if len(self._waiting) == 1:
            gradient, waiting = self._waiting[0]
            found = [table for table in tables if table in waiting]
            return [([gradient], found)] if found else []
        groups: dict[tuple[int, ...], list[int]] = {}
        for table in tables:
            key = tuple(i for i, (_, waiting) in enumerate(self._waiting) if table in waiting)
            groups.setdefault(key, []).append(table)
        return [([self._waiting[i][0] for i in key], found) for key, found in groups.items() if key]

    def clear(self, tables: Collection[int], *, applied: bool = False) -> None:
        with self.lock:
            left = [(gradient, waiting.difference(tables)) for gradient, waiting in self._waiting]
            self._waiting = [entry for entry in left if entry[1]]
            if applied:
                self._passes_since_step = 0


def _no_optimizer_error(features: Features, table: int) -> RuntimeError:
    name = features.tables[table].name
    return RuntimeError(
        f"Table {name!r} got a gradient, but no sparse optimizer trains it, and torch.optim's "
        "optimizers cannot. Before calling backward, create one, such as "
        "recloom.embedding.RowwiseAdagrad(model, lr=0.05), and call its step() too. To freeze "
        f"the table instead, call weight({name!r}).requires_grad_(False)."
    )


class Lookup(torch.autograd.Function):
    """The lookup as autograd sees it.

    The tables are not inputs, since they get no `.grad`. `anchor` stands in for them all, so that
    backward is reached at the cost of one edge.
    """

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor | None,
        per_sample_weights: torch.Tensor | None,
        kernels: Kernels,
        lookups: Lookups,
        tables: Sequence[torch.Tensor],
        pending: PendingGradients,
    ) -> torch.Tensor:
        ctx.kernels, ctx.lookups, ctx.pending = kernels, lookups, pending
        ctx.trainable = frozenset([i for i, table in enumerate(tables) if table.requires_grad])
        if ctx.needs_input_grad[1]:
            # Autograd then refuses a backward that comes after a step has changed these tables.
            # Detached views keep today's memory, whatever later happens to the parameters.
            ctx.save_for_backward(*[table.detach() for table in tables])
        return kernels.forward(lookups, tables, tuple([table.dtype for table in tables]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradient = ctx.kernels.keep_gradient(ctx.lookups, plain(output_gradient.to_dense()))
        weights_gradient = None
        if ctx.needs_input_grad[1]:
            tables = [plain(table) for table in ctx.saved_tensors]
            weights_gradient = ctx.kernels.weights_gradient(gradient, tables)
        # torch.autograd.grad(loss, per_sample_weights) passes through here too, and must leave
        # the tables' gradients alone.
        if ctx.trainable and torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
            ctx.pending.add(gradient, ctx.trainable)
        return None, weights_gradient, None, None, None, None
