"""Building a model whose tables get no memory until they have been divided."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from recloom._torch import private
from recloom.embedding.operator.batched import operators_in
from recloom.embedding.store.base import unallocated


class _Writes(private.TorchDispatchMode):
    """Notes the meta tensors that are written to. Their versions would miss a write to `.data`."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.is_mutating(func):
            for value in private.tree_leaves([args[:1], (kwargs or {}).get("out")]):
                if isinstance(value, torch.Tensor) and value.is_meta:
                    storage = value.untyped_storage()  # kept, so that no other gets its id
                    self.storages[private.storage_id(storage)] = storage
        return func(*args, **kwargs or {})


def build_unallocated(build: Callable[[], nn.Module]) -> nn.Module:
    with unallocated(), _Writes() as writes:
        module = build()
    if not isinstance(module, nn.Module):
        raise TypeError(f"shard needs an nn.Module, got {type(module).__name__}.")
    for operator in operators_in(module):
        for table in operator.tables:
            storage = operator.weight(table.name).untyped_storage()
            if private.storage_id(storage) in writes.storages:
                raise ValueError(
                    f"Table {table.name!r} was written to before it had memory. Use its "
                    "init_scale, set its values after shard(), or pass shard() the built model."
                )
    return module
