"""The optimizers' shared arguments, and the valid range of every setting."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypedDict


class Options(TypedDict, total=False):
    """Keyword arguments that every sparse optimizer takes; see `SparseOptimizer`."""

    clip_value: float | None
    stochastic_rounding: bool
    seed: int | None
    tables: Collection[str] | None
    per_table: Mapping[str, Mapping[str, Any]] | None


_Range = tuple[str, Callable[[Any], bool]]

_AT_LEAST_ZERO: _Range = ("a finite number, 0 or more", lambda x: 0 <= x < math.inf)
# Smaller numbers become 0 in float32, and a row with no gradient would then divide 0 by 0.
_POSITIVE: _Range = ("a finite number above 0", lambda x: 1e-37 < x < math.inf)
_LIMIT: _Range = ("None or a number above 0", lambda x: x is None or x > 0)
_SWITCH: _Range = ("True or False", lambda x: isinstance(x, bool))

_RANGES: dict[str, _Range] = {
    "lr": _AT_LEAST_ZERO,
    "weight_decay": _AT_LEAST_ZERO,
    "eps": _POSITIVE,
    "eta": _POSITIVE,
    "clip_value": _LIMIT,
    "max_norm": _LIMIT,
    "decoupled_weight_decay": _SWITCH,
    "stochastic_rounding": _SWITCH,
    "momentum": ("at least 0 and below 1", lambda x: 0 <= x < 1),
    "betas": (
        "two numbers, each at least 0 and below 1",
        lambda x: len(x) == 2 and all(0 <= beta < 1 for beta in x),
    ),
    "seed": ("a whole number", lambda x: isinstance(x, int)),
}


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name in _RANGES:
            wanted, holds = _RANGES[name]
            try:
                valid = holds(value)
            except TypeError:
                valid = False
            if not valid:
                raise ValueError(f"{name} must be {wanted}, got {value!r}.")


def unchangeable(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Copy a parameter group, unless one of its settings could be changed in place."""
    values = (value for name, value in settings.items() if name in _RANGES)
    is_fixed = all(isinstance(value, int | float | tuple | None) for value in values)
    return dict(settings) if is_fixed else None
