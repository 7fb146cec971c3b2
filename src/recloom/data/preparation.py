"""The two passes that prepare files for training: learning the encoder, then encoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloom.data.cache import CacheWriter
from recloom.data.cells import Chunk
from recloom.data.encoder import Encoder, Quantiles
from recloom.data.rows import Rows
from recloom.data.sampling import Reservoir, held_out
from recloom.data.settings import Column, DataSettings
from recloom.data.source import Source
from recloom.data.vocabulary import Vocabulary
from recloom.errors import UserError

TRAIN, VALID = "train", "valid"  # the folders of a cache
_QUANTILE_SAMPLE = 200_000

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    train: Rows
    valid: Rows
    unlabelled: int  # rows left out because every label is missing


@dataclass(frozen=True)
class Dataset:
    """The files of a job, and which of their rows are for training and which for validation."""

    train: Sequence[Source]
    valid: Sequence[Source]
    settings: DataSettings
    columns: dict[str, Column]
    seed: int

    def prepare(self, encoder: Encoder, cache: Path) -> Prepared:
        writers = CacheWriter(cache / TRAIN), CacheWriter(cache / VALID)
        total = 0
        for chunk, *masks in self._chunks([*self.train, *self.valid]):
            rows = encoder.encode(chunk, self.settings.labels)
            total += len(rows)
            for writer, mask in zip(writers, masks, strict=True):
                writer.append(rows.take(np.flatnonzero(mask)))
        train, valid = (writer.finish() for writer in writers)
        if not len(valid):
            raise UserError(
                f"No labelled row is left for validation, out of {total}. Give more rows, raise "
                "data.valid_fraction, or pass --valid."
            )
        return Prepared(encoder, train, valid, total - len(train) - len(valid))

    def _chunks(self, sources: Sequence[Source]) -> Iterator[tuple[Chunk, Mask, Mask]]:
        """Each chunk, with its training rows and its validation rows."""
        names = [name for name, column in self.columns.items() if column.role != "ignored"]
        seen = 0
        for source in sources:
            for chunk in source.chunks(names + self.settings.labels):
                labelled = ~np.isnan(chunk.labels(self.settings.labels)).all(1)
                if self.valid:
                    held = np.full(len(chunk), source in self.valid)
                else:
                    # Only labelled rows are numbered, so blank ones cannot change the split.
                    count, held = int(labelled.sum()), np.zeros(len(chunk), np.bool_)
                    held[labelled] = held_out(seen, count, self.settings.valid_fraction, self.seed)
                    seen += count
                yield chunk, labelled & ~held, labelled & held

    def fit(self, earlier: Encoder | None = None) -> Encoder:
        """An `earlier` encoder keeps its quantiles and its ids' numbers, and gains the new ids."""
        roles = {name: column.role for name, column in self.columns.items()}
        counters = {name: Vocabulary() for name in roles if roles[name] in ("id", "list")}
        samples = {name: np.empty(0) for name in roles if roles[name] == "number"}
        reservoir = Reservoir(_QUANTILE_SAMPLE)
        classes = np.zeros((2, len(self.settings.labels)), np.int64)
        for chunk, training, _ in self._chunks(self.train):
            labels = chunk.labels(self.settings.labels)[training]
            classes += [(labels == value).sum(0) for value in (0, 1)]
            for name, counter in counters.items():
                if roles[name] == "id":
                    counter.count(chunk.ids(name).filter(training))
                else:
                    ids, lengths = chunk.lists(name, self.columns[name].separator)
                    counter.count(ids.filter(training.repeat(lengths)))
            stay, join = reservoir.offer(len(labels))
            for name, sample in samples.items():
                numbers = chunk.numbers(name, self.columns[name])[training]
                samples[name] = np.concatenate([sample[stay], numbers[join]])
        for label, (negatives, positives) in zip(self.settings.labels, classes.T, strict=True):
            if not (negatives and positives):
                raise UserError(
                    f"Label {label!r} has {positives} positive and {negatives} negative training "
                    "rows. A model needs some of each: check the column, or give more rows."
                )
        vocabularies = {
            name: ids.frequent(self.settings.min_count) for name, ids in counters.items()
        }
        if earlier is None:
            quantiles = {name: Quantiles.fit(x, self.settings.bins) for name, x in samples.items()}
            return Encoder(self.settings, self.columns, vocabularies, quantiles)
        extended = {
            name: Vocabulary(pa.concat_arrays([earlier.vocabularies[name].ids, new.ids]))
            for name, new in vocabularies.items()
        }
        return Encoder(self.settings, self.columns, extended, earlier.quantiles)
