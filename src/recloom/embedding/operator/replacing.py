"""Putting the operator under a model's existing embedding modules."""

import functools
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from recloom.embedding.operator.borrowed import BorrowedEmbedding
from recloom.embedding.operator.sparse_batch import SparseBatch
from recloom.embedding.operator.torch_modules import TorchEmbedding
from recloom.embedding.store.table import POOLINGS, TABLE_DTYPES, Table

M = TypeVar("M", bound=nn.Module)

_TORCHREC, _JAGGED = "torchrec.modules.embedding_modules", "torchrec.sparse.jagged_tensor"


def replace_embeddings(model: M) -> M:
    """Make a model's `nn.Embedding`, `nn.EmbeddingBag` and TorchRec collections use Recloom.

    It changes them in place. They are called as before, and keep their parameters and their
    `state_dict` keys, but a sparse optimizer trains them from now on. A warning names those that
    are left as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a module, got {type(model).__name__}.")
    uses = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    left, taken = [], set[nn.Module]()
    for path, module in list(model.named_modules()):
        if module in taken or not (owners := _owners(module)):
            continue
        taken.update(owners)
        if any(isinstance(child, BorrowedEmbedding) for child in module.children()):
            continue
        if obstacle := next(_obstacles(module, owners, uses), None):
            left.append(f"{path or 'the model'} ({obstacle})")
        elif isinstance(module, TorchEmbedding):
            module.operator = BorrowedEmbedding([_table(path, module)], [module])
            module.operator.to(module.weight.dtype)
            module.__class__ = Embedding if isinstance(module, nn.Embedding) else EmbeddingBag
        else:
            _replace_collection(module, owners)
    if left:
        warnings.warn(
            f"These were not replaced, and still need a dense optimizer: {', '.join(left)}.",
            stacklevel=2,
        )
    return model


def _collections() -> tuple[type, ...]:
    """A model can only have TorchRec's if that has been imported."""
    if (torchrec := sys.modules.get(_TORCHREC)) is None:
        return ()
    return torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection


def _owners(module: Any) -> list[TorchEmbedding]:
    if isinstance(module, _collections()):
        return [*_named_tables(module).values()]
    return [module] if isinstance(module, TorchEmbedding) else []


def _named_tables(collection: Any) -> Any:
    return collection.embedding_bags if _is_pooled(collection) else collection.embeddings


def _is_pooled(collection: Any) -> bool:
    return hasattr(collection, "embedding_bags")


def _obstacles(
    module: nn.Module, owners: Sequence[TorchEmbedding], uses: Counter[int]
) -> Iterator[str]:
    for each in (module, *owners):
        if type(each) not in (nn.Embedding, nn.EmbeddingBag, *_collections()) or "forward" in vars(
            each
        ):
            yield f"{type(each).__name__} may have its own way to look up"
    for owner in owners:
        weight = dict(owner.named_parameters(recurse=False)).get("weight")
        if weight is None:
            yield "its weight is computed"
        elif uses[id(weight)] > 1:
            yield "its weight is tied to another module's"
        elif weight.dtype not in TABLE_DTYPES or not (weight.is_contiguous() and weight.numel()):
            yield f"its weight is {weight.dtype}, empty or not contiguous"
        if owner.max_norm is not None or owner.scale_grad_by_freq:
            yield "it has max_norm or scale_grad_by_freq"
        if owner.padding_idx is not None and not isinstance(module, nn.Embedding):
            yield "it has padding_idx"
        if getattr(owner, "mode", "none") not in POOLINGS:
            yield f"its mode is {owner.mode!r}"


def _table(path: str, module: TorchEmbedding) -> Table:
    """A table's name can hold no dot, and must not be one of the operator's attributes."""
    name = path.replace(".", "/") or "table"
    name = f"/{name}" if BorrowedEmbedding.reserves(name) else name
    pooling: Any = getattr(module, "mode", "none")
    return Table(name, *module.weight.shape, pooling, dtype=module.weight.dtype)  # type: ignore[misc]


class Embedding(nn.Embedding):
    operator: BorrowedEmbedding

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.is_nested:
            return super().forward(input)
        ids = input.flatten()
        offsets = torch.arange(2, device=ids.device) * ids.shape[0]
        output: torch.Tensor = self.operator(ids, offsets).view(*input.shape, self.embedding_dim)
        if self.padding_idx is None:
            return output
        return torch.where((input == self.padding_idx)[..., None], output.detach(), output)


class EmbeddingBag(nn.EmbeddingBag):
    operator: BorrowedEmbedding

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weights = per_sample_weights
        is_usual = input.dim() == (2 if offsets is None else 1) and not input.is_nested
        if not is_usual or (
            weights is not None and (self.mode, weights.shape) != ("sum", input.shape)
        ):
            return super().forward(input, offsets, weights)  # It will mostly name a mistake.
        if offsets is None:
            offsets = torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
        elif not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full([1], input.shape[0])])
        flat = None if weights is None else weights.flatten()
        output: torch.Tensor = self.operator(input.flatten(), offsets, flat)
        return output


def _replace_collection(collection: Any, owners: list[TorchEmbedding]) -> None:
    pooled = _is_pooled(collection)
    configs = collection.embedding_bag_configs() if pooled else collection.embedding_configs()
    features = [(name, n) for n, config in enumerate(configs) for name in config.feature_names]
    readers = Counter(name for name, _ in features)
    # TorchRec tells the outputs of a feature that reads several tables apart by those.
    outputs = [f"{x}@{configs[n].name}" if readers[x] > 1 else x for x, n in features]
    tables = [_table(name, owner) for name, owner in _named_tables(collection).items()]
    collection.operator = BorrowedEmbedding(tables, owners, [n for _, n in features], outputs)
    look_up = _look_up_bags if pooled else _look_up_ids
    collection.forward = functools.partial(look_up, collection, [x for x, _ in features], outputs)


def _is_usual(features: Any) -> bool:
    """TorchRec's own code takes the other batches, and its gradient is then passed on."""
    return (
        hasattr(features, "stride_per_key")
        and not features.variable_stride_per_key()
        and features.inverse_indices_or_none() is None
    )


def _selected(features: Any, keys: list[str], weighted: bool) -> SparseBatch:
    weights = features.weights() if weighted else None
    batch = SparseBatch(features.keys(), features.values(), features.offsets(), weights)
    if len(set(keys)) == len(keys):
        return batch.select(keys)
    parts = [batch.select([key]) for key in keys]
    lengths = torch.cat([batch.offsets.new_zeros(1), *(part.offsets.diff() for part in parts)])
    weights = torch.cat([x.weights for x in parts if x.weights is not None]) if weighted else None
    indices = torch.cat([part.indices for part in parts])
    return replace(batch, indices=indices, offsets=lengths.cumsum(0), weights=weights)


def _look_up_bags(collection: Any, keys: list[str], outputs: list[str], features: Any) -> Any:
    if not _is_usual(features):
        return type(collection).forward(collection, features)
    batch, operator = _selected(features, keys, collection.is_weighted()), collection.operator
    values = operator(batch.indices, batch.offsets, batch.weights).float()
    return sys.modules[_JAGGED].KeyedTensor(outputs, list(operator._features.dims), values)


def _look_up_ids(collection: Any, keys: list[str], outputs: list[str], features: Any) -> Any:
    if not _is_usual(features):
        return type(collection).forward(collection, features)
    batch, given = _selected(features, keys, False), features.to_dict()
    rows = collection.operator.per_feature(batch.indices, batch.offsets)
    return {
        name: sys.modules[_JAGGED].JaggedTensor(
            values=own.float(),
            lengths=given[key].lengths(),
            weights=given[key].values() if collection.need_indices() else None,
        )
        for name, key, own in zip(outputs, keys, rows, strict=True)
    }
