"""Withholding a bad step on a GPU, without asking the GPU whether it is bad."""

import math
from collections import deque
from collections.abc import Sequence

import torch

from recloom._mirror import Mirror
from recloom.embedding import SparseOptimizer
from recloom.train import gradients
from recloom.train.gradients import Optimizers

_MOST_AHEAD = 4096  # steps; CUDA blocks the host long before it has queued so many


class DeviceWatch:
    """Keeps a flag on the device, which stops every optimizer from the first bad step on.

    A step is bad if a value is not finite, or if an operator has refused an id.
    """

    def __init__(self, optimizers: Optimizers, device: torch.device) -> None:
        self._dense = [each for each in optimizers if not isinstance(each, SparseOptimizer)]
        self._ledgers = [op._ledger for op in gradients.operators(optimizers)]
        self._first_bad, self._hold = Mirror(1, device), torch.zeros((), device=device).float()
        self._places: deque[str] = deque(maxlen=_MOST_AHEAD)
        self._steps = 0
        for ledger in self._ledgers:
            ledger.hold = self._hold
        for optimizer in self._dense:
            vars(optimizer)["found_inf"] = self._hold  # as GradScaler tells a fused optimizer

    @staticmethod
    def suits(optimizers: Optimizers, device: torch.device) -> bool:
        """Whether all of them can read that flag. The tables must have been looked up."""
        operators = gradients.operators(optimizers)
        records = [op._ledger.record if op.kernels == "auto" else None for op in operators]
        dense = [each for each in optimizers if not isinstance(each, SparseOptimizer)]
        return (
            (device.type == "cuda" or bool(records))
            and all(record is not None and record.device == device for record in records)
            and all(
                group.get("fused") and all(weight.device == device for weight in group["params"])
                for optimizer in dense
                for group in optimizer.param_groups
            )
        )

    def add(self, tensors: Sequence[torch.Tensor], place: str) -> None:
        self._steps += 1
        self._places.append(place)
        largest = torch.nn.utils.get_total_norm([x for x in tensors if x.numel()], math.inf)
        first = self._first_bad.tensor
        first += (first == 0) * ~largest.isfinite() * self._steps
        refusals = [ledger.record[0] for ledger in self._ledgers if ledger.record is not None]
        self._hold.copy_(sum(refusals, first[0]) != 0)
        self._first_bad.send()

    def first_bad(self, *, wait: bool) -> str | None:
        """The place of the first step that was not finite, as far as is known."""
        if not (wait or self._first_bad.news()):
            return None
        for ledger in self._ledgers:
            ledger.settle()  # bad offsets leave an output unset, and so may be the cause
        [step] = self._first_bad.take()
        return self._places[step - self._steps - 1] if step else None

    def close(self) -> None:
        for ledger in self._ledgers:
            ledger.hold = None
        for optimizer in self._dense:
            vars(optimizer).pop("found_inf", None)
