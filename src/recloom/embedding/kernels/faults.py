"""Bad ids and offsets: their errors, and the fault log in which a GPU notes them for later."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from recloom._torch.host_buffer import HostBuffer
from recloom.embedding.kernels.layout import Features, Layout

BAD_OFFSETS, BAD_ID = 1, 2
_MAX_AHEAD = 4096  # updates; CUDA blocks the host long before it has queued so many


class Fault(NamedTuple):
    """The first thing that is wrong with a call."""

    kind: int
    position: int  # in the offsets or the indices
    value: int
    before: int  # the offset before a bad one
    feature: int
    sample: int
    bad_ids: int
    ids: int

    def error(self, features: Features) -> Exception:
        place = f"sample {self.sample} of {features.describe(self.feature)}"
        if self.kind == BAD_ID:
            return IndexError(
                f"indices[{self.position}] is {self.value}, in {place}, but that table's ids are "
                f"0 to {features.table(self.feature).rows - 1}. Bad ids in this call: "
                f"{self.bad_ids}. Fix the ids, enlarge the table, or pass bad_ids='skip' to leave "
                "them out."
            )
        edge = f" after {self.before}, at the end" if self.position else ", at the start"
        return ValueError(
            f"offsets[{self.position}] is {self.value}{edge} of {place}. Offsets must start at 0, "
            f"never fall, and end at the number of ids, {self.ids}."
        )


def _locate(layout: Layout, bag: int) -> tuple[int, int]:
    firsts = layout.records["first_bag"]
    feature = int(np.searchsorted(firsts, bag, side="right")) - 1
    return feature, int(bag - firsts[feature])


def offsets_error(layout: Layout, offsets: torch.Tensor, ids: int) -> Exception:
    values = offsets.cpu().numpy()
    bad = (values < 0) | (values > ids)
    bad[1:] |= values[1:] < values[:-1]
    bad[0] |= values[0] != 0
    bad[-1] |= values[-1] != ids
    position = int(bad.argmax())
    bag = max(position - 1, 0)
    found = int(values[position]), int(values[bag]), *_locate(layout, bag)
    return Fault(BAD_OFFSETS, position, *found, 0, ids).error(layout.features)


def id_error(
    layout: Layout, indices: torch.Tensor, offsets: torch.Tensor, bad: torch.Tensor
) -> Exception:
    position = int(bad.nonzero()[0])
    bag = int(np.searchsorted(offsets.cpu().numpy(), position, side="right")) - 1
    found = int(indices[position]), 0, *_locate(layout, bag), int(bad.sum()), len(indices)
    return Fault(BAD_ID, position, *found).error(layout.features)


FAULT_LOG = (*Fault._fields, "call", "skipped")


class FaultLog:
    """What an operator's calls on a GPU have found, kept there so that no call waits.

    From a fault until its error has been raised, the kernels withhold every update.
    """

    def __init__(self) -> None:
        self.skips = False  # whether a bad id is only counted
        self.skipped = 0  # of those that the host knows of
        self.hold: torch.Tensor | None = None  # while it is not 0, updates are withheld too
        self._state: tuple[HostBuffer, Features] | None = None
        self.calls = 0
        self._updates: deque[tuple[int, weakref.WeakMethod[Any]]] = deque(maxlen=_MAX_AHEAD)
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        self.settle()
        return FaultLog, (), {"skips": self.skips, "skipped": self.skipped}

    @property
    def record(self) -> torch.Tensor | None:
        """The fields of FAULT_LOG, once there has been a call on a GPU."""
        return None if self._state is None else self._state[0].tensor

    @contextlib.contextmanager
    def entry(self, device: torch.device, features: Features) -> Iterator[tuple[torch.Tensor, int]]:
        """Yield the record, for a kernel to write to, and the number of its call."""
        with self._lock:
            if self._state is None or self._state[0].tensor.device != device:
                self.settle()
                self._state = HostBuffer(len(FAULT_LOG), device), features
            self.calls = self.calls % (2**31 - 1) + 1
            yield self._state[0].tensor, self.calls
            self._state[0].send()

    def note_update(self, undo: Callable[[], None]) -> None:
        """`undo` is a method, and is called if the update turns out to have been withheld."""
        if self._state is not None:
            with self._lock:
                self._updates.append((self.calls, weakref.WeakMethod(undo)))

    def poll(self) -> None:
        """Raise a fault if news of it has already come."""
        if self._state is not None and self._state[0].news():
            self.settle()

    def settle(self) -> None:
        """Wait for the device, and raise its first fault."""
        if self._state is None:
            return
        with self._lock:
            buffer, features = self._state
            *fields, call, skipped = buffer.take()
            self.skipped += skipped
            if (fault := Fault(*fields)).kind:
                self.take_back(call)
                raise fault.error(features)

    def take_back(self, call: int) -> None:
        """Undo the host's count of the updates from that call on, which the device withheld."""
        with self._lock:
            while self._updates and self._updates[-1][0] >= call:
                if (undo := self._updates.pop()[1]()) is not None:
                    undo()
