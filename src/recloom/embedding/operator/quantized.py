"""Rowwise int8 and int4 tables for inference."""

import copy
import dataclasses
from typing import overload

import torch
from torch import nn

from recloom._torch import memory
from recloom.embedding.kernels import reference
from recloom.embedding.kernels.interface import Kernels, Lookups, Tables, quantized_row_bytes
from recloom.embedding.operator.base import Operator
from recloom.embedding.operator.batched import BatchedEmbedding, operators_in
from recloom.embedding.operator.library import NO_QUANTIZED_GRADIENT
from recloom.embedding.store.memory import MemoryStore
from recloom.embedding.store.table import Table

_BLOCK_ELEMENTS = 1 << 22  # a table is encoded in blocks, so that no float32 copy of it is made


class QuantizedEmbedding(Operator):
    """A frozen copy of a `BatchedEmbedding` at 8 or 4 bits a value, called in the same way."""

    def __init__(self, source: BatchedEmbedding, bits: int = 8) -> None:
        if bits not in (4, 8) or not isinstance(bits, int):
            raise ValueError(f"bits must be 8 or 4, got {bits!r}.")
        if source._has_index:
            raise ValueError(
                "Dynamic and cached tables cannot be quantized. Copy their rows to plain ones."
            )
        if any(source._table_module(table.name).is_shard for table in source.tables):
            raise ValueError("A sharded model cannot be quantized. Load it in one process first.")
        in_memory = tuple(dataclasses.replace(table, path=None) for table in source.tables)
        features = dataclasses.replace(source._features, tables=in_memory)
        super().__init__(
            features, source.index_dtype, source.offset_dtype, source.bad_ids, source.kernels
        )
        self._bits = bits
        self._formats = {torch.uint8: bits}
        self._output_dtype = source._output_dtype
        for table in in_memory:
            codes = _encode(table, source.weight(table.name).detach(), bits)
            self._add_table(MemoryStore(table), codes)

    @property
    def bits(self) -> int:
        return self._bits

    def weight(self, name: str) -> torch.Tensor:
        """Return a float32 copy of the values that a table stands for."""
        module = self._table_module(name)
        return reference.decode(module.weight, self._bits, module.table.dim)

    def _look_up(
        self,
        kernels: Kernels,
        lookups: Lookups,
        tables: Tables,
        per_sample_weights: torch.Tensor | None,
    ) -> torch.Tensor:
        wants_gradient = per_sample_weights is not None and per_sample_weights.requires_grad
        if wants_gradient and torch.is_grad_enabled():
            raise RuntimeError(NO_QUANTIZED_GRADIENT)
        return kernels.forward(lookups, tables)


@overload
def quantize(module: BatchedEmbedding, bits: int = 8) -> QuantizedEmbedding: ...
@overload
def quantize(module: nn.Module, bits: int = 8) -> nn.Module: ...
def quantize(module: nn.Module, bits: int = 8) -> nn.Module:
    """Return a copy of `module` in which every `BatchedEmbedding` is a `QuantizedEmbedding`.

    A table on the meta device becomes one of zeros on the CPU, ready for `load_state_dict`.
    """
    operators = operators_in(module)
    if not operators:
        raise ValueError(f"{type(module).__name__} holds no BatchedEmbedding to quantize.")
    if any(operator._is_borrowed for operator in operators):
        raise ValueError("Replaced modules cannot be quantized. Use from_modules for them instead.")
    # deepcopy takes what is in its memo as already copied, so the float tables never are.
    return copy.deepcopy(module, {id(op): QuantizedEmbedding(op, bits) for op in operators})


def _encode(table: Table, weight: torch.Tensor, bits: int) -> torch.Tensor:
    shape = (table.rows, quantized_row_bytes(table.dim, bits))
    if weight.is_meta:
        return memory.zeros(shape, torch.uint8, torch.device("cpu"))
    result = memory.zeros(shape, torch.uint8, weight.device)
    top = 2**bits - 1
    height = max(1, _BLOCK_ELEMENTS // table.dim)
    for source, target in zip(weight.split(height), result.split(height), strict=True):
        values = source.float()
        # The codes are chosen for the rounded bias and scale, which are what decoding will use.
        bias = values.amin(1, keepdim=True).half()
        scale = ((values.amax(1, keepdim=True) - bias.float()) / top).half()
        header = torch.cat([scale, bias], dim=1)
        if not header.isfinite().all():
            raise ValueError(
                f"Table {table.name!r} holds NaN, infinity or values beyond float16's range, "
                "which a quantized row cannot store. Check whether training diverged."
            )
        steps = (values - bias.float()) / torch.where(scale == 0, 1, scale.float())
        codes = steps.round().clamp(0, top).to(torch.uint8)
        if bits == 4:
            codes = nn.functional.pad(codes, (0, table.dim % 2))
            codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
        target.copy_(torch.cat([header.view(torch.uint8), codes], dim=1))
    return result
