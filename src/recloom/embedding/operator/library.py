"""The lookup as `torch.library` operators, for `torch.compile` and `torch.export`.

Eager calls do not come this way, since the dispatcher would double the cost of a small one.

`recloom::lookup` is a function of its arguments alone, so an exported program needs no module. A
compiled model also passes its operator's `Handle`. Through that, backward leaves the gradient with
the operator for its sparse optimizer, as it does in eager.
"""

import functools
import secrets
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recloom.embedding.kernels import select
from recloom.embedding.kernels.faults import FaultLog
from recloom.embedding.kernels.interface import (
    Format,
    Gradient,
    Kernels,
    Lookups,
    Tables,
    Targets,
    quantized_row_bytes,
)
from recloom.embedding.kernels.layout import Features
from recloom.embedding.kernels.rules import Operand
from recloom.embedding.operator import inputs
from recloom.embedding.store.memory import MemoryStore
from recloom.embedding.store.table import TABLE_DTYPES
from recloom.profiler import annotate

NO_QUANTIZED_GRADIENT = (
    "Quantized tables give per_sample_weights no gradient. Call under torch.no_grad()."
)
_operators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_features = functools.lru_cache(maxsize=256)(Features.from_text)

# These describe a call: the tables, what they are, and the input.
_CALL = (
    "Tensor[] tables, str features, int bits, bool skips, str kernels, Tensor indices, "
    "Tensor offsets, Tensor? weights, SymInt[]? batch_sizes, Tensor? handle"
)


def new_handle(operator: object) -> Tensor:
    """Make the tensor whose value names an operator.

    As an input of the graph, it lets operators share compiled code. As one that wants a gradient,
    it keeps the call that stores the tables' gradient from being removed as unused.
    """
    _operators[number := secrets.randbits(52)] = operator
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.float64, device="cpu", requires_grad=True)


class _Call(NamedTuple):
    tables: Sequence[Tensor]
    features: str
    bits: int  # This is 0 for tables of floats.
    skips: bool
    kernels: Any
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    batch_sizes: Sequence[int] | None
    handle: Tensor | None

    @property
    def operator(self) -> Any:
        return None if self.handle is None else _operators.get(int(self.handle))

    def opened(self, *, again: bool) -> tuple[Kernels, Lookups, Tables]:
        """Check the call. In backward that happens `again`, and its bad ids are not counted."""
        operator, device = self.operator, self.tables[0].device
        rows = tuple(len(table) for table in self.tables)
        features = _features(self.features, rows) if operator is None else operator._features
        fault_log = FaultLog() if operator is None or again else operator._fault_log
        fault_log.poll()
        fault_log.skips, kernels = self.skips or again, select(self.kernels, device)
        given = self.indices, self.offsets, self.weights, self.batch_sizes
        lookups = inputs.check_call(kernels, features, fault_log, device, *given, False)
        if operator is None:
            fault_log.settle()
        return kernels, lookups, self._checked(features)

    def _checked(self, features: Features) -> Tables:
        formats: list[Format] = []
        for table, weight in zip(features.tables, self.tables, strict=True):
            width = quantized_row_bytes(table.dim, self.bits) if self.bits else table.dim
            dtypes = (torch.uint8,) if self.bits in (4, 8) else () if self.bits else TABLE_DTYPES
            fits = weight.shape == (table.rows, width) and weight.dtype in dtypes
            if not (fits and weight.device == self.tables[0].device):
                raise ValueError(
                    f"Table {table.name!r} must have {table.rows} rows of {width} values, a dtype "
                    f"in {list(dtypes)}, and the first table's device, but is {list(weight.shape)} "
                    f"{weight.dtype} on {weight.device}."
                )
            formats.append(self.bits or weight.dtype)
        weights = [inputs.plain(weight.detach()) for weight in self.tables]
        return Tables(features, weights, weights, formats, [*map(MemoryStore, features.tables)])

    def gradient(self, values: Tensor) -> tuple[Kernels, Gradient, Tables]:
        kernels, lookups, tables = self.opened(again=True)
        if values.shape != lookups.layout.shape or values.device != lookups.rows.device:
            raise ValueError(f"The gradient must be {lookups.layout.shape}, as the output was.")
        if lookups.deferred is not None and lookups.deferred.divisors is not None:
            kernels.forward(lookups, tables)  # On a GPU, this is what counts a mean's ids.
        return kernels, Gradient(lookups, inputs.plain(values.detach().float())), tables


@torch.library.custom_op("recloom::lookup", mutates_args=(), schema=f"({_CALL}) -> Tensor")
def lookup(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    with annotate("recloom.embedding_lookup", lookups=call.indices.numel()):
        kernels, lookups, tables = call.opened(again=False)
        output = kernels.forward(lookups, tables)
    for observer in getattr(call.operator, "_observers", ()):
        observer(lookups, call.indices.dtype, call.offsets.dtype)
    return output


@lookup.register_fake
def _(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    features = _features(call.features, (1,) * len(call.tables))
    bags = (call.offsets.shape[0] - 1) // len(features)
    if features.row_per_id:
        shape: list[Any] = [call.indices.shape[0], features.dims[0]]
    elif not features.pooled:
        shape = [torch.library.get_ctx().new_dynamic_size()]
    elif call.batch_sizes is None:
        shape = [bags, sum(features.dims)]
    else:
        shape = [sum(n * dim for n, dim in zip(call.batch_sizes, features.dims, strict=True))]
    return call.tables[0].new_empty(shape, dtype=torch.float32)


def _note_gradient(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
    state.gradient = g
    return w


@torch.library.custom_op(
    "recloom::tables_gradient", mutates_args=(), schema=f"(Tensor values, {_CALL}) -> Tensor[]"
)
def _tables_gradient(values: Tensor, *arguments: Any) -> list[Tensor]:
    """Give the dense gradients, which only a program without its operator needs."""
    kernels, gradient, tables = _Call(*arguments).gradient(values)
    sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in tables.weights]
    targets = Targets(tables, range(len(sums)), [{"gradient": each} for each in sums])
    kernels.update([gradient], targets, _note_gradient, {}, None)
    return [each.to(weight.dtype) for each, weight in zip(sums, tables.weights, strict=True)]


@_tables_gradient.register_fake
def _(values: Tensor, *arguments: Any) -> list[Tensor]:
    return [table.new_empty(table.shape) for table in _Call(*arguments).tables]


@torch.library.custom_op(
    "recloom::weights_gradient", mutates_args=(), schema=f"(Tensor values, {_CALL}) -> Tensor"
)
def _weights_gradient(values: Tensor, *arguments: Any) -> Tensor:
    kernels, gradient, tables = _Call(*arguments).gradient(values)
    return kernels.weights_gradient(gradient, tables)


@_weights_gradient.register_fake
def _(values: Tensor, *arguments: Any) -> Tensor:
    return values.new_empty(_Call(*arguments).indices.shape)


@torch.library.custom_op(
    "recloom::keep_gradient",
    mutates_args=(),
    schema="(Tensor values, Tensor indices, Tensor offsets, Tensor? weights, "
    "SymInt[]? batch_sizes, Tensor handle, Tensor unique) -> Tensor",
)
def _keep_gradient(values: Tensor, *given: Any) -> Tensor:
    """`unique` is a new tensor, without which two calls with equal arguments would be merged."""
    *given_input, handle, _ = given
    operator = _operators[int(handle)]
    tables, features = operator._checked_tables().weights, operator._features.text
    call = _Call(tables, features, 0, True, operator.kernels, *given_input, handle)  # type: ignore[call-arg]
    operator._keep(call.gradient(values)[1])
    return torch.zeros_like(handle)


@_keep_gradient.register_fake
def _(values: Tensor, *given: Any) -> Tensor:
    return torch.empty_like(given[-2])


def _set_up(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    call = _Call(*inputs)
    ctx.dense = any(table.requires_grad for table in call.tables)
    ctx.weighs = call.weights is not None and call.weights.requires_grad
    if call.bits and ctx.weighs:
        raise RuntimeError(NO_QUANTIZED_GRADIENT)
    # A step between this lookup and its backward is an error only if the old rows are needed.
    tables = call.tables if ctx.dense or ctx.weighs else ()
    ctx.save_for_backward(call.indices, call.offsets, call.weights, call.handle, *tables)
    ctx.described, ctx.batch_sizes, ctx.count = inputs[1:5], call.batch_sizes, len(call.tables)


def _backward(ctx: Any, values: Tensor) -> tuple[Any, ...]:
    indices, offsets, weights, handle, *tables = ctx.saved_tensors
    given = indices, offsets, weights, ctx.batch_sizes, handle
    call = tables, *ctx.described, *given
    of_tables = _tables_gradient(values, *call) if ctx.dense else [None] * ctx.count
    of_weights = _weights_gradient(values, *call).to(weights.dtype) if ctx.weighs else None
    of_handle = None
    if handle is not None and handle.requires_grad:
        of_handle = _keep_gradient(values, *given, torch.empty((), device="cpu"))
    return of_tables, *[None] * 6, of_weights, None, of_handle


lookup.register_autograd(_backward, setup_context=_set_up)
