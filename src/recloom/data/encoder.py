"""Turning a file's cells into a model's inputs, the same way in training and afterwards."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from recloom._files import atomic, write_text
from recloom.data.cells import Chunk
from recloom.data.rows import Rows
from recloom.data.settings import Column, DataSettings
from recloom.data.vocabulary import Vocabulary

_QUANTILES, _VOCABULARIES = "quantiles.json", "vocabularies.parquet"


@dataclass(frozen=True)
class Quantiles:
    """A number's rank among the training rows, which no outlier or choice of unit disturbs."""

    values: NDArray[np.float64]
    ranks: NDArray[np.float64]  # of those values, from 0 to 1
    edges: NDArray[np.float64]  # between bins

    @classmethod
    def fit(cls, sample: NDArray[np.float64], bins: int) -> "Quantiles":
        ordered = np.sort(sample[np.isfinite(sample)])
        if not len(ordered):
            ordered = np.zeros(1)

        def rank(values: NDArray[np.float64]) -> NDArray[np.float64]:
            below, through = ordered.searchsorted(values), ordered.searchsorted(values, "right")
            return (below + through) / (2 * len(ordered))

        distinct, counts = np.unique(ordered, return_counts=True)
        # An edge on a value would let float32's rounding move that value to the next bin.
        middles = distinct[:-1] / 2 + distinct[1:] / 2
        if len(distinct) <= max(bins, 1):
            return cls(distinct, rank(distinct), middles)
        # A value that fills many bins, as 0 often does, keeps one; the rest go to the others.
        values = np.unique(ordered[np.linspace(0, len(ordered) - 1, 257).astype(int)])
        mass = np.minimum(counts, len(ordered) / max(bins, 1)).cumsum()
        cuts = mass.searchsorted(np.linspace(0, mass[-1], bins + 1)[1:-1])
        return cls(values, rank(values), np.unique(middles[cuts.clip(max=len(middles) - 1)]))

    def scaled(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        """Between -1 and 1; a missing number is 0."""
        ranks = np.interp(numbers, self.values, self.ranks)
        return np.where(np.isnan(numbers), 0, 2 * ranks - 1)

    def binned(self, numbers: NDArray[np.float64]) -> NDArray[np.int64]:
        """Counted from 1; a missing number is 0."""
        return np.where(np.isnan(numbers), 0, self.edges.searchsorted(numbers) + 1)


class Shape(NamedTuple):
    """What a model and a loader need to know of an encoder."""

    table_rows: dict[str, int]
    lists: list[str]
    numbers: int
    offset_dtype: str


class Encoder:
    """All that was learnt from the training rows about how to read the columns."""

    FILES = (_QUANTILES, _VOCABULARIES)

    def __init__(
        self,
        settings: DataSettings,
        columns: dict[str, Column],
        vocabularies: dict[str, Vocabulary],
        quantiles: dict[str, Quantiles],
    ) -> None:
        self.settings = settings
        self.columns = {name: c for name, c in columns.items() if c.role != "ignored"}
        self.vocabularies, self.quantiles = vocabularies, quantiles
        self.numbers = self._with_roles("number")
        self.singles = self._with_roles("id", "number") if settings.bins else self._with_roles("id")
        self.lists = self._with_roles("list")

    def _with_roles(self, *roles: str) -> list[str]:
        return [name for name, column in self.columns.items() if column.role in roles]

    @property
    def table_rows(self) -> dict[str, int]:
        """The size of each sparse feature's table, in the order of a batch's features."""
        return {
            name: len(self.vocabularies[name]) + 1
            if name in self.vocabularies
            else len(self.quantiles[name].edges) + 2
            for name in self.singles + self.lists
        }

    @property
    def shape(self) -> Shape:
        return Shape(self.table_rows, self.lists, len(self.numbers), self.settings.offset_dtype)

    def encode(self, chunk: Chunk, labels: Sequence[str]) -> Rows:
        index_type = np.dtype(self.settings.index_dtype)
        numbers = {name: chunk.numbers(name, self.columns[name]) for name in self.numbers}
        dense = np.empty((len(chunk), len(numbers)), np.float32)
        for place, (name, values) in enumerate(numbers.items()):
            dense[:, place] = self.quantiles[name].scaled(values)
        ids = np.empty((len(chunk), len(self.singles)), index_type)
        for place, name in enumerate(self.singles):
            if name in numbers:
                ids[:, place] = self.quantiles[name].binned(numbers[name])
            else:
                ids[:, place] = self.vocabularies[name].look_up(chunk.ids(name))
        lists = []
        for name in self.lists:
            items, lengths = chunk.lists(name, self.columns[name].separator)
            numbered = self.vocabularies[name].look_up(items).astype(index_type)
            lists.append((numbered, np.append(0, lengths.cumsum())))
        return Rows(dense, ids, lists, chunk.labels(labels))

    def save(self, folder: Path) -> None:
        """What the config does not already hold."""
        numbers = {
            name: {field: array.tolist() for field, array in vars(quantiles).items()}
            for name, quantiles in self.quantiles.items()
        }
        write_text(folder / _QUANTILES, json.dumps(numbers))
        schema = pa.schema({"column": pa.string(), "ids": pa.large_list(pa.large_string())})
        with (
            atomic(folder / _VOCABULARIES) as path,
            pq.ParquetWriter(path, schema, write_page_checksum=True) as writer,
        ):
            for name, vocabulary in self.vocabularies.items():
                ids = pa.LargeListArray.from_arrays([0, len(vocabulary)], vocabulary.ids)
                writer.write_table(pa.table([[name], ids], schema=schema))

    @classmethod
    def load(cls, folder: Path, settings: DataSettings, columns: dict[str, Column]) -> "Encoder":
        numbers = json.loads((folder / _QUANTILES).read_text(encoding="utf-8"))
        quantiles = {
            name: Quantiles(**{field: np.array(values, float) for field, values in entry.items()})
            for name, entry in numbers.items()
        }
        with pq.ParquetFile(folder / _VOCABULARIES, page_checksum_verification=True) as file:
            table = file.read()
        vocabularies = {
            name.as_py(): Vocabulary(ids.values)
            for name, ids in zip(table["column"], table["ids"], strict=True)
        }
        return cls(settings, columns, vocabularies, quantiles)
