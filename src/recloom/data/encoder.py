"""Turning a file's cells into a model's inputs, the same way in training and afterwards."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recloom._io.files import atomic, write_text
from recloom.data.cells.columns import amounts_of, ids_of
from recloom.data.chunk import Chunk
from recloom.data.hashing import Buckets
from recloom.data.quantiles import Floats, Quantiles, binned
from recloom.data.rows import Integers, Rows, Targets
from recloom.data.settings import Column, DataSettings
from recloom.data.threads import each
from recloom.data.vocabulary import Vocabulary

_DESCRIPTION, _VOCABULARIES = "encoder.json", "vocabularies.parquet"
_CYCLES = {"hour": (3600, 0, 24), "weekday": (86400, 3, 7)}  # seconds, first value, values

Kind = Literal["id", "list", "bins", "fine_bins", "hour", "weekday"]


class Feature(NamedTuple):
    """One sparse input of a model."""

    column: str
    kind: Kind
    table: str  # named after the feature that owns it


class Shape(NamedTuple):
    """What a model and a loader need to know of an encoder."""

    features: dict[str, str]  # each one's table, in a batch's order
    table_rows: dict[str, int]
    lists: list[str]  # the last of the features
    numbers: int
    offset_dtype: str
    scales: list[list[float]]  # each label's center and spread


class Encoder:
    """All that was learnt from the training rows about how to read the columns.

    A label's score is `center + spread * output`, through a sigmoid if it is binary. An untrained
    model so starts at the average, which spares a rare label its first epochs.
    """

    FILES = (_DESCRIPTION, _VOCABULARIES)

    def __init__(
        self,
        settings: DataSettings,
        columns: Mapping[str, Column],
        tables: dict[str, Vocabulary | Buckets],
        quantiles: dict[str, Quantiles],
        scales: list[list[float]],
    ) -> None:
        self.settings, self.tables, self.quantiles, self.scales = (
            settings,
            tables,
            quantiles,
            scales,
        )
        self.columns = {name: c for name, c in columns.items() if c.role != "ignored"}
        self.numbers = [name for name, c in self.columns.items() if c.role in ("number", "time")]
        self.features: dict[str, Feature] = {}
        for name in sorted(self.columns, key=lambda name: self.columns[name].role == "list"):
            for place, kind in enumerate(self._kinds(name)):
                key = f"{name} {kind}" if place else name
                while place and (key in self.columns or key in self.features):
                    key += "_"
                table = self.columns[name].table if kind in ("id", "list") else ""
                self.features[key] = Feature(name, kind, table or key)
        self._lists = [key for key, feature in self.features.items() if feature.kind == "list"]
        self._places: dict[str, list[tuple[int, Feature]]] = {name: [] for name in self.columns}
        for place, feature in enumerate(self.features.values()):
            self._places[feature.column].append((place, feature))
        self.shape = Shape(
            {key: feature.table for key, feature in self.features.items()},
            {feature.table: self._rows(feature) for feature in self.features.values()},
            self._lists,
            len(self.numbers),
            settings.offset_dtype,
            scales,
        )

    def _kinds(self, name: str) -> list[Kind]:
        if (role := self.columns[name].role) in ("id", "list"):
            return ["id"] if role == "id" else ["list"]
        kinds: list[Kind] = ["bins", "fine_bins"] if self.settings.bins else []
        kinds = kinds if len(self.quantiles[name].fine_edges) else kinds[:1]
        return [*kinds, "hour", "weekday"] if role == "time" else kinds

    def _edges(self, feature: Feature) -> Floats:
        quantiles = self.quantiles[feature.column]
        return quantiles.edges if feature.kind == "bins" else quantiles.fine_edges

    def _rows(self, feature: Feature) -> int:
        if feature.kind in ("id", "list"):
            return self.tables[feature.table].rows
        if feature.kind in _CYCLES:
            return _CYCLES[feature.kind][2] + 1
        return len(self._edges(feature)) + 2

    def _from_amounts(self, feature: Feature, amounts: Floats) -> Integers:
        if feature.kind not in _CYCLES:
            return binned(self._edges(feature), amounts)
        seconds, first, values = _CYCLES[feature.kind]
        return np.nan_to_num((amounts // seconds + first) % values + 1).astype(np.int64)

    def encode(self, chunk: Chunk, targets: Targets | None = None) -> Rows:
        count, index_type = len(chunk), np.dtype(self.settings.index_dtype)
        # Filled by column, so that threads write far apart.
        dense = np.empty((len(self.numbers), count), np.float32)
        ids = np.empty((len(self.features) - len(self._lists), count), index_type)
        ranks, lists = dict(zip(self.numbers, dense, strict=True)), {}

        def encode_column(name: str) -> None:
            if name in ranks:
                amounts = amounts_of(chunk, name, self.columns[name])
                ranks[name][:] = self.quantiles[name].scaled(amounts)
                for place, feature in self._places[name]:
                    ids[place] = self._from_amounts(feature, amounts)
                return
            [(place, feature)] = self._places[name]
            text, lengths = ids_of(chunk, name, self.columns[name])
            numbered = self.tables[feature.table].look_up(text)
            if lengths is None:
                ids[place] = numbered
            else:
                lists[name] = numbered.astype(index_type), np.append(0, lengths.cumsum())

        each(encode_column, list(self.columns), count)
        targets = targets or Targets.none(count)
        return Rows(dense.T.copy(), ids.T.copy(), [lists[name] for name in self._lists], *targets)

    def save(self, folder: Path) -> None:
        """docs/shipping.md describes these files, for those who encode rows themselves."""
        description = {
            "numbers": {
                name: {field: array.tolist() for field, array in vars(self.quantiles[name]).items()}
                for name in self.numbers
            },
            "features": {key: feature._asdict() for key, feature in self.features.items()},
            "buckets": {n: t.rows for n, t in self.tables.items() if isinstance(t, Buckets)},
            "scales": self.scales,
        }
        write_text(folder / _DESCRIPTION, json.dumps(description))
        schema = pa.schema({"table": pa.string(), "ids": pa.large_list(pa.large_string())})
        with (
            atomic(folder / _VOCABULARIES) as path,
            path.open("wb") as file,
            pq.ParquetWriter(
                file, schema, write_page_checksum=True, use_dictionary=False
            ) as writer,
        ):
            for name, table in self.tables.items():
                if isinstance(table, Vocabulary):
                    ids = pa.LargeListArray.from_arrays([0, len(table)], table.ids)
                    writer.write_table(pa.table([[name], ids], schema=schema))

    @classmethod
    def load(cls, folder: Path, settings: DataSettings, columns: Mapping[str, Column]) -> "Encoder":
        saved: dict[str, Any] = json.loads((folder / _DESCRIPTION).read_bytes())
        quantiles = {
            name: Quantiles(**{field: np.array(values, float) for field, values in entry.items()})
            for name, entry in saved["numbers"].items()
        }
        with (folder / _VOCABULARIES).open("rb") as file:
            stored = pq.ParquetFile(file, page_checksum_verification=True).read()
        tables: dict[str, Vocabulary | Buckets] = {
            name.as_py(): Vocabulary(ids.values)
            for name, ids in zip(stored["table"], stored["ids"], strict=True)
        }
        tables |= {name: Buckets(rows) for name, rows in saved["buckets"].items()}
        encoder = cls(settings, columns, tables, quantiles, saved["scales"])
        described = [(key, Feature(**entry)) for key, entry in saved["features"].items()]
        if list(encoder.features.items()) != described or encoder.numbers != list(quantiles):
            raise ValueError(f"the config's columns are not those of {_DESCRIPTION}")
        return encoder
