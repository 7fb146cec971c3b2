"""What Recloom's other packages may use of an operator, beyond its public interface.

These are functions, because any attribute of an operator would take a name away from its tables.
"""

from torch import nn

from recloom.embedding.operator.base import Operator, TableModule


def table_module(operator: Operator, name: str) -> TableModule:
    return operator._table_module(name)


def table_modules(model: nn.Module) -> dict[str, TableModule]:
    """Each table of a model, by its `state_dict` key."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight": each for name, each in modules if isinstance(each, TableModule)}
