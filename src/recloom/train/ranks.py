"""What the loop does so that several ranks train as one."""

import json
import math
import signal
import warnings

import numpy as np
import torch

from recloom._distributed.group import ProcessGroup
from recloom.train.state import LoopState, StepResult


def pooled(result: StepResult, group: ProcessGroup) -> tuple[StepResult, torch.Tensor]:
    """Return the result with the loss and rows of all ranks, and the loss to go backward from.

    Gradients are averaged over the ranks, so a rank with more rows must count for more.
    """
    if group.size == 1:
        return result, result.loss
    # The mean loss of no rows may well be NaN.
    rows, total = group.total(result.rows, result.rows and result.loss.item() * result.rows)
    loss = torch.full_like(result.loss, total / rows if rows else torch.nan)
    share = result.rows * group.size / rows if rows else 0
    return result._replace(loss=loss, rows=int(rows)), result.loss * share


def same_results(own: dict[str, float], group: ProcessGroup) -> dict[str, float]:
    """Rank 0's, so that hooks decide alike on every rank."""
    if group.size == 1:
        return own
    first, *others = (json.loads(each) for each in group.gather(json.dumps(own).encode()))
    for name, value in first.items():
        values = [other.get(name, math.nan) for other in others]
        if not (group.rank or np.allclose(values, value, rtol=1e-6, atol=0, equal_nan=True)):
            warnings.warn(
                f"The ranks differ in the metric {name!r}, and rank 0's value is used. Have "
                "compute() combine the rows of all ranks, as MetricSet does.",
                stacklevel=1,
            )
    return dict(first)


def agree(state: LoopState, received: signal.Signals | None, group: ProcessGroup) -> None:
    """A stop or a signal on any rank becomes that of all."""
    paused, stopped, number = group.maximum(state.wants_pause, state.wants_stop, received or 0)
    state.paused |= bool(paused)
    state.position.stopped |= bool(stopped)
    state.signal = signal.Signals(int(number)) if number else None
