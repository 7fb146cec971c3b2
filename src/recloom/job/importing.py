"""Finding and calling a user's class, which a config names by its import path."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any, TypeVar

from recloom.errors import UserError

T = TypeVar("T")


def users_class(path: str, base: type[T], key: str) -> type[T]:
    """`key` is the setting that holds the path."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise UserError(f"{key}: {path!r} is not an import path. Write it as 'my_module:MyClass'.")
    # Unlike `python -m`, an installed command does not look in the current folder.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
        importlib.invalidate_caches()
    try:
        kind = getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise UserError(
            f"{key}: {path!r} cannot be imported ({error}). Put the module in the current folder "
            "or on PYTHONPATH."
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UserError(
            f"{key}: {path!r} must name a subclass of {base.__name__}. Check that {module} "
            "defines it."
        )
    return kind


def built(kind: type[T], where: str, *given: Any, args: dict[str, Any]) -> T:
    try:
        inspect.signature(kind).bind(*given, **args)
    except TypeError as error:
        raise UserError(
            f"{where}: {error}. Give its arguments as args = {{ name = value }}."
        ) from None
    try:
        return kind(*given, **args)
    except ValueError as error:
        raise UserError(f"{where} refuses its args: {error}") from None
