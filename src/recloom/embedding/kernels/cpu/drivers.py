"""Compiling the drivers, and keeping them on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from recloom._native import intrinsics
from recloom.embedding.kernels import layout, rules


def driver(function: Callable[[Any], None]) -> Callable[[], Any]:
    """Decorate a Numba function of one address. Calling the result compiles it, once."""

    @functools.cache
    def compiled() -> Any:
        # Numba names its cache entry after the function, and notices changes only in the
        # function's own file; the digest covers the helpers and records in other files.
        function.__qualname__ = f"{function.__name__}_{_source_digest()}"
        build = functools.partial(numba.cfunc, "void(voidptr)", error_model="numpy")
        try:
            return build(cache=True)(function)
        except Exception:  # no writable folder, or a damaged entry; a true fault recurs below
            return build(cache=False)(function)

    return compiled


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    others = [Path(module.__file__ or "") for module in (intrinsics, layout, rules)]
    for path in [*others, *sorted(Path(__file__).parent.glob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
