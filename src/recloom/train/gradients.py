"""Dense and sparse gradients, treated as one."""

from collections.abc import Sequence

import torch

from recloom.embedding import BatchedEmbedding, SparseOptimizer, internals

Optimizers = Sequence[torch.optim.Optimizer]


def dense(optimizers: Optimizers) -> list[torch.Tensor]:
    """Return the `.grad` of each parameter that has one."""
    found = {
        id(parameter): parameter.grad
        for optimizer in optimizers
        if not isinstance(optimizer, SparseOptimizer)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    return [gradient for gradient in found.values() if gradient is not None]


def sparse(optimizers: Optimizers) -> list[SparseOptimizer]:
    return [optimizer for optimizer in optimizers if isinstance(optimizer, SparseOptimizer)]


def operators(optimizers: Optimizers) -> list[BatchedEmbedding]:
    found = (op for each in sparse(optimizers) for op in internals.trained_operators(each))
    return list(dict.fromkeys(found))


def values(gradient: torch.Tensor) -> torch.Tensor:
    """Return a gradient's numbers, also if it comes from `nn.Embedding(sparse=True)`."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def scale(optimizers: Optimizers, factor: float | torch.Tensor) -> None:
    for gradient in dense(optimizers):
        gradient.mul_(factor.to(gradient.device) if isinstance(factor, torch.Tensor) else factor)
    for optimizer in sparse(optimizers):
        optimizer.scale_grad(factor)


def clip(optimizers: Optimizers, limit: float) -> None:
    """Do as `clip_grad_norm_` does, with the tables counted in."""
    parts = [*map(values, dense(optimizers)), *(each.grad_norm() for each in sparse(optimizers))]
    factor = (limit / (torch.nn.utils.get_total_norm(parts) + 1e-6)).clamp(max=1)
    if not (factor.is_cpu and factor == 1):  # asking a GPU would cost more than scaling
        scale(optimizers, factor)
