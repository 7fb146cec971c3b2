"""A model's weights in one file, also when its tables lie on several ranks."""

import json
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from recloom.embedding.base import TableModule
from recloom.embedding.region import Region
from recloom.sharding import ShardedModel
from recloom.sharding.operator import ShardedEmbedding
from recloom.sharding.team import Team
from recloom.train.storage import shards, tensor_file

_BLOCK_BYTES = 1 << 22


def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the `state_dict` as a safetensors file, which appears whole or not at all.

    For a sharded model, every rank calls this, and rank 0 writes the whole tables a few megabytes
    at a time. The model can load the file in one process, or sharded in any way.
    """
    module = model.module if isinstance(model, ShardedModel) else model
    teams = (each._routes.team for each in module.modules() if isinstance(each, ShardedEmbedding))
    team = model._team if isinstance(model, ShardedModel) else next(teams, Team())
    weights, tables = shards.whole_weights(module), shards.tables_of(module)

    def pieces(key: str) -> Iterator[torch.Tensor]:
        if key in tables and tables[key].is_shard:
            yield from _gathered(tables[key], team)
        else:
            yield weights[key]

    def write() -> None:
        stream = (piece for key in tensor_file.in_order(weights) for piece in pieces(key))
        try:
            if not team.rank:
                tensor_file.write(Path(path), weights, {"format": "pt"}, stream)
        finally:
            deque(stream, maxlen=0)  # the ranks stay in step, also if the disk is full

    team.together(write)


def _gathered(module: TableModule, team: Team) -> Iterator[torch.Tensor]:
    """On rank 0, the whole table in blocks of rows."""
    weight, whole = module.weight.detach(), Region.whole(module.whole)
    own = module.region._replace(rows=range(0)) if module.is_copy else module.region
    described = team.gather(json.dumps(shards.region_as_lists(own)).encode())
    regions = [shards.region_from_lists(json.loads(each)) for each in described]
    height = max(1, _BLOCK_BYTES // (module.whole.dim * weight.itemsize))
    for start in whole.rows[::height]:
        block = whole._replace(rows=whole.rows[start : start + height])
        sent = own.view(weight, own.overlap(block)).flatten().contiguous()
        parts = [block.overlap(region) for region in regions]
        sizes = [0 if team.rank else len(part.rows) * len(part.columns) for part in parts]
        received = team.exchange(sent, [len(sent)] + [0] * (team.size - 1), sizes)()
        if not team.rank:
            values = weight.new_empty(block.shape)
            for part, piece in zip(parts, received.split(sizes), strict=True):
                block.view(values, part).copy_(piece.view(part.shape))
            yield values
