"""Hearing from a GPU without waiting for it."""

import torch


class HostBuffer:
    """Some int64s on a device, and a copy on the host that follows when the device gets there.

    The first number is the alarm: 0 until there is something to tell.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros(size, dtype=torch.int64, device=device)
            pinned = device.type == "cuda"
            self._copy = torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._seen = self._copy.numpy()

    def send(self) -> None:
        self._copy.copy_(self.tensor, non_blocking=True)

    def news(self) -> bool:
        return bool(self._seen[0])

    def take(self) -> list[int]:
        """Wait for all work on the device, and give the numbers. They start again from 0."""
        if self.tensor.is_cuda:
            torch.cuda.synchronize(self.tensor.device)
        values: list[int] = self.tensor.tolist()
        self.tensor.zero_()
        self._seen[:] = 0
        return values
