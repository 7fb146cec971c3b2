"""Withholding a bad step on a GPU, without asking the GPU whether it is bad."""

import math
from collections import deque
from collections.abc import Sequence

import torch

from recloom._torch.host_buffer import HostBuffer
from recloom.embedding import SparseOptimizer, internals
from recloom.train import gradients
from recloom.train.gradients import Optimizers

_MAX_AHEAD = 4096  # steps; CUDA blocks the host long before it has queued so many


class DeviceWatch:
    """A flag on the device stops every optimizer from the first bad step on.

    A step is bad if a value is not finite, or if an operator has refused an id.
    """

    def __init__(self, optimizers: Optimizers, device: torch.device) -> None:
        self._dense = [each for each in optimizers if not isinstance(each, SparseOptimizer)]
        self._fault_logs = [internals.fault_log_of(op) for op in gradients.operators(optimizers)]
        self._first_bad, self._hold = HostBuffer(1, device), torch.zeros((), device=device).float()
        # For each step, its place and each fault log's last call.
        self._recent: deque[tuple[str, list[int]]] = deque(maxlen=_MAX_AHEAD)
        self._steps = 0
        self._found: str | None = None
        for fault_log in self._fault_logs:
            fault_log.hold = self._hold
        for optimizer in self._dense:
            vars(optimizer)["found_inf"] = self._hold  # as GradScaler tells a fused optimizer

    @staticmethod
    def suits(optimizers: Optimizers, device: torch.device) -> bool:
        """Whether all of them can read that flag. The tables must have been looked up."""
        operators = gradients.operators(optimizers)
        records = [
            internals.fault_log_of(op).record if op.kernels == "auto" else None for op in operators
        ]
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
        self._recent.append((place, [fault_log.calls for fault_log in self._fault_logs]))
        largest = torch.nn.utils.get_total_norm([x for x in tensors if x.numel()], math.inf)
        refusals = [
            fault_log.record[0] for fault_log in self._fault_logs if fault_log.record is not None
        ]
        first = self._first_bad.tensor
        first += (first == 0) * (sum(refusals, ~largest.isfinite()) != 0) * self._steps
        self._hold.copy_(first[0] != 0)
        self._first_bad.send()

    def first_bad(self, *, wait: bool) -> str | None:
        """Return the place of the first step that was not finite, as far as is known."""
        if wait or self._first_bad.news():
            self._catch_up()
            for fault_log in self._fault_logs:
                fault_log.settle()  # which raises, if bad input was the cause
        return self._found

    def _catch_up(self) -> None:
        [step] = self._first_bad.take()
        if step:
            self._found, calls = self._recent[step - self._steps - 1]
            for fault_log, call in zip(self._fault_logs, calls, strict=True):
                fault_log.take_back(call)

    def close(self) -> None:
        for fault_log in self._fault_logs:
            fault_log.hold = None
        for optimizer in self._dense:
            vars(optimizer).pop("found_inf", None)
        self._catch_up()
