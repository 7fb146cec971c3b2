"""An operator over the weights of PyTorch's own modules, which keep them and their keys."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from recloom._torch import memory, private
from recloom.embedding.kernels import select
from recloom.embedding.kernels.interface import Gradient, Tables
from recloom.embedding.operator import inputs
from recloom.embedding.operator.base import TableModule
from recloom.embedding.operator.batched import BatchedEmbedding
from recloom.embedding.operator.torch_modules import TorchEmbedding
from recloom.embedding.store.memory import MemoryStore
from recloom.embedding.store.table import Table

_OWN_HOLDERS = 2  # They are the parameter, and the object that stands for its storage.


class BorrowedTable(TableModule):
    """Its owner saves, loads and draws the rows."""

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        pass

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        pass

    def reset_parameters(self) -> None:
        pass


class BorrowedEmbedding(BatchedEmbedding):
    """The model may also use a weight directly. That gradient joins those of the lookups.

    Args:
        owners: The modules, in the order of `tables`.
        names: The features'.
    """

    _is_borrowed = True

    def __init__(
        self,
        tables: Sequence[Table],
        owners: Sequence[TorchEmbedding],
        feature_table_map: Sequence[int] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(tables, feature_table_map)
        self._features = replace(self._features, names=None if names is None else tuple(names))
        for table, owner in zip(tables, owners, strict=True):
            module = BorrowedTable(MemoryStore(table), owner.weight.detach())
            private.share_parameters(module, owner)
            self._modules[table.name] = module
            _move_to_huge_pages(owner.weight)
        self._watched: dict[int, Any] = {}
        self._watch()

    @staticmethod
    def reserves(name: str) -> bool:
        """Say whether a table cannot have this name."""
        return name[0] == "_" or name in (
            "training",
            "index_dtype",
            "offset_dtype",
            "bad_ids",
            "kernels",
        )

    def _open_tables(self) -> None:
        """There is nothing to allocate."""

    def _checked_tables(self) -> Tables:
        known = self._checked
        tables = super()._checked_tables()
        if self._checked is not known:
            self._watch()
        return tables

    def _trainable(self, tables: Tables) -> frozenset[int]:  # type: ignore[override]
        numbers = super()._trainable(tables)
        if not self._watched.keys() >= numbers:  # One has been unfrozen.
            self._watch()
        return numbers

    def _watch(self) -> None:
        for hook in self._watched.values():
            hook.remove()
        take, weights = weakref.WeakMethod(self._take), private.weights_of(self._modules.values())
        self._watched = {
            number: weight.register_post_accumulate_grad_hook(
                functools.partial(_hand, take, number)
            )
            for number, weight in enumerate(weights)
            if weight.requires_grad and weight.is_leaf
        }

    def _take(self, number: int, weight: torch.Tensor) -> None:
        """Turn a table's `.grad` into one lookup of each row that it covers."""
        if (values := weight.grad) is None:
            return
        weight.grad, device, features = None, weight.device, self._features
        if values.is_sparse:
            [ids], values = private.uncoalesced_parts(values)
        else:
            ids = torch.arange(len(values), device=device)
        sizes, kernels = [0] * len(features), select(self.kernels, device)
        sizes[features.table_map.index(number)] = len(ids)
        given = ids, torch.arange(len(ids) + 1, device=device), None, sizes
        lookups = inputs.check_call(kernels, features, self._fault_log, device, *given, False)
        if lookups.deferred is not None and lookups.deferred.divisors is not None:
            lookups.deferred.divisors.fill_(1)  # A forward pass would have done so.
        values = values.detach().float().reshape(lookups.layout.shape)
        self._keep(Gradient(lookups, values), frozenset([number]))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watched": {}}


def _hand(take: weakref.WeakMethod[Any], number: int, weight: torch.Tensor) -> None:
    if (method := take()) is not None:
        method(number, weight)


def _move_to_huge_pages(weight: torch.Tensor) -> None:
    """Memory that anything else can see, such as a file's or another tensor's, stays as it is."""
    storage = weight.untyped_storage()
    is_alone = private.storage_use_count(private.storage_id(storage)) <= _OWN_HOLDERS
    if weight.is_cpu and storage.resizable() and not storage.is_shared() and is_alone:
        weight.data = memory.zeros(weight.shape, weight.dtype, weight.device).copy_(weight.detach())
