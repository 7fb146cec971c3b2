"""Softmax cross entropy over many candidates, a block of queries at a time."""

from typing import Any

import torch

_BLOCK_CELLS = 1 << 19  # A block's logits stay in the processor's cache.


def reference(
    queries: torch.Tensor,
    candidates: torch.Tensor,
    biases: torch.Tensor,
    owners: torch.Tensor,
    targets: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """Give the weighted sum of the losses of some pairs of a query, its owner, and a target.

    `biases` correct for the sampling of the candidates. A query's own targets were sure to be
    there, so they get none. `owners` must be sorted.
    """
    offsets = biases.expand(len(queries), -1).index_put((owners, targets), biases.new_zeros(()))
    logits = queries @ candidates.T + offsets
    return -(logits.log_softmax(1)[owners, targets] * weights).sum()


class _Blocked(torch.autograd.Function):
    """The gradients are worked out with the loss, so that no block has to be kept or made again."""

    @staticmethod
    def forward(ctx: Any, queries: torch.Tensor, candidates: torch.Tensor, *rest: Any) -> Any:
        biases, owners, targets, weights = rest
        totals = weights.new_zeros(len(queries)).index_add_(0, owners, weights)
        ctx.gradients = torch.empty_like(queries), torch.zeros_like(candidates)
        height, loss = max(_BLOCK_CELLS // len(candidates), 64), queries.new_zeros(())
        starts = torch.arange(0, len(queries) + height, height, device=owners.device)
        bounds = torch.searchsorted(owners, starts).tolist()
        for number, start in enumerate(range(0, len(queries), height)):
            rows, pairs = slice(start, start + height), slice(*bounds[number : number + 2])
            own = owners[pairs] - start, targets[pairs]
            logits = torch.addmm(biases, queries[rows], candidates.T)
            logits[own] = chosen = logits[own] - biases[own[1]]
            highest = logits.amax(1, keepdim=True)
            sums = logits.sub_(highest).exp_().sum(1, keepdim=True)
            loss += totals[rows] @ (sums.log() + highest)[:, 0] - weights[pairs] @ chosen
            logits.mul_(totals[rows, None] / sums).index_put_(own, -weights[pairs], accumulate=True)
            torch.mm(logits, candidates, out=ctx.gradients[0][rows])
            ctx.gradients[1].addmm_(logits.T, queries[rows])
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return *(each * gradient for each in ctx.gradients), *[None] * 4


def cross_entropy(queries: torch.Tensor, candidates: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Do as `reference`."""
    with torch.autocast(queries.device.type, enabled=False):
        loss: torch.Tensor = _Blocked.apply(queries.float(), candidates.float(), *rest)
    return loss
