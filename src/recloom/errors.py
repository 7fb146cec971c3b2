"""The errors that several packages raise, and the checks of arguments that they share."""

import difflib
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

__all__ = ["UserError"]

_MAX_LISTED = 20


class UserError(ValueError):
    """A bad file, setting or argument. The message names the cause and the fix."""


class RankError(RuntimeError):
    """Another rank has failed, has gone, or does not answer."""

    @classmethod
    def gone(cls, who: str) -> "RankError":
        return cls(f"{who} has gone.")

    @classmethod
    def silent(cls, who: str, timeout: float) -> "RankError":
        return cls(
            f"{who} has not answered within the timeout, {timeout:g} s. It is stuck or cut off, "
            "or the ranks have made different calls."
        )


def suggest(name: str, known: Iterable[str], show: Callable[[str], str] = str) -> str:
    """Write a sentence that offers the known name closest to a misspelt one, or lists them."""
    choices = list(known)
    by_lower = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7):
        return f"Did you mean {show(by_lower[close[0]])!r}?"
    more = f" and {len(choices) - _MAX_LISTED} more" if len(choices) > _MAX_LISTED else ""
    return f"Choose from {', '.join(repr(show(c)) for c in choices[:_MAX_LISTED])}{more}."


def has_modules(*modules: str) -> bool:
    names = (module.partition(".")[0] for module in modules)
    return all(sys.modules.get(x, sys) is not None and importlib.util.find_spec(x) for x in names)


def require_extra(what: str, extra: str, *modules: str) -> None:
    if not has_modules(*modules):
        raise UserError(f"{what} needs an extra. Run: pip install 'recloom[{extra}]'")


def required(module: str, extra: str, what: str) -> Any:
    """Import a module that comes with one of Recloom's extras."""
    require_extra(what, extra, module)
    return importlib.import_module(module)


def is_whole_number(
    value: Any, minimum: float = -math.inf, *, or_bool: bool = False, or_scalar: bool = False
) -> bool:
    """Whether `value` is a Python or NumPy integer of at least `minimum`.

    Args:
        or_bool: Take True and False as 1 and 0. Elsewhere they are a sign of swapped arguments.
        or_scalar: Also take anything that can be an index, such as a tensor of one element.
    """
    if isinstance(value, bool) and not or_bool:
        return False
    # `int` comes first because it is much quicker to test for, and a lookup may ask.
    if isinstance(value, (int, Integral)) or (or_scalar and hasattr(value, "__index__")):
        return bool(value >= minimum)
    return False


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return the argument `name` as an `int`, or raise an error that says what it must be."""
    if not is_whole_number(value, minimum, or_scalar=True):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """Return the argument `name` as a `float`, or raise an error that says what it must be."""
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")
    return float(value)
