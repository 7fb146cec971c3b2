"""What happens between backward and the optimizer's step."""

import threading
import warnings
import weakref
from collections.abc import Collection
from ctypes import string_at
from typing import Any, NamedTuple

import torch

from recloom.embedding.inputs import plain
from recloom.embedding.kernels.interface import Gradient, Kernels, Lookups, Tables
from recloom.embedding.layout import Features

_PATIENCE = 100  # backward passes without a step, before a warning

# Stands in the graph for all trainable tables, so that backward reaches them through one edge.
with torch.inference_mode(False):
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class PendingGradients:
    """An operator's gradients that wait for a step. It plays the part of the tables' `.grad`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Each optimizer, and the tables that it trains.
        self.owners: weakref.WeakKeyDictionary[object, frozenset[int]] = weakref.WeakKeyDictionary()
        # Each gradient, the tables that have yet to use it, and its seal.
        self._waiting: list[tuple[Gradient, frozenset[int], object]] = []
        self._passes_since_step = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PendingGradients, ()  # like `.grad`, left behind by a copy of the module

    def add(self, gradient: Gradient, tables: frozenset[int]) -> None:
        with self.lock:
            if orphans := tables.difference(*self.owners.values()):
                raise _no_optimizer_error(gradient.lookups.layout.features, min(orphans))
            self._waiting.append((gradient, tables, _seal(gradient.values)))
            self._passes_since_step += 1
            if max(self._passes_since_step, len(self._waiting)) == _PATIENCE:
                name = gradient.lookups.layout.features.tables[min(self._waiting[0][1])].name
                warnings.warn(
                    f"Table {name!r} has had {_PATIENCE} backward passes and no update. Call "
                    "step() on its sparse optimizer too, unless you mean to accumulate so many.",
                    stacklevel=1,
                )

    def waiting_for(self, tables: frozenset[int]) -> list[tuple[list[Gradient], frozenset[int]]]:
        """The tables that have gradients, grouped by which they have."""
        groups: list[tuple[list[Gradient], frozenset[int]]] = [([], tables)]
        for gradient, waiting, seal in self._waiting:
            if not tables.isdisjoint(waiting) and _seal(gradient.values) != seal:
                raise RuntimeError(
                    "The gradient of an embedding's output was changed in place between backward "
                    "and step, so no table was updated. Pass backward a clone of a buffer that "
                    "you reuse, or call output.register_hook(torch.clone)."
                )
            having = [([*found, gradient], group & waiting) for found, group in groups]
            lacking = [(found, group - waiting) for found, group in groups]
            groups = [entry for entry in having + lacking if entry[1]]
        return [entry for entry in groups if entry[0]]

    def clear(self, tables: Collection[int], *, applied: bool = False) -> None:
        with self.lock:
            left = [(g, waiting.difference(tables), seal) for g, waiting, seal in self._waiting]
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


def _holdable(values: torch.Tensor) -> torch.Tensor:
    """The output's gradient itself if a later change to it would be noticed, or else a copy.

    Always copying would add a sixth to a step with short bags.
    """
    values = plain(values.detach() if values.layout == torch.strided else values.to_dense())
    storage = values.untyped_storage()
    # Memory that NumPy or another process shares is not resizable, or is marked as shared. A slice
    # of a larger tensor shares its version counter with values that may rightly change.
    private = storage.resizable() and not (values.is_cpu and storage.is_shared())
    watchable = private and storage.nbytes() == values.nbytes and not values.is_inference()
    return values if watchable else values.clone()


def _seal(values: torch.Tensor) -> object:
    """Changes when the values do. The ends catch a refill through `.data`, which has no version."""
    size = min(values.nbytes, 256) if values.is_cpu else 0
    start = values.data_ptr()
    ends = (
        size and start and (string_at(start, size), string_at(start + values.nbytes - size, size))
    )
    return values._version, start, ends


class Call(NamedTuple):
    kernels: Kernels
    lookups: Lookups
    tables: Tables
    pending: PendingGradients
    trainable: frozenset[int]


class Lookup(torch.autograd.Function):
    """The lookup as autograd sees it. The tables are not inputs, since they get no `.grad`."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor | None, per_sample_weights: torch.Tensor | None, call: Call
    ) -> torch.Tensor:
        # As saved tensors, autograd frees the ids after backward even if the loss is kept, and
        # refuses to give the weights a gradient from tables that a step has since changed.
        lookups = call.lookups
        tables = call.tables.weights if ctx.needs_input_grad[1] else ()
        ctx.save_for_backward(lookups.rows, lookups.offsets, lookups.weights, *tables)
        ctx.rest = call.kernels, lookups.layout, lookups.skipped, *call[2:]
        return call.kernels.forward(call.lookups, call.tables)

    @staticmethod
    def backward(ctx: Any, output_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kernels, layout, skipped, tables, pending, trainable = ctx.rest
        rows, offsets, weights, *_ = ctx.saved_tensors
        lookups = Lookups(layout, rows, offsets, weights, skipped)
        gradient = Gradient(lookups, _holdable(output_gradient))
        weights_gradient = None
        if ctx.needs_input_grad[1]:
            if torch.is_grad_enabled():
                raise RuntimeError(
                    "per_sample_weights has no second derivative: drop create_graph."
                )
            weights_gradient = kernels.weights_gradient(gradient, tables)
            # torch.autograd.grad(loss, per_sample_weights) must leave the tables' gradients alone.
            if trainable and not torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
                return None, weights_gradient, None
        if trainable:
            pending.add(gradient, trainable)
        return None, weights_gradient, None
