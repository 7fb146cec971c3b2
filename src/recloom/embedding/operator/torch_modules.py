"""Taking over the tables of PyTorch's own embedding modules."""

from collections.abc import Mapping

import torch
from torch import nn

from recloom.embedding.operator.base import Operator
from recloom.embedding.store.table import Table

TorchEmbedding = nn.Embedding | nn.EmbeddingBag

# Options that would make the copy compute something else, and what to do about each.
_UNSUPPORTED = {
    "padding_idx": "leave padding out of the bags, or give it as -1 with bad_ids='skip'",
    "max_norm": "use the max_norm of RowwiseAdagrad",
    "scale_grad_by_freq": "use an adaptive optimizer such as RowwiseAdagrad",
}


def tables_like(modules: Mapping[str, TorchEmbedding]) -> list[Table]:
    tables = []
    names: dict[int, str] = {}
    for name, module in modules.items():
        if not isinstance(module, TorchEmbedding):
            raise TypeError(
                f"{name!r} is a {type(module).__name__}, not an nn.EmbeddingBag or nn.Embedding."
            )
        for option, fix in _UNSUPPORTED.items():
            if (value := getattr(module, option)) is not None and value is not False:
                raise ValueError(f"{name!r} has {option}={value}. Unset it, and {fix}.")
        if (twin := names.setdefault(id(module.weight), name)) != name:
            raise ValueError(
                f"{twin!r} and {name!r} share their weights. Pass one, and map both features to it."
            )
        rows, dim = module.weight.shape
        pooling = getattr(module, "mode", "none")
        tables.append(Table(name, rows, dim, pooling, dtype=module.weight.dtype, init_scale=0))  # type: ignore[arg-type]
    return tables


def copy_weights(modules: Mapping[str, TorchEmbedding], operator: Operator) -> None:
    if next(operator.parameters()).is_meta:
        raise ValueError("from_modules needs whole tables. Pass shard() the model, already built.")
    operator.to(next(iter(modules.values())).weight.device)
    if len(dtypes := {module.weight.dtype for module in modules.values()}) == 1:
        operator.to(dtypes.pop())  # so that the output has their dtype too
    with torch.no_grad():
        for name, module in modules.items():
            weight = operator._table_module(name).weight
            weight.copy_(module.weight).requires_grad_(module.weight.requires_grad)
