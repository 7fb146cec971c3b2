"""Reaching into a batch of any shape."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_map


def mapped(batch: Any, change: Callable[[Any], Any], is_wanted: Callable[[Any], bool]) -> Any:
    """A copy of its tuples, lists, dictionaries and dataclasses, with the wanted values changed."""

    def visit(value: Any) -> Any:
        if is_wanted(value):
            return change(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                inner = mapped(getattr(value, field.name), change, is_wanted)
                object.__setattr__(value, field.name, inner)
        return value

    return tree_map(visit, batch, is_leaf=is_wanted)
