"""What the loop does so that several ranks train as one."""

import signal

import torch

from recloom.sharding.team import Team
from recloom.train.state import LoopState, StepResult


def pooled(result: StepResult, team: Team) -> tuple[StepResult, torch.Tensor]:
    """The result with the loss and rows of all ranks, and the loss to go backward from.

    Gradients are averaged over the ranks, so a rank with more rows must count for more.
    """
    if team.size == 1:
        return result, result.loss
    # The mean loss of no rows may well be NaN.
    rows, total = team.total(result.rows, result.rows and result.loss.item() * result.rows)
    loss = torch.full_like(result.loss, total / rows if rows else torch.nan)
    share = result.rows * team.size / rows if rows else 0
    return result._replace(loss=loss, rows=int(rows)), result.loss * share


def agree(state: LoopState, received: signal.Signals | None, team: Team) -> None:
    """A stop or a signal on any rank becomes that of all."""
    paused, stopped, number = team.most(state.wants_pause, state.wants_stop, received or 0)
    state.paused |= bool(paused)
    state.position.stopped |= bool(stopped)
    state.signal = signal.Signals(int(number)) if number else None
