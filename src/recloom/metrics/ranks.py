"""Combining state over the processes of `torch.distributed`."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from torch import distributed

from recloom.metrics.definitions import Array


def joined(pieces: Sequence[Array]) -> Array:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Ranks:
    """The processes that compute together. Alone, it makes no collective call."""

    def __init__(self, group: "distributed.ProcessGroup | None", local: bool) -> None:
        self._group, self._device = group, torch.device("cpu")
        self.rank, self.size = 0, 1
        if not local and distributed.is_available() and distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
            if self.rank < 0:
                raise ValueError("This process is not in the group. Call compute(local=True).")
            if distributed.get_backend(group) == "nccl":
                self._device = torch.device("cuda", torch.cuda.current_device())

    def sum(self, values: Array) -> Array:
        if self.size == 1:
            return values
        total = torch.tensor(values, device=self._device)
        distributed.all_reduce(total, group=self._group)
        return total.cpu().numpy()

    def gather(self, arrays: Sequence[Sequence[Array]]) -> Sequence[Sequence[Array]]:
        """Each array, given in pieces, with a piece from each rank. Shapes and dtypes may differ.

        Alone, the pieces stay as they are.
        """
        if self.size == 1 or not arrays:
            return arrays
        packed = io.BytesIO()
        for pieces in arrays:
            np.save(packed, joined(pieces), allow_pickle=False)
        longest = max(int(size[0]) for size in self._gather(np.array([packed.tell()])))
        packed.write(bytes(longest - packed.tell()))
        files = [io.BytesIO(part.data) for part in self._gather(np.asarray(packed.getbuffer()))]
        return [[np.load(file, allow_pickle=False) for file in files] for _ in arrays]

    def _gather(self, values: Array) -> list[Array]:
        own = torch.from_numpy(values).to(self._device)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(parts, own, group=self._group)
        return [part.cpu().numpy() for part in parts]
