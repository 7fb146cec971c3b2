"""What is timed: one library's tables and optimizer, set up as its users would."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from recloom.embedding import BatchedEmbedding, quantize
from recloom.embedding.operator.base import Operator
from recloom.workload.generation import Batch
from recloom.workload.replaying.settings import OPTIMIZERS, Model
from recloom.workload.workload import Workload

LR = 0.05
CPU = torch.device("cpu")
Tensors = Sequence[torch.Tensor]


class Side:
    """Making one allocates its tables."""

    def __init__(self, workload: Workload, model: Model, device: torch.device = CPU) -> None:
        self.workload, self.trains = workload, model.optimizer is not None

    @staticmethod
    def refusal(workload: Workload, model: Model) -> str | None:
        """Why the library cannot run this on a CPU."""
        return None

    @staticmethod
    def memory_bytes(workload: Workload, model: Model) -> int:
        return sum(model.memory_bytes(workload))

    def prepare(self, batch: Batch) -> Any:
        """Put a batch in the form that this side takes. This is not timed."""
        return batch

    def forward(self, prepared: Any) -> Tensors:
        raise NotImplementedError

    def update(self, outputs: Tensors, gradients: Tensors) -> None:
        torch.autograd.backward(outputs, gradients)


class Recloom(Side):
    def __init__(self, workload: Workload, model: Model, device: torch.device = CPU) -> None:
        super().__init__(workload, model, device)
        with device:
            tables = BatchedEmbedding(model.tables(workload), workload.feature_table_map)
        self._operator: Operator = quantize(tables, model.bits) if model.bits else tables
        self._batch_sizes = workload.batch_sizes
        if model.optimizer is not None:
            build: Any = OPTIMIZERS[model.optimizer]
            self._optimizer = build(tables, lr=LR)

    def forward(self, prepared: Batch) -> Tensors:
        return [self._operator(*prepared, batch_sizes=self._batch_sizes)]

    def update(self, outputs: Tensors, gradients: Tensors) -> None:
        outputs[0].backward(gradients[0])
        self._optimizer.step()
        self._optimizer.zero_grad()


def by_feature(workload: Workload, batch: Batch) -> list[Batch]:
    """Each feature's part, as a batch of its own."""
    indices, offsets, weights = batch
    parts = []
    for first, end in itertools.pairwise([0, *itertools.accumulate(workload.batch_params.Bs)]):
        own = offsets[first : end + 1]
        span = slice(int(own[0]), int(own[-1]))
        parts.append((indices[span], own - own[0], None if weights is None else weights[span]))
    return parts
