"""What the training loop may use of a sharded model, beyond its public interface."""

from torch import nn

from recloom._distributed.group import ProcessGroup
from recloom.sharding.model import ShardedModel
from recloom.sharding.operator import ShardedEmbedding


def group_of(model: nn.Module) -> ProcessGroup:
    """Return the ranks that hold a model's tables. For an ordinary model, that is this process."""
    if isinstance(model, ShardedModel):
        return model._process_group
    for module in model.modules():
        if isinstance(module, ShardedEmbedding):
            return module._routes.group
    return ProcessGroup()


def call_count(model: ShardedModel) -> int:
    """Count the calls of the model itself, which are the ones that average dense gradients."""
    return model._calls
