"""Tables in the memory of the host or of a device."""

from collections.abc import Callable

import torch

from recloom._torch.memory import zeros
from recloom.embedding.store.base import Store


class MemoryStore(Store):
    """The rows are an ordinary tensor, on huge pages where the system has them."""

    def _allocate(self) -> torch.Tensor:
        weight = zeros(self.region.shape, self.table.dtype)
        if self.table.init_scale != 0:  # pages that are never written to take no memory
            self.initialise(weight)
        return weight

    def allocate_state(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        return zeros(shape, torch.float32, device)

    def check(self, weight: torch.Tensor) -> None:
        """Any tensor of the table's shape will do."""

    def check_conversion(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """The rows can move to any device, and take any dtype."""

    def for_copy(self) -> Store:
        return MemoryStore(self.table, self.seed, self.part_of)

    def flush(self, weight: torch.Tensor, *, durable: bool = False) -> None:
        """The tensor is the only place where the rows are, so nothing is left to write."""
