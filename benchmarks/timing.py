"""Timing one function's calls inside a larger run."""

import contextlib
from time import perf_counter
from unittest import mock


@contextlib.contextmanager
def timing(owner, name):
    """Gives a list that gains the seconds of each call."""
    function, spent = getattr(owner, name), []

    def timed(*arguments, **options):
        start = perf_counter()
        result = function(*arguments, **options)
        spent.append(perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield spent
