"""The routine of an optimizer step: sum each row's gradients, and apply a row rule to it."""

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from recloom._native import compiler
from recloom._native.builder import F32, I32, I64, Function, Value, Variable
from recloom.embedding.kernels import rounding
from recloom.embedding.kernels.cpu.records import ROW_SHIFT, SCRATCH, TABLE, UPDATE
from recloom.embedding.kernels.cpu.rows import (
    Piece,
    Rows,
    prefetch_distance,
    sum_pieces,
    tile_width,
    tiles,
)
from recloom.embedding.kernels.rules import Recipe

_KEYS_AHEAD = 16
States = tuple[tuple[str, bool], ...]  # each name, and whether it has one number per row


def _elementwise(apply: Callable[..., Value], swap: bool = False) -> Callable[..., "_Row"]:
    def method(self: "_Row", *others: Any) -> "_Row":
        def emit(piece: Piece) -> Value:
            values = [x.at(piece) if isinstance(x, _Row) else x for x in (self, *others)]
            return apply(*values[:: -1 if swap else 1])

        return _Row(self.function, self.shape[0], emit)

    return method


class _Row:
    """Stands in for a row in a rule. It emits code only when a sum or a store asks for a piece."""

    def __init__(self, function: Function, dim: int, emit: Callable[[Piece], Value]) -> None:
        self.function, self.shape = function, (dim,)
        self.at = functools.cache(emit)

    __add__ = __radd__ = _elementwise(operator.add)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __sub__, __rsub__ = _elementwise(operator.sub), _elementwise(operator.sub, swap=True)
    __truediv__ = _elementwise(operator.truediv)
    __rtruediv__ = _elementwise(operator.truediv, swap=True)
    __neg__ = _elementwise(operator.neg)
    sqrt = _elementwise(Value.sqrt)

    def clamp(self, min: Any = None, max: Any = None) -> "_Row":
        return _elementwise(Value.clamp)(self, min, max)

    def sum(self) -> Value:
        total = Variable(self.function.constant(F32, -0.0))  # adding to -0.0 compiles to nothing
        for tile in tiles(self.function, self.shape[0]):
            total.add(sum_pieces([self.at(piece) for piece in tile]))
        return total.get()


class _Update(Function):
    def __init__(
        self,
        recipe: Recipe,
        weighted: bool,
        dim: int,
        dtype: torch.dtype,
        states: States,
        stochastic: bool,
    ) -> None:
        super().__init__(4)
        update, table, scratch, self._distinct = self.arguments
        self._recipe, self._dim, self._stochastic = recipe, dim, stochastic
        self._weighted = weighted
        self._keys, self._runs, self._base, self._elements, self._scales, self._spill = (
            scratch.field(SCRATCH, name)
            for name in ("keys", "runs", "base", "elements", "scales", "row")
        )
        self._weight = Rows(table.field(TABLE, "weight"), dtype, dim)
        self._seed = update.field(UPDATE, "seed") ^ table.field(TABLE, "salt")
        self._states = {
            name: Rows(table.field(TABLE, f"state{i}"), torch.float32, 1 if rowwise else dim)
            for i, (name, rowwise) in enumerate(states)
        }
        self._rowwise = {name for name, rowwise in states if rowwise}
        numbers = update.field(UPDATE, "settings")
        self._settings = SimpleNamespace(
            **{name: (numbers + 4 * i).load(F32) for i, name in enumerate(recipe.numbers)},
            **dict(recipe.switches),
        )

    def build(self) -> str:
        stores = [self._weight, *self._states.values()]
        distance = prefetch_distance(sum(rows.row_bytes for rows in stores))

        def prefetch(run: Value) -> None:
            for rows in stores:
                rows.prefetch_whole(self._key(self._runs.index(run)) >> ROW_SHIFT)

        with self.loop(0, self._distinct.clamp(max=distance)) as run:
            prefetch(run)
        with self.loop(0, self._distinct) as run:
            prefetch(run + distance)
            begin, end = self._runs.index(run), self._runs.index(run + 1)
            self._apply_rule(self._key(begin) >> ROW_SHIFT, self._sum_gradients(begin, end))
        return self.finish()

    def _key(self, index: Value) -> Value:
        return (self._keys + index * 8).load(I64)

    def _row(self, emit: Callable[[Piece], Value]) -> _Row:
        return _Row(self, self._dim, emit)

    def _sum_gradients(self, begin: Value, end: Value) -> _Row:
        fits = self._dim <= tile_width()
        for tile in tiles(self, self._dim):
            sums = [Variable(self.constant(F32, 0, piece.width)) for piece in tile]
            with self.loop(begin, end) as index:
                element = self._keys.index(index * 2)
                scale: Value | float = 1.0
                if self._weighted:
                    element, scale = (
                        self._elements.index(element),
                        (self._scales + element * 4).load(F32),
                    )
                else:
                    coming = self._base + self._keys.index((index + _KEYS_AHEAD) * 2) * 4
                    (coming + tile[0].column * 4).prefetch(4 * sum(p.width for p in tile), level=1)
                source = self._base + element * 4
                for total, piece in zip(sums, tile, strict=True):
                    total.add(piece.load(source) * scale)
            if not fits:
                for total, piece in zip(sums, tile, strict=True):
                    piece.store(self._spill, total.get())
        if fits:
            return self._row(lambda piece: sums[piece.number].get())
        return self._row(lambda piece: piece.load(self._spill))

    def _apply_rule(self, row: Value, gradient: _Row) -> None:
        address = self._weight.address(row)
        places = {name: rows.address(row) for name, rows in self._states.items()}
        state = SimpleNamespace()
        for name, place in places.items():
            load = functools.partial(Piece.load, floats=place)
            setattr(state, name, place.load(F32) if name in self._rowwise else self._row(load))
        weight = self._row(functools.partial(self._weight.load, address))
        new = self._recipe.rule(weight, gradient, state, self._settings)

        key = None
        if self._stochastic:
            key = rounding.mix((row ^ self._seed).convert("trunc", I32))
        wide = [name for name in places if name not in self._rowwise]
        for tile in tiles(self, self._dim):
            for piece in tile:
                # Rows are lazy, so every read of this piece must come before the first write.
                values = [getattr(state, name).at(piece) for name in wide]
                self._weight.store(address, piece, new.at(piece), key)
                for name, value in zip(wide, values, strict=True):
                    piece.store(places[name], value)
        for name in sorted(self._rowwise):
            places[name].store(getattr(state, name))


@functools.cache
def update(
    recipe: Recipe, weighted: bool, dim: int, dtype: torch.dtype, states: States, stochastic: bool
) -> int:
    return compiler.routine_address(
        _Update(recipe, weighted, dim, dtype, states, stochastic).build()
    )
