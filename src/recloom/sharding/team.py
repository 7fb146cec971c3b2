"""The processes of one job, and the few things that they say to each other."""

import json
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")

USUAL_TIMEOUT = 300.0
TOLD = "The other ranks have been told of this error."


class RankError(RuntimeError):
    """Another rank has failed. That rank raises the error itself."""


class Team:
    """By default, this process alone, which then makes no collective call.

    Every rank must call the same methods in the same order.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.rank, self.size = 0, 1
        self.device, self.timeout = device or torch.device("cpu"), USUAL_TIMEOUT
        self.tensors: Any = None  # the group for tensors on `device`
        self.messages: Any = None  # the group for small tensors on the CPU, which wait for no GPU

    @classmethod
    def of_all_ranks(cls, device: torch.device, timeout: float) -> "Team":
        team, limit = cls(device), timedelta(seconds=timeout)
        team.rank, team.size = distributed.get_rank(), distributed.get_world_size()
        team.timeout = timeout
        team.messages = distributed.new_group(backend="gloo", timeout=limit)
        backend = "nccl" if device.type == "cuda" else "gloo"
        team.tensors = distributed.new_group(backend=backend, timeout=limit)
        return team

    def share(self, rows: int) -> slice:
        return slice(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)

    def most(self, *numbers: float) -> list[float]:
        return self._reduced(numbers, "MAX")

    def total(self, *numbers: float) -> list[float]:
        return self._reduced(numbers, "SUM")

    def _reduced(self, numbers: Sequence[float], how: str) -> list[float]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        distributed.all_reduce(values, getattr(distributed.ReduceOp, how), self.messages)
        return values.tolist()

    def add_up(self, values: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(values, group=self.messages if values.is_cpu else self.tensors)
        return values

    def exchange(
        self, values: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Callable[[], torch.Tensor]:
        """Start sending each rank its stretch of `values`. Call the result for what they send."""
        result = values.new_empty(sum(received))
        group = self.messages if values.is_cpu and self.device.type != "cpu" else self.tensors
        work = distributed.all_to_all_single(
            result, values, list(received), list(sent), group, async_op=True
        )

        def finish() -> torch.Tensor:
            work.wait()
            return result

        return finish

    def gather(self, data: bytes) -> list[bytes]:
        if self.size == 1:
            return [data]
        own = [len(data) * (rank == self.rank) for rank in range(self.size)]
        sizes = [int(size) for size in self.total(*own)]
        if not any(sizes):
            return [b""] * self.size
        # frombuffer refuses an empty buffer.
        sent = torch.frombuffer(bytearray(data * self.size + b"\0"), dtype=torch.uint8)[:-1]
        parts = self.exchange(sent, [len(data)] * self.size, sizes)().split(sizes)
        return [part.numpy().tobytes() for part in parts]

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on one, it fails on all."""
        try:
            result = action()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}".encode(errors="replace"))
            if self.size > 1:
                error.add_note(TOLD)
            raise
        for rank, failure in enumerate(self.gather(b"")):
            if failure:
                raise RankError(f"Rank {rank} has failed with {failure.decode()}")
        return result

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give all ranks its result, which must suit JSON.

        It may take longer than the timeout: the others wait for as long as that rank lives.
        """
        if self.size == 1:
            return action()
        if self.rank:
            while self.most(0)[0]:
                pass
        result = self.together(lambda: None if self.rank else self._beating(action))
        shared: T = json.loads(self.gather(b"" if self.rank else json.dumps(result).encode())[0])
        return shared

    def _beating(self, action: Callable[[], T]) -> T:
        done = threading.Event()

        def beat() -> None:
            try:
                while not done.wait(min(1, self.timeout / 4)):
                    self.most(1)
            except RuntimeError:  # a rank is gone, as the main thread's next call will find too
                return

        thread = threading.Thread(target=beat, name="recloom-heartbeat", daemon=True)
        thread.start()
        try:
            return action()
        finally:
            done.set()
            thread.join()
            self.most(0)
