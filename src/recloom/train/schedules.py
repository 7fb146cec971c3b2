"""Learning-rate schedules.

A schedule is any function from progress, 0 to 1, to a factor on the optimizer's own rate. It has no
state, so it resumes exactly.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

__all__ = ["composite", "constant", "cosine", "linear", "polynomial", "steps", "warmup"]

Schedule = Callable[[float], float]


def constant(value: float = 1.0) -> Schedule:
    return lambda progress: value


def linear(start: float = 1.0, end: float = 0.0) -> Schedule:
    return polynomial(1, start, end)


def cosine(start: float = 1.0, end: float = 0.0) -> Schedule:
    return lambda progress: end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def polynomial(power: float = 2.0, start: float = 1.0, end: float = 0.0) -> Schedule:
    if not power > 0:
        raise ValueError(f"power must be above 0, got {power}.")
    return lambda progress: end + (start - end) * math.pow(1 - progress, power)


def steps(values: Mapping[float, float]) -> Schedule:
    """1 at first, then each value from its progress on: `steps({0.5: 0.1, 0.75: 0.01})`."""
    starts = sorted(values)
    if not all(0 <= start <= 1 for start in starts):
        raise ValueError(f"Steps are placed by progress, from 0 to 1; got {starts}.")
    factors = [1.0, *(values[start] for start in starts)]
    return lambda progress: factors[bisect.bisect_right(starts, progress)]


def composite(parts: Sequence[tuple[float, Schedule]]) -> Schedule:
    """Schedules in turn, each squeezed into its share of the run."""
    shares = [share for share, _ in parts]
    if not (all(share >= 0 for share in shares) and math.isclose(sum(shares), 1)):
        raise ValueError(f"The shares of a composite must add up to 1; got {shares}.")
    used = [part for part in parts if part[0] > 0]
    starts = [0, *itertools.accumulate(share for share, _ in used[:-1])]

    def factor(progress: float) -> float:
        place = bisect.bisect_right(starts, progress) - 1
        share, schedule = used[place]
        return schedule(min(1, (progress - starts[place]) / share))

    return factor


def warmup(share: float, then: Schedule | None = None) -> Schedule:
    """Rise from 0 over this share of the run, and go on with `then`, or at the full rate."""
    if not 0 <= share < 1:
        raise ValueError(f"A warm-up is a share of the run, at least 0 and below 1; got {share}.")
    then = then or constant()
    return composite([(share, linear(0, then(0))), (1 - share, then)])
