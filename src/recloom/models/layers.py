"""Parts that the models share."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from recloom.embedding import EmbeddingCollection
from recloom.models.perceptron import Perceptron


class Dropout(nn.Dropout):
    """On a CPU, PyTorch's draws cost as much as the matrix products. Here each serves 8 values."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        dropped = round(256 * self.p)
        if (
            not (self.training and input.is_cpu and 0 < dropped < 256)
            or torch.compiler.is_compiling()
        ):
            return super().forward(input)
        draws = torch.empty(-(-input.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        kept = draws.view(torch.uint8)[: input.numel()].view(input.shape).ge_(dropped)
        return input * kept.to(input.dtype).mul_(256 / (256 - dropped))


def mlp(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers through these widths, each followed by a ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), Dropout(dropout)]
    return Perceptron(*layers)


def tower(widths: Sequence[int], outputs: int, dropout: float = 0.0) -> nn.Sequential:
    """An MLP, then a linear layer."""
    return mlp(widths, dropout).append(nn.Linear(widths[-1], outputs))


def feature_dims(embeddings: EmbeddingCollection) -> list[int]:
    operator = embeddings.operator
    return [operator.tables[table].dim for table in operator.feature_table_map]


def common_dim(embeddings: EmbeddingCollection, model: str) -> int:
    if len(dims := sorted(set(feature_dims(embeddings)))) > 1:
        raise ValueError(f"{model} needs tables of one dim, got {dims}. Use DCNv2.")
    return dims[0]


class Fitted(nn.Module):
    """A part that is fitted outside the loop. Its buffers start empty, and take what is loaded."""

    constant_buffers = True  # Every rank has the same, so they need not be kept in step.

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *more: Any) -> None:
        for name, own in list(self.named_buffers()):
            if (given := state.get(prefix + name)) is not None:
                setattr(self, name, own.new_empty(given.shape))
        super()._load_from_state_dict(state, prefix, *more)
        if not self.is_sound():
            raise ValueError(f"The {type(self).__name__} does not fit the model's inputs.")

    def is_sound(self) -> bool:
        """Say whether the buffers, which may have come from a file, are safe to use."""
        return True


class Ensemble(nn.Module):
    """A model whose members each learn from a loss of their own, so that none leans on another.

    Its `forward` takes `apart=True`, and then gives `[members, batch, tasks]`.

    Attributes:
        loss_weights: How much each member's loss counts in their mean, if they differ.
    """

    loss_weights: torch.Tensor | None

    def combined(self, members: torch.Tensor) -> torch.Tensor:
        """Give the logits that training reports."""
        return members.mean(0)
