"""Placing a model's tables on the ranks of `torch.distributed`."""

from recloom.errors import RankError
from recloom.sharding.model import ShardedModel
from recloom.sharding.placement import Plan
from recloom.sharding.planner import plan
from recloom.sharding.sharder import shard

__all__ = ["Plan", "RankError", "ShardedModel", "plan", "shard"]
