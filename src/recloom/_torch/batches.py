"""Reaching into a batch of any shape."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from recloom._torch import private


def mapped(batch: Any, change: Callable[[Any], Any], is_wanted: Callable[[Any], bool]) -> Any:
    """Copy a batch's tuples, lists, dictionaries and dataclasses, changing the wanted values."""

    def visit(value: Any) -> Any:
        if is_wanted(value):
            return change(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in dataclasses.fields(value):
                inner = mapped(getattr(value, field.name), change, is_wanted)
                object.__setattr__(value, field.name, inner)
        return value

    return private.tree_map(visit, batch, is_leaf=is_wanted)
