"""The error for a mistake that the user can fix."""

import difflib
from collections.abc import Callable, Iterable

__all__ = ["UserError"]

_MAX_LISTED = 20


class UserError(ValueError):
    """A bad file, setting or argument. The message names the cause and the fix."""


def suggest(name: str, known: Iterable[str], show: Callable[[str], str] = str) -> str:
    """A sentence that points from a misspelt name to the closest known one, or lists them."""
    choices = list(known)
    by_lower = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7):
        return f"Did you mean {show(by_lower[close[0]])!r}?"
    more = f" and {len(choices) - _MAX_LISTED} more" if len(choices) > _MAX_LISTED else ""
    return f"Choose from {', '.join(repr(show(c)) for c in choices[:_MAX_LISTED])}{more}."
