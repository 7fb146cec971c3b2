"""Models for several tasks. Each ends in a tower for each task.

Shared bottom (Caruana, 1997, "Multitask Learning"): one MLP under all towers.
MMoE (Ma et al., 2018, "Modeling Task Relationships in Multi-task Learning with Multi-gate
    Mixture-of-Experts"): each task has a gate that mixes shared experts.
PLE (Tang et al., 2020, "Progressive Layered Extraction"): each task also has experts of its own,
    in several levels.
"""

from collections.abc import Sequence

import torch
from torch import nn

from recloom.embedding import EmbeddingCollection, SparseBatch
from recloom.models.layers import Dropout, feature_dims, mlp, tower


class _Towers(nn.Module):
    def __init__(
        self,
        embeddings: EmbeddingCollection,
        dense_features: int,
        tasks: int,
        hidden: Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__()
        if not hidden:
            raise ValueError("The tasks need a layer to share. Give hidden at least one width.")
        self.embeddings, self.dropout = embeddings, Dropout(dropout)
        self.width = sum(feature_dims(embeddings)) + dense_features
        self.towers = nn.ModuleList(tower(hidden, 1, dropout) for _ in range(tasks))

    def _by_task(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        raise NotImplementedError

    def forward(self, dense: torch.Tensor, sparse: SparseBatch) -> torch.Tensor:
        inputs = torch.cat([self.dropout(self.embeddings.pooled(sparse)), dense], dim=1)
        pairs = zip(self.towers, self._by_task(inputs), strict=True)
        return torch.cat([tower(own) for tower, own in pairs], dim=1)


def _mixed(gate: torch.Tensor, experts: Sequence[torch.Tensor]) -> torch.Tensor:
    return (gate.softmax(1)[:, :, None] * torch.stack(list(experts), 1)).sum(1)


class SharedBottom(_Towers):
    """Takes the arguments of `DCNv2`. `hidden` is the shared layer's width, then a tower's."""

    def __init__(
        self,
        embeddings: EmbeddingCollection,
        dense_features: int,
        tasks: int = 1,
        *,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.0,
    ) -> None:
        super().__init__(embeddings, dense_features, tasks, hidden, dropout)
        self.bottom = mlp([self.width, hidden[0]], dropout)

    def _by_task(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        return [self.bottom(inputs)] * len(self.towers)


class MMoE(_Towers):
    """As `SharedBottom`, with so many `experts` in place of the shared layer."""

    def __init__(
        self,
        embeddings: EmbeddingCollection,
        dense_features: int,
        tasks: int = 1,
        *,
        hidden: Sequence[int] = (128, 64),
        experts: int = 3,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(embeddings, dense_features, tasks, hidden, dropout)
        self.experts = nn.ModuleList(mlp([self.width, hidden[0]], dropout) for _ in range(experts))
        self.gates = nn.ModuleList(nn.Linear(self.width, experts) for _ in range(tasks))

    def _by_task(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        outputs = [expert(inputs) for expert in self.experts]
        return [_mixed(gate(inputs), outputs) for gate in self.gates]


class _Level(nn.Module):
    """Maps each task's input, and then the shared one, to the same for the next level."""

    def __init__(
        self, widths: list[int], tasks: int, experts: int, dropout: float, last: bool
    ) -> None:
        super().__init__()
        self.own = nn.ModuleList(mlp(widths, dropout) for _ in range(tasks))
        self.shared = nn.ModuleList(mlp(widths, dropout) for _ in range(experts))
        self.gates = nn.ModuleList(nn.Linear(widths[0], 1 + experts) for _ in range(tasks))
        self.shared_gate = None if last else nn.Linear(widths[0], tasks + experts)

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        own = [expert(inputs[task]) for task, expert in enumerate(self.own)]
        shared = [expert(inputs[-1]) for expert in self.shared]
        mixes = [_mixed(gate(inputs[t]), [own[t], *shared]) for t, gate in enumerate(self.gates)]
        if self.shared_gate is not None:
            mixes.append(_mixed(self.shared_gate(inputs[-1]), own + shared))
        return mixes


class PLE(_Towers):
    """As `MMoE`, in so many `levels`. Each has the shared `experts`, and one for each task."""

    def __init__(
        self,
        embeddings: EmbeddingCollection,
        dense_features: int,
        tasks: int = 1,
        *,
        hidden: Sequence[int] = (128, 64),
        experts: int = 3,
        levels: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(embeddings, dense_features, tasks, hidden, dropout)
        self.levels = nn.Sequential()
        for level in range(levels):
            widths = [hidden[0] if level else self.width, hidden[0]]
            self.levels.append(_Level(widths, tasks, experts, dropout, last=level == levels - 1))

    def _by_task(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        return list(self.levels([inputs] * (len(self.towers) + 1)))
