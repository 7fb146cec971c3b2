"""Withholding a bad step on a GPU, without asking the GPU whether it is bad."""

import math
from collections import deque
from collections.abc import Sequence

import torch

from recloom._torch.host_buffer import HostBuffer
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
        self._first_bad, self._hold = HostBuffer(1, device), torch.zeros((), device=device).float()
        # For each step, its place and each ledger's last call.
        self._recent: deque[tuple[str, list[int]]] = deque(maxlen=_MOST_AHEAD)
        self._steps = 0
        self._found: str | None = None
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
        self._recent.append((place, [ledger.calls for ledger in self._ledgers]))
        largest = torch.nn.utils.get_total_norm([x for x in tensors if x.numel()], math.inf)
        refusals = [ledger.record[0] for ledger in self._ledgers if ledger.record is not None]
        first = self._first_bad.tensor
        first += (first == 0) * (sum(refusals, ~largest.isfinite()) != 0) * self._steps
        self._hold.copy_(first[0] != 0)
        self._first_bad.send()

    def first_bad(self, *, wait: bool) -> str | None:
        """The place of the first step that was not finite, as far as is known."""
        if wait or self._first_bad.news():
            self._catch_up()
            for ledger in self._ledgers:
                ledger.settle()  # which raises, if bad input was the cause
        return self._found

    def _catch_up(self) -> None:
        [step] = self._first_bad.take()
        if step:
            self._found, calls = self._recent[step - self._steps - 1]
            for ledger, call in zip(self._ledgers, calls, strict=True):
                ledger.take_back(call)

    def close(self) -> None:
        for ledger in self._ledgers:
            ledger.hold = None
        for optimizer in self._dense:
            vars(optimizer).pop("found_inf", None)
        self._catch_up()
