"""The base of the roles whose ids are numbered by a vocabulary, or hashed."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import pyarrow as pa

from recloom.data.chunk import Chunk, Mask
from recloom.data.names import setting
from recloom.data.settings import Section
from recloom.errors import UserError
from recloom.features.hashing import Buckets
from recloom.features.roles.base import Role
from recloom.features.settings import TableRows
from recloom.features.vocabulary import Vocabulary


class TableOptions(Section):
    table: str = ""
    """id, list: another column, whose vocabulary and table this one shares."""
    buckets: TableRows = 0
    """id, list: hash the ids into this many rows; 0 keeps a vocabulary."""


TableOptionsT = TypeVar("TableOptionsT", bound=TableOptions)


class Lookup(Role[TableOptionsT]):
    """A column owns the table of its own name, unless it shares that of another column.

    The ids of an earlier model keep their rows, and new ids come after them.
    """

    Options = TableOptions
    _may_hash = True

    @abstractmethod
    def ids(self, chunk: Chunk, rows: Mask) -> tuple[pa.Array, Mask]:
        """Give all the ids of a chunk, and say which of them belong to these rows."""

    @classmethod
    def describe(cls, options: TableOptionsT) -> str:
        shared = f", in the table of {options.table}" if options.table else ""
        return cls.name + shared + (f", in {options.buckets} buckets" if options.buckets else "")

    def check(self, roles: Mapping[str, Role[Any]]) -> None:
        if not (owner := self.options.table):
            return
        if not isinstance(other := roles.get(owner), Lookup) or other.options.table:
            raise UserError(
                f"{self.column!r} cannot share the table of {owner!r}, which has none of its own. "
                f"Name a column of ids, or add {setting(self.column, '', 'table')}."
            )
        if self.options.buckets:
            raise UserError(
                f"{self.column!r} shares the table of {owner!r}. Set the buckets on that column."
            )

    @property
    def table(self) -> str:
        return self.options.table or self.column

    def start(self, earlier: Self | None) -> None:
        self._may_hash = earlier is None
        if self.options.table:
            return
        known = None if earlier is None else earlier.tables[self.table]
        if isinstance(known, Buckets) or self.options.buckets:
            self.tables[self.table] = known or Buckets(self.options.buckets)
            return
        self.tables[self.table] = counted = Vocabulary()
        if known is not None:
            counted.carry_over(known.rare)

    def count(self, chunk: Chunk, training: Mask) -> None:
        if isinstance(table := self.tables[self.table], Vocabulary):
            table.count(*self.ids(chunk, training))
            if len(table) > self.settings.max_vocabulary and self._may_hash:
                self.tables[self.table] = Buckets(self.settings.max_vocabulary)

    def learn(self, sample: pa.Array, earlier: Self | None) -> None:
        if self.options.table or not isinstance(counted := self.tables[self.table], Vocabulary):
            return
        known = None if earlier is None else earlier.tables[self.table]
        assert not isinstance(known, Buckets)
        limits = self.settings.min_count, self.settings.max_vocabulary
        self.tables[self.table] = counted.admit(*limits, known)
