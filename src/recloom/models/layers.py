"""Parts that the models share."""

import itertools
from collections.abc import Sequence

from torch import nn

from recloom.embedding import EmbeddingCollection


def mlp(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers through these widths, each followed by a ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


def feature_dims(embeddings: EmbeddingCollection) -> list[int]:
    operator = embeddings.operator
    return [operator.tables[table].dim for table in operator.feature_table_map]
