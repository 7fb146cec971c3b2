"""Embedding tables addressed by feature name."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import nn

from recloom.embedding.kernels import KernelChoice
from recloom.embedding.operator.base import BadIds
from recloom.embedding.operator.batched import BatchedEmbedding
from recloom.embedding.operator.positions import PositionWeights
from recloom.embedding.operator.quantized import QuantizedEmbedding
from recloom.embedding.operator.sparse_batch import SparseBatch
from recloom.embedding.operator.torch_modules import TorchEmbedding, copy_weights, tables_like
from recloom.embedding.store.table import Table
from recloom.errors import suggest


class EmbeddingCollection(nn.Module):
    """A `BatchedEmbedding` that takes a `SparseBatch` or TorchRec's `KeyedJaggedTensor`.

        tables = [Table("user", 1000, 16), Table("item", 500, 16, "mean")]
        collection = EmbeddingCollection(tables, {"user": "user", "item": "item", "seen": "item"})
        collection(batch)["seen"]  # [batch, 16]

    Args:
        tables: The tables.
        features: The name of the table that each feature reads; by default, each table has one
            feature of its own name. A batch may order them otherwise, and hold others too.
        position_weights: By feature, how many places of a bag get a learned weight of their own.

    The other arguments are those of `BatchedEmbedding`.
    """

    operator: BatchedEmbedding | QuantizedEmbedding

    def __init__(
        self,
        tables: Iterable[Table],
        features: Mapping[str, str] | None = None,
        *,
        index_dtype: torch.dtype = torch.int64,
        offset_dtype: torch.dtype = torch.int64,
        bad_ids: BadIds = "raise",
        kernels: KernelChoice = "auto",
        position_weights: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        tables = tuple(tables)
        numbers = {table.name: number for number, table in enumerate(tables)}
        features = {name: name for name in numbers} if features is None else features
        for feature, table in features.items():
            if table not in numbers:
                raise ValueError(
                    f"Feature {feature!r} reads an unknown table, {table!r}. "
                    + suggest(str(table), numbers)
                )
        self.features = tuple(features)
        self.operator = BatchedEmbedding(
            tables,
            [numbers[table] for table in features.values()],
            index_dtype=index_dtype,
            offset_dtype=offset_dtype,
            bad_ids=bad_ids,
            kernels=kernels,
        )
        self.operator._features = replace(self.operator._features, names=self.features)
        self.position_weights = (
            PositionWeights(self.features, position_weights) if position_weights else None
        )

    @classmethod
    def from_modules(
        cls,
        modules: Mapping[str, TorchEmbedding],
        features: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Self:
        """Copy `nn.EmbeddingBag` or `nn.Embedding` modules, given by table name."""
        collection = cls(tables_like(modules), features, **options)
        copy_weights(modules, collection.operator)
        if collection.position_weights is not None:
            collection.position_weights.to(collection.weight(next(iter(modules))).device)
        return collection

    def weight(self, name: str) -> torch.Tensor:
        """The operator's `weight`."""
        return self.operator.weight(name)

    def stored_ids(self, name: str) -> torch.Tensor:
        """The operator's `stored_ids`."""
        return cast(BatchedEmbedding, self.operator).stored_ids(name)

    def reset_parameters(self) -> None:
        """Draw every table's rows again, as after `to_empty`."""
        self.operator.reset_parameters()
        if self.position_weights is not None:
            self.position_weights.reset_parameters()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.operator.zero_grad(set_to_none)

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        """Each feature's `[bags, dim]` tensor, or `[ids, dim]` if its table is unpooled."""
        own = self._own_features(batch)
        parts = self.operator.per_feature(
            own.indices, own.offsets, own.weights, batch_sizes=own.batch_sizes
        )
        outputs = dict(zip(self.features, parts, strict=True))
        if (inverse := _inverse_indices(batch)) is None:
            return outputs
        self._require_pooled("A batch with inverse_indices")
        return {name: output[inverse[name]] for name, output in outputs.items()}

    def pooled(self, batch: Any) -> torch.Tensor:
        """All features side by side, `[batch, sum of feature dims]`, with no copy to join them."""
        self._require_pooled("pooled()")
        if _inverse_indices(batch) is not None:
            return torch.cat(list(self(batch).values()), dim=1)
        own = self._own_features(batch)
        if own.batch_sizes is not None and len(set(own.batch_sizes)) > 1:
            raise ValueError(
                f"pooled() needs one batch size, got {list(own.batch_sizes)}. "
                "Call the collection itself to get a tensor per feature."
            )
        output: torch.Tensor = self.operator(own.indices, own.offsets, own.weights)
        return output

    def sequences(
        self, batch: Any, features: Collection[str], length: int
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """As `forward`, but each of `features` keeps its ids apart, as `[bags, length, dim]`.

        A bag's ids take the last places, and the first place pools all that do not fit. Empty
        places are 0. The second dictionary says, as `[bags, length]`, which places are filled.
        """
        self._require_pooled("sequences()")
        if length < 1 or not set(features) <= set(self.features):
            raise ValueError(f"Give a length of at least 1, and features among {self.features}.")
        if _inverse_indices(batch) is not None:
            raise ValueError(
                "sequences() does not take inverse_indices. Give each sample its bags."
            )
        own, parts, present, first = self._own_features(batch), [], {}, 0
        count = len(self.features)
        for name, bags in zip(
            self.features,
            own.batch_sizes or [(own.offsets.shape[0] - 1) // count] * count,
            strict=True,
        ):
            starts, ends = (
                own.offsets[first : first + bags],
                own.offsets[first + 1 : first + bags + 1],
            )
            first += bags
            if name in features:
                back = torch.arange(length, -1, -1, dtype=ends.dtype, device=ends.device)
                bounds = torch.maximum(ends[:, None] - back, starts[:, None])
                bounds[:, 0] = starts
                starts, present[name] = bounds[:, :-1].flatten(), bounds.diff() > 0
            parts.append(starts)
        offsets, sizes = torch.cat([*parts, own.offsets[-1:]]), [x.shape[0] for x in parts]
        outputs = self.operator.per_feature(own.indices, offsets, own.weights, batch_sizes=sizes)
        return {
            name: output.unflatten(0, present[name].shape) if name in present else output
            for name, output in zip(self.features, outputs, strict=True)
        }, present

    def _require_pooled(self, what: str) -> None:
        if not self.operator._features.pooled:
            raise ValueError(f"{what} needs every table to have sum or mean pooling.")

    def _own_features(self, batch: Any) -> SparseBatch:
        if not isinstance(batch, SparseBatch):
            if not hasattr(batch, "stride_per_key"):
                raise TypeError(
                    f"Expected a SparseBatch or a KeyedJaggedTensor, got {type(batch).__name__}. "
                    "SparseBatch.from_lists builds one from a dictionary."
                )
            batch = SparseBatch._from_keyed_jagged(batch)
        own: SparseBatch = batch.select(self.features)
        return own if self.position_weights is None else self.position_weights(own)


def _inverse_indices(batch: Any) -> dict[str, torch.Tensor] | None:
    """For a deduplicated `KeyedJaggedTensor`: which of a feature's bags each sample uses."""
    inverse = batch.inverse_indices_or_none() if hasattr(batch, "inverse_indices_or_none") else None
    return None if inverse is None else dict(zip(*inverse, strict=True))
