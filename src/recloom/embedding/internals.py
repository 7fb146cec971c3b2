"""What Recloom's other packages may use of an operator, beyond its public interface.

These are functions, because any attribute of an operator would take a name away from its tables.
"""

from typing import cast

import torch
from torch import nn

from recloom.embedding.operator.base import Operator, TableModule
from recloom.embedding.operator.batched import BatchedEmbedding
from recloom.embedding.optim.base import SparseOptimizer


def table_module(operator: Operator, name: str) -> TableModule:
    return operator._table_module(name)


def table_modules(model: nn.Module) -> dict[str, TableModule]:
    """Each table of a model, by its `state_dict` key."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight": each for name, each in modules if isinstance(each, TableModule)}


def reset_rows(operator: BatchedEmbedding, name: str, rows: torch.Tensor) -> None:
    """Give some rows of a table their initial values, and fresh state in each of its optimizers.

    A step count belongs to the whole table, so it stays. So does a gradient that waits for a step.
    """
    module = operator._table_module(name)
    with operator._pending.lock:  # a step on another thread holds it too
        optimizers = cast(list[SparseOptimizer], list(operator._pending.owners))
        states = [state for optimizer in optimizers for state in optimizer._row_states(module)]
        module.store.reset_rows(module.weight, rows, states)
