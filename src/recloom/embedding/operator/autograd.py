"""The lookup as autograd sees it."""

import functools
from typing import Any, NamedTuple, Protocol

import torch

from recloom._torch import memory, private
from recloom._torch.uncompiled import uncompiled
from recloom.embedding.kernels.interface import Gradient, Lookups, Tables
from recloom.embedding.operator.inputs import plain
from recloom.embedding.operator.pending import seal
from recloom.profiler import annotate

# Stands in the graph for all trainable tables, which get no `.grad`, so that backward reaches
# them through one edge.
with torch.inference_mode(False):
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Reader(Protocol):
    """The part of `Kernels` that reads the tables."""

    def forward(self, lookups: Lookups, tables: Tables) -> torch.Tensor: ...
    def weights_gradient(self, gradient: Gradient, tables: Tables) -> torch.Tensor: ...


class Keeper(Protocol):
    """Takes a gradient at the end of a backward pass, as `PendingGradients` does."""

    def add(
        self,
        gradient: Gradient,
        sealed: object,
        tables: Tables,
        numbers: frozenset[int],
        pass_id: int,
    ) -> None: ...


class Call(NamedTuple):
    kernels: Reader
    lookups: Lookups
    tables: Tables
    pending: Keeper
    trainable: frozenset[int]


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor | None, per_sample_weights: torch.Tensor | None, call: Call
    ) -> torch.Tensor:
        # Not as saved tensors: a hook may replace those, and the kernels trust these.
        ctx.call = call
        ctx.versions = _versions(call.tables) if ctx.needs_input_grad[1] else None
        return call.kernels.forward(call.lookups, call.tables)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, values: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call: Call | None = ctx.call
        if call is None:
            raise RuntimeError("To go backward through a lookup twice, pass retain_graph=True.")
        if not private.backward_keeps_graph():
            ctx.call = None  # or a loss kept for logging would keep the ids too
        values = plain(values if values.layout == torch.strided else values.to_dense())
        gradient = Gradient(call.lookups, values.detach() if values.requires_grad else values)
        if ctx.versions is None:
            _keep(call, gradient)
            return None, None, None
        if torch.is_grad_enabled():
            raise RuntimeError("per_sample_weights has no second derivative: drop create_graph.")
        if ctx.versions != _versions(call.tables):
            raise RuntimeError(
                "A table was changed or moved between this lookup and its backward, which needs "
                "the old rows for the gradient of per_sample_weights. Call backward first."
            )
        # torch.autograd.grad(loss, per_sample_weights) must leave the tables' gradients alone.
        if call.trainable and private.backward_will_reach(ctx.next_functions[0][0]):
            _keep(call, gradient)
        with annotate("recloom.embedding_weights_gradient", lookups=call.lookups.rows.numel()):
            return None, call.kernels.weights_gradient(gradient, call.tables), None


_bare_lookup = private.bare_apply(Lookup)


def look_up(call: Call, per_sample_weights: torch.Tensor | None) -> torch.Tensor:
    apply = Lookup.apply if private.is_transforming() else _bare_lookup
    output: torch.Tensor = apply(ANCHOR if call.trainable else None, per_sample_weights, call)
    return output


def _versions(tables: Tables) -> list[tuple[int, int]]:
    return [(private.version_of(weight), weight.data_ptr()) for weight in tables.weights]


def _keep(call: Call, gradient: Gradient) -> None:
    """Hand the gradient over when the backward pass ends, and it is known who else holds it.

    It is copied only if it must be: always copying would add a sixth to a step with short bags.
    """
    if gradient.values.is_inference():  # such a tensor has no version to watch
        gradient = copied(gradient)
    sealed, pass_id = seal(gradient.values), private.backward_pass_id()
    private.call_after_backward(functools.partial(_hand_over, call, gradient, sealed, pass_id))


@uncompiled
def _hand_over(call: Call, gradient: Gradient, sealed: object, pass_id: int) -> None:
    if _is_shared(gradient.values) and seal(gradient.values) == sealed:
        gradient = copied(gradient)
        sealed = seal(gradient.values)
    call.pending.add(gradient, sealed, call.tables, call.trainable, pass_id)


def copied(gradient: Gradient) -> Gradient:
    with torch.inference_mode(False):
        values = gradient.values
        return gradient._replace(values=memory.like(values, values.shape).copy_(values))


def _is_shared(values: torch.Tensor) -> bool:
    """Whether others may rightly write to this memory: NumPy, a process, a parameter's `.grad`."""
    storage = values.untyped_storage()
    is_foreign = not (storage.resizable() or memory.is_pooled(storage))
    if is_foreign or (values.is_cpu and storage.is_shared()):
        return True
    # Our own holders are `values`, `storage` and, for a view, its base.
    own_holders = 2 + (private.base_of(values) is not None)
    return (
        storage.nbytes() > values.nbytes
        or private.storage_use_count(private.storage_id(storage)) > own_holders
    )
