"""Turning a plain function, such as a row rule, into a Triton function by calling it on symbols."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl

from recloom.embedding.kernels.rules import MAX_STATES, Recipe


def _operator(template: str) -> Callable[..., "_Symbol"]:
    return lambda self, *others: self.define(template.format(self, *others))


class _Symbol:
    """Stands in for a tensor, and writes a line of source for all that is done to it."""

    def __init__(self, name: str, lines: list[str]) -> None:
        self._name, self._lines = name, lines

    def __str__(self) -> str:
        return self._name

    def define(self, expression: str) -> "_Symbol":
        self._lines.append(f"v{len(self._lines)} = {expression}")
        return _Symbol(f"v{len(self._lines) - 1}", self._lines)

    __add__ = __radd__ = _operator("{0} + {1}")
    __mul__ = __rmul__ = _operator("{0} * {1}")
    __sub__, __rsub__, __neg__ = _operator("{0} - {1}"), _operator("{1} - {0}"), _operator("-{0}")
    # Triton's usual division and root are approximate.
    __truediv__ = _operator("tl.div_rn({0}, {1} * 1.0)")
    __rtruediv__ = _operator("tl.div_rn({1} * 1.0, {0})")
    sqrt = _operator("tl.sqrt_rn({0})")
    __gt__, select = _operator("{0} > {1}"), _operator("tl.where({0}, {1}, {2})")
    __xor__, __rshift__ = _operator("{0} ^ {1}"), _operator("{0} >> {1}")
    __and__ = _operator("{0} & {1}")
    # These two read the arguments of a row rule.
    sum = _operator("tl.sum(tl.where(inside, {0}, 0.0), 1, keep_dims=True)")
    shape = property(lambda self: (_Symbol("dim", self._lines),))

    def clamp(self, min: Any = None, max: Any = None) -> "_Symbol":
        """NaN stays NaN."""
        low = self if min is None else self.define(f"tl.where({self} < {min}, {min}, {self})")
        return low if max is None else low.define(f"tl.where({low} > {max}, {max}, {low})")


def traced(function: Callable[..., Sequence[Any]], *arguments: str) -> Any:
    lines: list[str] = []
    results = function(*(_Symbol(name, lines) for name in arguments))
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(map(str, results))}"])
    name = f"traced_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}({', '.join(arguments)}):\n{body}", f"<{name}>"
    # Triton compiles from source, which it finds through this cache.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


@functools.cache
def traced_rule(recipe: Recipe, states: tuple[str, ...]) -> Any:
    """It returns the new weight, and both states."""

    def apply(w: _Symbol, g: _Symbol, *others: _Symbol) -> list[Any]:
        state = SimpleNamespace(**dict(zip(states, others, strict=False)))
        numbers = {
            name: w.define(f"tl.cast(numbers[{place}], tl.float32)")
            for place, name in enumerate(recipe.numbers)
        }
        new = recipe.rule(w, g, state, SimpleNamespace(**numbers, **dict(recipe.switches)))
        return [new, *(getattr(state, name) for name in states), *others[len(states) : MAX_STATES]]

    return traced(apply, "w", "g", "state0", "state1", "numbers", "dim", "inside")
