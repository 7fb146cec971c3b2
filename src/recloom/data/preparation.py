"""The two passes that prepare files for training: learning the encoder, then encoding."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from recloom.data.cache import CacheWriter, open_cache
from recloom.data.cells.columns import amounts_of, ids_of
from recloom.data.chunk import Chunk, Mask, Skipped
from recloom.data.encoder import Encoder
from recloom.data.learning import Learner
from recloom.data.rows import Rows, Targets
from recloom.data.settings import Column, DataSettings, Label
from recloom.data.source import Source
from recloom.data.splitting import Split, choose_split
from recloom.data.targets import labelled, target_columns
from recloom.data.threads import ahead
from recloom.errors import UserError

TRAIN, VALID = "train", "valid"  # the folders of a cache
_LEFT_OUT = "left_out.json"


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    train: Rows
    valid: Rows
    unlabelled: int  # rows left out because every label is missing
    skipped: Skipped


@dataclass(frozen=True)
class Dataset:
    """The files of a job, and which of their rows are for training and which for validation."""

    train: Sequence[Source]
    valid: Sequence[Source]
    settings: DataSettings
    columns: Mapping[str, Column]
    labels: Mapping[str, Label]

    def fit(self, earlier: Encoder | None = None) -> Encoder:
        learner = Learner(self.settings, self.columns, self.labels, earlier)
        for chunk, targets, held, _ in self._divided(self.train, self._skipped()):
            learner.add(chunk, targets, ~held)
        return learner.finish()

    def write(self, encoder: Encoder, cache: Path) -> None:
        """Fill a new folder, for `open`."""
        train, valid = CacheWriter(cache / TRAIN), CacheWriter(cache / VALID)
        skipped, unlabelled = self._skipped(), 0
        for chunk, targets, held, blank in self._divided([*self.train, *self.valid], skipped):
            unlabelled += blank
            if len(chunk):
                rows = encoder.encode(chunk, targets)
                train.append(rows.take(np.flatnonzero(~held)))
                valid.append(rows.take(np.flatnonzero(held)))
        if not valid.rows:
            raise UserError(
                f"No labelled row is left for validation, out of {train.rows + unlabelled}. Give "
                "more rows, raise data.valid_fraction, or pass --valid."
            )
        train.finish()
        valid.finish()
        encoder.save(cache)
        (cache / _LEFT_OUT).write_text(json.dumps([unlabelled, skipped.rows, skipped.first]))

    def open(self, cache: Path, encoder: Encoder | None = None) -> Prepared:
        """With no `encoder`, the cache is an old one: it is checked, and gives its own."""
        unlabelled, *skipped = json.loads((cache / _LEFT_OUT).read_bytes())
        train, valid = (open_cache(cache / part, check=encoder is None) for part in (TRAIN, VALID))
        encoder = encoder or Encoder.load(cache, self.settings, self.columns)
        return Prepared(encoder, train, valid, unlabelled, Skipped(True, *skipped))

    def _skipped(self) -> Skipped:
        return Skipped(self.settings.bad_rows == "skip")

    @cached_property
    def _split(self) -> Split:
        def chunks() -> Iterator[Chunk]:
            return (part[0] for part in self._read(self.train, self._skipped()) if len(part[0]))

        return choose_split(self.settings, self.columns, chunks)

    def _divided(
        self, sources: Sequence[Source], skipped: Skipped
    ) -> Iterator[tuple[Chunk, Targets, Mask, int]]:
        """Labelled rows, their targets, which are held out, and how many others had no label."""
        seen = 0  # only labelled rows are numbered, so blank ones cannot change the split
        for source in sources:
            for chunk, targets, blank in self._read([source], skipped):
                if self.valid or not len(chunk):
                    held = np.full(len(chunk), source in self.valid)
                else:
                    held = self._split(chunk, seen)
                seen += len(chunk)
                yield chunk, targets, held, blank

    def _read(
        self, sources: Sequence[Source], skipped: Skipped
    ) -> Iterator[tuple[Chunk, Targets, int]]:
        used = {name: column for name, column in self.columns.items() if column.role != "ignored"}
        split_by = [self.settings.split_by] if self.settings.split_by else []
        names = list(dict.fromkeys([*used, *target_columns(self.settings), *split_by]))

        def read_all(chunk: Chunk) -> None:
            for name, column in used.items():
                (ids_of if column.role in ("id", "list") else amounts_of)(chunk, name, column)

        def parts() -> Iterator[tuple[Chunk, Targets, int]]:
            for source in sources:
                for whole in source.chunks(names, skipped):
                    whole = skipped.sound(whole, read_all)
                    whole = skipped.sound(whole, lambda c: labelled(c, self.settings, self.labels))
                    chunk, targets = labelled(whole, self.settings, self.labels)
                    yield chunk, targets, len(whole) - len(chunk)

        return ahead(parts())
