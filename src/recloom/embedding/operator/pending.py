"""The gradients that wait between backward and the optimizer's step."""

import threading
import warnings
import weakref
from collections.abc import Collection
from ctypes import string_at
from typing import Any, NamedTuple

import torch

from recloom._torch import private
from recloom.embedding.kernels.interface import Gradient, Tables

_PATIENCE = 100  # backward passes without a step, before a warning


def seal(values: torch.Tensor) -> object:
    """Changes with the values. A sample catches refills through `.data`, which has no version."""
    start = values.data_ptr()
    first = string_at(start, min(values.nbytes, 1024)) if values.is_cpu and start else b""
    return private.version_of(values), first


class _Entry(NamedTuple):
    gradient: Gradient
    tables: frozenset[int]  # that have yet to use it
    seal: object


class PendingGradients:
    """Plays the part of `.grad` for all of an operator's tables."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Each optimizer, and the `id` of each parameter that it trains.
        self.owners: weakref.WeakKeyDictionary[object, frozenset[int]] = weakref.WeakKeyDictionary()
        self._entries: list[_Entry] = []
        self._last_pass, self._passes = -1, 0
        self._idle: frozenset[int] = frozenset()  # not updated in this stretch of passes

    def __reduce__(self) -> tuple[Any, ...]:
        return PendingGradients, ()  # like `.grad`, left behind by a copy of the module

    def add(
        self,
        gradient: Gradient,
        sealed: object,
        tables: Tables,
        numbers: frozenset[int],
        pass_id: int,
    ) -> None:
        with self.lock:
            # An optimizer that was found to train all of these tables does so while it lives.
            if (owner := tables.cache.get(self)) is None or owner() is None:
                self._require_owners(tables, numbers)
            self._entries.append(_Entry(gradient, numbers, sealed))
            if pass_id != self._last_pass:
                self._last_pass = pass_id
                self._count_pass(tables, numbers)

    def _require_owners(self, tables: Tables, numbers: frozenset[int]) -> None:
        for owner, own in self.owners.items():
            if own.issuperset(map(id, tables.parameters)):
                tables.cache[self] = weakref.ref(owner)
                return
        owned = frozenset().union(*self.owners.values())
        if orphans := [n for n in numbers if id(tables.parameters[n]) not in owned]:
            name = tables.features.tables[min(orphans)].name
            raise RuntimeError(
                f"Table {name!r} got a gradient, but no sparse optimizer trains it, and "
                "torch.optim's optimizers cannot. Once the model is loaded, create one, such as "
                "recloom.embedding.RowwiseAdagrad(model, lr=0.05), and call its step() too, or "
                "join both in a recloom.embedding.CombinedOptimizer. To freeze the table instead: "
                f"weight({name!r}).requires_grad_(False)."
            )

    def _count_pass(self, tables: Tables, numbers: frozenset[int]) -> None:
        self._passes += 1
        if self._passes % _PATIENCE == 1:
            self._idle = numbers
        elif self._passes % _PATIENCE == 0 and (idle := self._idle & numbers):
            warnings.warn(
                f"Table {tables.features.tables[min(idle)].name!r} has had {_PATIENCE} backward "
                "passes and no update. Call step() on its sparse optimizer too, unless you mean "
                "to accumulate so many.",
                stacklevel=1,
            )

    def waiting_for(self, tables: frozenset[int]) -> list[tuple[list[Gradient], frozenset[int]]]:
        """Return the tables that have gradients, grouped by which they have."""
        groups: list[tuple[list[Gradient], frozenset[int]]] = [([], tables)]
        for gradient, waiting, sealed in self._entries:
            if not tables.isdisjoint(waiting) and seal(gradient.values) != sealed:
                raise RuntimeError(
                    "The gradient of an embedding's output was changed in place between backward "
                    "and step, so no table was updated. Pass backward a clone of a buffer that "
                    "you reuse, or call output.register_hook(torch.clone)."
                )
            if len(self._entries) == 1:
                return [([gradient], own)] if (own := tables & waiting) else []
            having = [([*found, gradient], group & waiting) for found, group in groups]
            lacking = [(found, group - waiting) for found, group in groups]
            groups = [group for group in having + lacking if group[1]]
        return [group for group in groups if group[0]]

    def of(self, tables: frozenset[int]) -> list[Gradient]:
        return [entry.gradient for entry in self._entries if not tables.isdisjoint(entry.tables)]

    def scale(self, tables: frozenset[int], factor: float | torch.Tensor) -> None:
        """Scale a copy: the values may be a caller's, and other tables may wait for them."""
        with self.lock, torch.no_grad(), torch.inference_mode(False):
            self.waiting_for(tables)  # which checks the seals
            entries = []
            for entry in self._entries:
                if others := entry.tables - tables:
                    entries.append(entry._replace(tables=others))
                if own := entry.tables & tables:
                    values = entry.gradient.values
                    # A scalar on the CPU multiplies a GPU's tensor with no copy to wait for.
                    scalar = torch.as_tensor(factor, device=getattr(factor, "device", "cpu"))
                    scalar = scalar.detach().reshape(()).float()
                    values = values * (scalar if scalar.is_cpu else scalar.to(values.device))
                    entries.append(
                        _Entry(entry.gradient._replace(values=values), own, seal(values))
                    )
            self._entries = entries

    def clear(self, tables: Collection[int], *, applied: bool = False) -> None:
        with self.lock:
            self._entries = self._entries and [
                entry._replace(tables=left)
                for entry in self._entries
                if (left := entry.tables.difference(tables))
            ]
            if applied and self._idle:
                self._idle = self._idle.difference(tables)
