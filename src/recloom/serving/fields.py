"""From cells to a graph's inputs, through training's own encoder.

A call of the encoder costs far more than one row's cells do. So what it gives for a cell is packed
into bytes and remembered, and a row is mostly put together from those.
"""

import itertools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from recloom.data.additions import completed, needed_for
from recloom.data.chunk import Chunk
from recloom.data.formats.objects import column_of
from recloom.features.added import Added
from recloom.features.encoder import Encoder
from recloom.features.gathering import Gathering, widened
from recloom.serving.graph import Graph, Inputs
from recloom.serving.tables import Array

REMEMBERED_BYTES = 64 << 20
_FEW = 32  # More new cells than this are quicker through Arrow.
_ENTRY_BYTES = 150  # Python takes about so many for an entry, beside its text.
OWN_KEYS = frozenset({str, int, type(None)})  # No two of these are equal and yet read differently.
_SPELT = (float, bool, list, tuple, np.number, np.bool_, np.str_)


class UnusualCellError(Exception):
    """The cell cannot be told from others by its text, so it is not to be remembered."""


def key_of(cell: Any) -> Any:
    if type(cell) in OWN_KEYS:
        return cell
    if isinstance(cell, _SPELT):
        return (repr(cell),)
    raise UnusualCellError


class Field:
    """The model's columns that follow from the same cells, as a side table's do from its key.

    A packed row is float64, which holds every id and every float32 exactly. It has the numbers, the
    single ids, each list's inputs, and how many ids each list has and how many are unseen.

    Attributes:
        reads: The cells' names. The last may be those that a row need not have.
    """

    def __init__(
        self, encoder: Encoder, columns: list[str], added: Added, graph: Graph, budget: int
    ) -> None:
        self._encoder, self._graph, self._budget = encoder.only(columns), graph, budget
        wanted = {*self._encoder.columns}
        self._additions = [x for x in added.row_by_row if wanted & {*x.columns}]
        tables = [x for x in added.tables if wanted & {*x.columns}]
        self._gathering = Gathering(self._encoder, tables)
        self.optional = [name for x in self._additions if x.may_be_given for name in x.columns]
        self.reads = [*needed_for(self._encoder.columns, added.all), *self.optional]
        self.numbers, self.singles, self.lists = encoder.places_of(columns)
        none = np.empty(0, np.int64), np.zeros(2, np.int64), None
        self.parts = [
            (place, name, values.shape[1:])
            for place in self.lists
            for name, values in graph.of_list(place, *none).items()
        ]
        self.width = len(self.numbers) + len(self.singles) + 2 * len(self.lists)
        self.width += sum(int(np.prod(shape)) for *_, shape in self.parts)
        self.memo: dict[Any, bytes] = {}
        self._used, self._spelling = 0, encoder.settings.id_spelling
        self._role = (
            encoder.roles[columns[0]] if self.reads == columns and len(self.parts) < 2 else None
        )

    def packed(self, chunk: Chunk) -> Array:
        gathering = self._gathering
        own = gathering.encode(completed(chunk, self._additions, gathering.columns))
        rows, counts = widened(own, gathering.sides, gathering.order), []
        parts = [rows.dense, rows.ids]
        for number, (place, (ids, offsets)) in enumerate(zip(self.lists, rows.lists, strict=True)):
            found = self._graph.of_list(place, ids, offsets, rows.scales.get(number)).values()
            parts += [values.reshape(len(rows), -1) for values in found]
            unseen = np.append(0, (ids == 0).cumsum())[offsets]
            counts += [np.diff(x)[:, None] for x in (offsets, unseen)]
        return np.concatenate(parts + counts, 1, dtype=np.float64)

    def _tidy(self, cell: Any) -> bytes | None:
        if self._role is None or (found := self._role.encode_tidy(cell)) is None:
            return None
        if (ids := found.listed) is None:
            return array("d", found.words).tobytes()
        return array(
            "d", [*self._graph.pooled(self.lists[0], ids), len(ids), ids.count(0)]
        ).tobytes()

    def _packed_cells(self, cells: Sequence[Sequence[Any]], place: Callable[[int], str]) -> bytes:
        if len(cells[0]) <= _FEW and all(found := [*map(self._tidy, cells[0])]):
            return b"".join(found)  # type: ignore[arg-type]
        arrays = [column_of(list(x), self._spelling) for x in cells]
        return self.packed(Chunk(pa.record_batch(arrays, self.reads), place)).tobytes()

    def _remember(self, new: dict[Any, bytes]) -> None:
        cost = len(repr([*new])) + (8 * self.width + _ENTRY_BYTES) * len(new)
        if self._used + cost > self._budget:
            self.memo, self._used = {}, 0
        if cost <= self._budget:
            self.memo.update(new)
            self._used += cost

    def recalled_one(self, row: Mapping[str, Any], place: Callable[[int], str]) -> bytes:
        if self._role is not None and (found := self._tidy(cell := row[self.reads[0]])):
            if type(cell) in OWN_KEYS:
                self._remember({cell: found})
            return found
        return self.recalled([[row.get(name)] for name in self.reads], place)

    def recalled(self, cells: Sequence[Sequence[Any]], place: Callable[[int], str]) -> bytes:
        """Pack some rows, given a list of cells for each of `reads`."""
        own = [x if OWN_KEYS.issuperset(map(type, x)) else [*map(key_of, x)] for x in cells]
        keys = own[0] if len(own) == 1 else [*zip(*own, strict=True)]
        found: list[Any] = [*map(self.memo.get, keys)]
        if None not in found:
            return b"".join(found)
        new: dict[Any, Any] = {}
        for row, entry in enumerate(found):
            if entry is None:
                new.setdefault(keys[row], row)
        rows, size = list(new.values()), 8 * self.width
        missed = [[x[row] for row in rows] for x in cells]
        content = self._packed_cells(missed, lambda row: place(rows[row]))
        new = {key: content[size * n : size * (n + 1)] for n, key in enumerate(new)}
        self._remember(new)
        return b"".join([x or new[key] for key, x in zip(keys, found, strict=True)])


def fields_of(encoder: Encoder, added: Added, graph: Graph) -> list[Field]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, role in encoder.roles.items():
        groups.setdefault(tuple(needed_for(role.reads, added.all)), []).append(name)
    budget = REMEMBERED_BYTES // len(groups)
    return [Field(encoder, columns, added, graph, budget) for columns in groups.values()]


class Block:
    """Some fields, whose packed rows lie side by side."""

    def __init__(self, fields: Sequence[Field], graph: Graph, singles: int) -> None:
        self.fields, self._tables, self._singles = fields, graph.tables, singles
        words = itertools.count()
        numbers, ids, counts, self._parts = [], [], [], []
        for field in fields:
            numbers += [(place, next(words)) for place in field.numbers]
            ids += [(place, next(words)) for place in field.singles]
            for place, name, shape in field.parts:
                own = [*itertools.islice(words, int(np.prod(shape)))]
                self._parts.append((name, singles + place, slice(own[0], own[-1] + 1), shape))
            counts += [(singles + place, next(words), next(words)) for place in field.lists]
        self._numbers, self._ids = (
            np.array(x, np.int64).reshape(-1, 2).T.copy() for x in (numbers, ids)
        )
        self._lists = np.array(counts, np.int64).reshape(-1, 3).T.copy()
        self._starts = graph.tables.starts[self._ids[0]]
        self._one_each = np.bincount(self._ids[0], minlength=len(graph.tables.starts))
        self._names = [field.reads[0] if len(field.reads) == 1 else None for field in fields]

    def of_row(self, row: Mapping[str, Any], place: Callable[[int], str]) -> Array:
        """This is `of_rows` for one row, with less to do for each field."""
        parts = []
        for field, name in zip(self.fields, self._names, strict=True):
            is_plain = name is not None and type(cell := row[name]) in OWN_KEYS
            found = field.memo.get(cell) if is_plain else None
            parts.append(found or field.recalled_one(row, place))
        return np.frombuffer(b"".join(parts))[None]

    def of_rows(
        self,
        rows: Sequence[Mapping[str, Any]],
        context: Mapping[str, Any],
        place: Callable[[int], str],
    ) -> Array:
        parts = [np.empty((len(rows), 0))]
        for field in self.fields:
            given = [(name, context.get(name)) for name in field.reads]
            cells = [[row.get(name, shared) for row in rows] for name, shared in given]
            parts.append(np.frombuffer(field.recalled(cells, place)).reshape(len(rows), -1))
        return np.concatenate(parts, 1)

    def of_chunk(self, chunk: Chunk) -> Array:
        return np.concatenate(
            [np.empty((len(chunk), 0)), *(x.packed(chunk) for x in self.fields)], 1
        )

    def fill(self, inputs: Inputs, packed: Array, tally: Array) -> None:
        """`tally` gains, for each feature, how many ids it has had and how many were unseen."""
        (places, words), vectors = self._ids, inputs["vectors"]
        ids = packed.take(words, 1).astype(np.int64)
        inputs["ids"][:, places], vectors[:, places] = ids, self._tables.rows(self._starts, ids)
        inputs["numbers"][:, self._numbers[0]] = packed.take(self._numbers[1], 1)
        tally[0] += self._one_each * len(ids)
        if not ids.all():
            tally[1][places] += (ids == 0).sum(0)
        for name, place, own, shape in self._parts:
            target = vectors[:, place] if name == "vectors" else inputs[name]
            target[:] = packed[:, own].reshape(-1, *shape)
        if self._lists.size:
            tally[:, self._lists[0]] += packed.take(self._lists[1:], 1).sum(0)
