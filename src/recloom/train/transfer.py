"""Moving batches to a device."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from recloom.profiler import annotate


class Transfer:
    """To a GPU, batches go through pinned memory on a stream of their own.

    The host does not wait in a step, so it runs ahead, and a copy overlaps the steps before it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @annotate("recloom.transfer")
    def __call__(self, batch: Any) -> Any:
        if self._stream is None:
            return _mapped(batch, lambda value: value.to(self._device))
        compute = torch.cuda.current_stream(self._device)

        def move(value: Any) -> Any:
            if getattr(value, "is_cuda", False):
                return value
            moved = value.pin_memory().to(self._device, non_blocking=True)
            moved.record_stream(compute)  # or the next copy could reuse memory that a step reads
            return moved

        with torch.cuda.stream(self._stream):
            batch = _mapped(batch, move)
        compute.wait_stream(self._stream)
        return batch


def _mapped(batch: Any, move: Callable[[Any], Any]) -> Any:
    """Applied to tensors, and to what acts as one, such as TorchRec's batches."""

    def movable(value: Any) -> bool:
        return all(hasattr(value, name) for name in ("to", "pin_memory", "record_stream"))

    def visit(value: Any) -> Any:
        if movable(value):
            return move(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, _mapped(getattr(value, field.name), move))
        return value

    return tree_map(visit, batch, is_leaf=movable)
