"""The error for a mistake that the user can fix."""

import difflib
from collections.abc import Iterable

__all__ = ["UserError"]


class UserError(ValueError):
    """A bad file, setting or argument. The message names the cause and the fix."""


def suggest(name: str, known: Iterable[str], most: int = 20) -> str:
    """A sentence that points from a misspelt name to the closest known one, or lists them."""
    choices = list(known)
    by_lower = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7):
        return f"Did you mean {by_lower[close[0]]!r}?"
    more = f" and {len(choices) - most} more" if len(choices) > most else ""
    return f"Choose from {', '.join(map(repr, choices[:most]))}{more}."
