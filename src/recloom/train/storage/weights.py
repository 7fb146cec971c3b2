"""A model's weights in one file, also when its tables lie on several ranks."""

import json
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom._torch import tensor_file
from recloom.embedding.internals import table_modules
from recloom.embedding.operator.base import TableModule
from recloom.embedding.store.region import Region
from recloom.sharding import ShardedModel
from recloom.sharding.operator import ShardedEmbedding
from recloom.train.storage import shards

_BLOCK_BYTES = 1 << 22


def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the `state_dict` as a safetensors file, which appears whole or not at all.

    For a sharded model, every rank calls this, and rank 0 writes the whole tables a few megabytes
    at a time. The model can load the file in one process, or sharded in any way.
    """
    module = model.module if isinstance(model, ShardedModel) else model
    process_groups = (
        each._routes.group for each in module.modules() if isinstance(each, ShardedEmbedding)
    )
    process_group = (
        model._process_group
        if isinstance(model, ShardedModel)
        else next(process_groups, ProcessGroup())
    )
    weights, tables = shards.whole_weights(module), table_modules(module)

    def pieces(key: str) -> Iterator[torch.Tensor]:
        if key in tables and tables[key].is_shard:
            yield from _gathered(tables[key], process_group)
        else:
            yield weights[key]

    def write() -> None:
        stream = (piece for key in tensor_file.in_order(weights) for piece in pieces(key))
        try:
            if not process_group.rank:
                tensor_file.write(Path(path), weights, {"format": "pt"}, stream)
        finally:
            deque(stream, maxlen=0)  # the ranks stay in step, also if the disk is full

    process_group.together(write)


def _gathered(module: TableModule, process_group: ProcessGroup) -> Iterator[torch.Tensor]:
    """On rank 0, the whole table in blocks of rows."""
    weight, whole = module.weight.detach(), Region.whole(module.whole)
    own = module.region._replace(rows=range(0)) if module.is_copy else module.region
    described = process_group.gather(json.dumps(shards.region_as_lists(own)).encode())
    regions = [shards.region_from_lists(json.loads(each)) for each in described]
    height = max(1, _BLOCK_BYTES // (module.whole.dim * weight.itemsize))
    for start in whole.rows[::height]:
        block = whole._replace(rows=whole.rows[start : start + height])
        sent = own.view(weight, own.overlap(block)).flatten().contiguous()
        parts = [block.overlap(region) for region in regions]
        sizes = [0 if process_group.rank else len(part.rows) * len(part.columns) for part in parts]
        received = process_group.exchange(
            sent, [len(sent)] + [0] * (process_group.size - 1), sizes
        )()
        if not process_group.rank:
            values = weight.new_empty(block.shape)
            for part, piece in zip(parts, received.split(sizes), strict=True):
                block.view(values, part).copy_(piece.view(part.shape))
            yield values
