"""DeepFM (Guo et al., 2017, "DeepFM: A Factorization-Machine based Neural Network for CTR ...").

embeddings -+- dot product of each pair -+- sum - logits
            +- linear -------------------+
numbers ----+- MLP ----------------------+
"""

from collections.abc import Sequence

import torch
from torch import nn

from recloom.embedding import EmbeddingCollection, SparseBatch
from recloom.models.layers import Dropout, common_dim, tower


class DeepFM(nn.Module):
    """An id's first-order weight is a linear function of its embedding, not a second table.

    Args:
        embeddings: Pooled tables, all of one dim.
        dense_features: How many numbers a row has.
        tasks: How many logits to give. Each weighs the terms of the dot products in its own way.
        hidden: The widths of the MLP.
        dropout: The share of embedding values and of the MLP's units dropped in training.
    """

    def __init__(
        self,
        embeddings: EmbeddingCollection,
        dense_features: int,
        tasks: int = 1,
        *,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        dim, features = common_dim(embeddings, "DeepFM"), len(embeddings.features)
        width = features * dim + dense_features
        self.embeddings, self.dropout = embeddings, Dropout(dropout)
        self.linear = nn.Linear(width, tasks)
        # So that many features' pairs do not drown the other terms at the start.
        self.pairs = nn.Parameter(torch.full((dim, tasks), 1 / features))
        self.deep = tower([width, *hidden], tasks, dropout)

    def forward(self, dense: torch.Tensor, sparse: SparseBatch) -> torch.Tensor:
        pooled = self.dropout(self.embeddings.pooled(sparse))
        vectors, inputs = pooled.unflatten(1, (-1, len(self.pairs))), torch.cat([pooled, dense], 1)
        products = (vectors.sum(1).square() - vectors.square().sum(1)) / 2
        logits: torch.Tensor = self.linear(inputs) + products @ self.pairs + self.deep(inputs)
        return logits
