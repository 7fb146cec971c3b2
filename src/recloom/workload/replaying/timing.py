"""Timing steps, with the contenders taking turns so that a busy machine slows them alike."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import TypedDict

import numpy as np
import torch

from recloom.workload.generation import Batch
from recloom.workload.replaying.sides import Side

_MIN_TURNS = 3


class Spread(TypedDict):
    median: float
    p10: float
    p90: float


class Times(TypedDict):
    """Tables that are not trained have no update, and no step."""

    forward_ms: Spread
    update_ms: Spread | None
    step_ms: Spread | None


@contextmanager
def threads_set_to(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Contender:
    """One side with its batches."""

    def __init__(self, side: Side, batches: Sequence[Batch], threads: int) -> None:
        self._side, self._threads = side, threads
        self._batches = [side.prepare(batch) for batch in batches]
        outputs = [[(x.shape, x.dtype) for x in side.forward(batch)] for batch in self._batches]
        # All batches share one gradient's memory, as they would in training.
        pools = [
            torch.randn(max(shape.numel() for shape, _ in own), dtype=own[0][1])
            for own in zip(*outputs, strict=True)
        ]
        self._gradients = [
            [pool[: shape.numel()].view(shape) for pool, (shape, _) in zip(pools, own, strict=True)]
            for own in outputs
        ]
        if all(own == outputs[0] for own in outputs):
            # The operator copies a gradient that has other views, which training's do not.
            self._gradients = [[x.clone() for x in self._gradients[0]]] * len(outputs)

    def turn(self) -> list[tuple[float, float]]:
        """Step through the batches, and give the seconds of each forward and of each step."""
        side, seconds = self._side, []
        with threads_set_to(self._threads), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse invariant checks")
            for batch, gradients in zip(self._batches, self._gradients, strict=True):
                start = perf_counter()
                outputs = side.forward(batch)
                middle = perf_counter()
                if side.trains:
                    side.update(outputs, gradients)
                seconds.append((middle - start, perf_counter() - start))
                del outputs
        return seconds

    def times(self, seconds: Sequence[tuple[float, float]]) -> Times:
        forward, step = np.array(seconds).T * 1e3
        trains = self._side.trains
        return {
            "forward_ms": _spread(forward),
            "update_ms": _spread(step - forward) if trains else None,
            "step_ms": _spread(step) if trains else None,
        }


def measure(contenders: Sequence[Contender], seconds: float) -> list[Times]:
    for contender in contenders:
        contender.turn()  # compiles, and brings the rows' pages into being
    samples: list[list[tuple[float, float]]] = [[] for _ in contenders]
    deadline = perf_counter() + seconds
    for turn in itertools.count():
        if turn >= _MIN_TURNS and perf_counter() > deadline:
            break
        for contender, own in zip(contenders, samples, strict=True):
            own += contender.turn()
    return [contender.times(own) for contender, own in zip(contenders, samples, strict=True)]


def _spread(values: np.ndarray) -> Spread:
    low, middle, high = np.percentile(values, [10, 50, 90]).tolist()
    return {"median": middle, "p10": low, "p90": high}
