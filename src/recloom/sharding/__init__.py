"""Placing a model's tables on the ranks of `torch.distributed`."""

from recloom.sharding.errors import RankError
from recloom.sharding.model import ShardedModel, shard
from recloom.sharding.placement import Plan
from recloom.sharding.planner import plan

__all__ = ["Plan", "RankError", "ShardedModel", "plan", "shard"]
