"""Drawing batches from any iterable, and finding the place again after a restart."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from time import perf_counter
from typing import Any

import torch

from recloom.train import random_state

Fetched = tuple[Any, float]  # a batch, and the seconds that it took to come


class Feed:
    """An iterable with `state_dict` and `load_state_dict` keeps its own place.

    Any other is replayed: its epoch starts again from the same random state, and the batches that
    were already used are passed over.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches: Any = batches
        self._stateful = hasattr(batches, "state_dict") and hasattr(batches, "load_state_dict")
        self._iterator: Iterator[Any] = iter(())
        self._at_start: dict[str, Any] | None = None
        self.count = _length(batches)

    def __iter__(self) -> Iterator[Fetched]:
        """One pass that no checkpoint follows, as for validation."""
        self._iterator = iter(self._batches)
        while group := self.take(1):
            yield group[0]

    def start(self, epoch: int) -> None:
        self._at_start = None if self._stateful else self._randomness()
        self._announce(epoch)
        self._iterator = iter(self._batches)

    def take(self, count: int) -> list[Fetched]:
        """Fewer at the end of an epoch."""
        group, began = [], perf_counter()
        for batch in itertools.islice(self._iterator, count):
            group.append((batch, (now := perf_counter()) - began))
            began = now
        return group

    def close(self) -> None:
        """Let go of the iterator, and so of a loader's worker processes."""
        self._iterator = iter(())

    def state_dict(self) -> dict[str, Any]:
        if self._stateful:
            return {"own": self._batches.state_dict()}
        return {"at_start": self._at_start, "now": self._randomness()}

    def resume(self, state: Mapping[str, Any], epoch: int, used: int | None) -> None:
        """`used` is how many of the epoch's batches to pass over, or None if it is done."""
        if self._stateful != ("own" in state):
            raise ValueError(
                "Cannot resume: the training batches are of another kind than when they were saved."
            )
        if self._stateful:
            self._announce(epoch)
            self._batches.load_state_dict(state["own"])
            if used is not None:
                self._iterator = iter(self._batches)
            return
        if used is not None:
            self._set_randomness(state["at_start"])
            self.start(epoch)
            if (found := sum(1 for _ in itertools.islice(self._iterator, used))) < used:
                raise ValueError(
                    f"Cannot resume: {used} batches of epoch {epoch} were trained, but it now has "
                    f"only {found}. Pass the same batches."
                )
        self._set_randomness(state["now"])

    def _parts(self) -> list[Any]:
        """The iterable and, if it is a DataLoader, what decides its order."""
        batch_sampler = getattr(self._batches, "batch_sampler", None)
        found = [self._batches, batch_sampler, getattr(batch_sampler, "sampler", None)]
        found += [getattr(self._batches, name, None) for name in ("sampler", "dataset")]
        return list({id(part): part for part in found if part is not None}.values())

    def _announce(self, epoch: int) -> None:
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch - 1)

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _randomness(self) -> dict[str, Any]:
        return {
            "global": random_state.capture(),
            "own": [g.get_state() for g in self._generators()],
        }

    def _set_randomness(self, state: Mapping[str, Any]) -> None:
        random_state.restore(state["global"])
        for generator, saved in zip(self._generators(), state["own"], strict=False):
            generator.set_state(saved)


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a dataset without a length
        return None
