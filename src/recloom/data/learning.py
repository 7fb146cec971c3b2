"""Learning an encoder from the training rows."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from recloom.data.cells.columns import amounts_of, ids_of
from recloom.data.cells.text import as_numpy
from recloom.data.chunk import Chunk, Mask
from recloom.data.encoder import Encoder
from recloom.data.hashing import Buckets
from recloom.data.quantiles import Quantiles
from recloom.data.rows import Targets
from recloom.data.sampling import Reservoir
from recloom.data.settings import Column, DataSettings, Label
from recloom.data.threads import each
from recloom.data.vocabulary import Vocabulary
from recloom.errors import UserError

_QUANTILE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 20_000_000, 10_000, 200_000


class Learner:
    """An `earlier` encoder keeps its quantiles, scales and ids' numbers, and gains the new ids."""

    def __init__(
        self,
        settings: DataSettings,
        columns: Mapping[str, Column],
        labels: Mapping[str, Label],
        earlier: Encoder | None,
    ) -> None:
        self._settings, self._columns, self._earlier = settings, columns, earlier
        self._labels = {name: labels[name] for name in settings.labels}
        self._numbers = [name for name, c in columns.items() if c.role in ("number", "time")]
        self._readers: dict[str, list[str]] = {}  # each table's columns
        for name, column in columns.items():
            if column.role in ("id", "list"):
                self._readers.setdefault(column.table or name, []).append(name)
        self._tables: dict[str, Vocabulary | Buckets] = {
            name: Buckets(columns[name].buckets) if columns[name].buckets else Vocabulary()
            for name in self._readers
        }
        if earlier is not None:
            self._tables |= {n: t for n, t in earlier.tables.items() if isinstance(t, Buckets)}
        size = np.clip(_QUANTILE_CELLS // max(len(self._numbers), 1), _FEWEST_ROWS, _MOST_ROWS)
        self._sample = Reservoir(int(size))
        # Of each label: the weight, and the weighted mean and sum of squared deviations.
        self._moments = np.zeros((3, len(self._labels)))
        self._classes = np.zeros((2, len(self._labels)), np.int64)

    def add(self, chunk: Chunk, targets: Targets, training: Mask) -> None:
        self._add_labels(targets, training)
        each(partial(self._count, chunk, training), list(self._tables), len(chunk))
        chosen = training.copy()
        chosen[training] = self._sample.offer(int(training.sum()))

        def sampled(name: str) -> pa.Array:
            # All are read, since any of them may be the one that shows the decimal mark.
            return pa.array(amounts_of(chunk, name, self._columns[name])[chosen])

        self._sample.add(each(sampled, self._numbers, len(chunk)))

    def _count(self, chunk: Chunk, training: Mask, name: str) -> None:
        if isinstance(table := self._tables[name], Vocabulary):
            for reader in self._readers[name]:
                ids, lengths = ids_of(chunk, reader, self._columns[reader])
                table.count(ids, training if lengths is None else training.repeat(lengths))
            if len(table) > self._settings.max_vocabulary and self._earlier is None:
                self._tables[name] = Buckets(self._settings.max_vocabulary)

    def _add_labels(self, targets: Targets, training: Mask) -> None:
        labels = targets.labels[training].astype(np.float64)
        weights = ~np.isnan(labels) * targets.weights[training].prod(1, np.float64, keepdims=True)
        labels = np.nan_to_num(labels)
        self._classes += [((labels == value) & (weights > 0)).sum(0) for value in (0, 1)]
        weight, (before, center, _) = weights.sum(0), self._moments
        mean = (weights * labels).sum(0) / weight.clip(1e-300)
        part = weight / (before + weight).clip(1e-300)
        squares = (weights * (labels - mean) ** 2).sum(0) + (mean - center) ** 2 * before * part
        self._moments += [weight, (mean - center) * part, squares]

    def finish(self) -> Encoder:
        settings, earlier = self._settings, self._earlier
        scales = [self._scale(place, name) for place, name in enumerate(self._labels)]

        def finished(name: str) -> Vocabulary | Buckets:
            if isinstance(table := self._tables[name], Buckets):
                return table
            ids = table.frequent(settings.min_count)
            known = earlier and earlier.tables[name]
            return Vocabulary(
                pa.concat_arrays([known.ids, ids]) if isinstance(known, Vocabulary) else ids
            )

        rows = int(self._classes.sum())
        tables = dict(zip(self._tables, each(finished, list(self._tables), rows), strict=True))
        if earlier is not None:
            return Encoder(settings, self._columns, tables, earlier.quantiles, earlier.scales)
        quantiles = {
            name: Quantiles.fit(as_numpy(sample), settings.bins)
            for name, sample in zip(self._numbers, self._sample.columns(), strict=True)
        }
        return Encoder(settings, self._columns, tables, quantiles, scales)

    def _scale(self, place: int, name: str) -> list[float]:
        weight, mean, squares = self._moments[:, place].tolist()
        if self._labels[name].kind == "regression":
            if not squares:
                raise UserError(
                    f"Label {name!r} is the same in every training row. A model needs it to vary: "
                    "check the column, or give more rows."
                )
            return [mean, (squares / weight) ** 0.5]
        negatives, positives = self._classes[:, place]
        if not (negatives and positives):
            weighted = " with a weight above 0" if self._settings.weight else ""
            raise UserError(
                f"Label {name!r} has {positives} positive and {negatives} negative training "
                f"rows{weighted}. A model needs some of each: check the column, or give more rows."
            )
        mean = min(max(mean, 1e-12), 1 - 1e-12)
        return [float(np.log(mean / (1 - mean))), 1.0]
