"""A weight for each id, and the dot products of pairs of features, each with a weight of its own.

A table's first `tasks` columns hold the ids' weights. The pairs use the other columns.
"""

from typing import Any

import torch

from recloom._torch.plain import is_plain


def linear_and_pairs(vectors: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Give the two sums, each as `[batch, tasks]`.

    Args:
        vectors: `[batch, features, dim]`.
        weights: `[tasks, features, features]`, symmetric, with zeros on the diagonal.
    """
    if is_plain(vectors, weights) and not torch.is_autocast_enabled("cpu"):
        sums: tuple[torch.Tensor, ...] = _OnCpu.apply(vectors, weights)
        return sums
    return reference(vectors, weights)


def reference(vectors: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
    tasks = weights.shape[0]
    rest = vectors[..., tasks:]
    return vectors[..., :tasks].sum(1), (rest @ rest.mT).flatten(1) @ weights.flatten(1).T


class _OnCpu(torch.autograd.Function):
    """With the features first, one large matrix product does what thousands of small ones would."""

    @staticmethod
    def forward(ctx: Any, vectors: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (batch, features, dim), tasks = vectors.shape, len(weights)
        by_feature = vectors.transpose(0, 1).reshape(features, batch * dim)
        partners = weights @ by_feature
        ctx.save_for_backward(vectors, weights, by_feature, partners)
        products = (partners * by_feature).sum(1).view(tasks, batch, dim)
        linear = by_feature.sum(0).view(batch, dim)[:, :tasks]
        return linear, products[..., tasks:].sum(2).T

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        vectors, weights, by_feature, partners = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted.
            inputs = [
                x if x.requires_grad else x.detach().requires_grad_() for x in (vectors, weights)
            ]
            return torch.autograd.grad(reference(*inputs), inputs, gradients, create_graph=True)
        (batch, features, dim), tasks = vectors.shape, len(weights)
        spread = vectors.new_zeros(tasks + 1, batch, dim)
        spread[0, :, :tasks], spread[1:, :, tasks:] = gradients[0], gradients[1].T[..., None]
        total, of_pairs = spread[0].flatten(), spread[1:].flatten(1)[:, None]
        for own, gradient in zip(partners, of_pairs, strict=True):
            total = torch.addcmul(total, own, gradient, value=2)
        of_weights = (by_feature * of_pairs) @ by_feature.T
        return total.view(features, batch, dim).transpose(0, 1), of_weights
