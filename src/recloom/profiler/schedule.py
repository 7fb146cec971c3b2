"""Which steps to capture."""

from dataclasses import dataclass
from typing import Literal

from recloom.errors import is_whole_number

Stage = Literal["off", "warmup", "first", "active"]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """After `skip` steps, each cycle is `wait`, `warmup` and then `active` steps.

    Args:
        skip: Steps before the first cycle.
        wait: Steps with the profiler off.
        warmup: Steps in which PyTorch's profiler gets ready, and nothing is kept.
        active: Steps to capture. With 0, only requests are captured.
        repeat: How many cycles; 0 is no end.
    """

    skip: int = 0
    wait: int = 0
    warmup: int = 0
    active: int
    repeat: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not is_whole_number(value, 0, or_scalar=True):
                raise ValueError(f"{name} must be a whole number, 0 or more; got {value!r}.")

    def stage(self, step: int) -> Stage:
        """Return the stage of the step with this number, from 0.

        A cycle's first active step is "first".
        """
        if step < self.skip or not self.active:
            return "off"
        cycle, place = divmod(step - self.skip, self.wait + self.warmup + self.active)
        if 0 < self.repeat <= cycle or place < self.wait:
            return "off"
        start = self.wait + self.warmup
        return "warmup" if place < start else "first" if place == start else "active"
