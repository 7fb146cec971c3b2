"""The two passes that prepare files for training: learning the encoder, then encoding."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from recloom._io.files import write_text
from recloom.data.chunk import Chunk, Mask, Skipped
from recloom.data.source import Source
from recloom.data.threads import ahead
from recloom.errors import UserError
from recloom.features.encoder import Encoder
from recloom.features.labels import TargetReader
from recloom.features.learning import Learner
from recloom.features.roles.catalog import Column, make_roles
from recloom.features.rows import Rows, RowWriter, Targets
from recloom.features.settings import EncodingSettings, SplitSettings
from recloom.features.splitting import Split, choose_split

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
    columns: Mapping[str, Column]
    targets: TargetReader
    split: SplitSettings
    encoding: EncodingSettings
    skips_bad_rows: bool = False

    def fit(self, earlier: Encoder | None = None) -> Encoder:
        learner = Learner(self.columns, self.targets, self.encoding, earlier)
        for chunk, targets, held, _ in self._divided(self.train, self._skipped()):
            learner.add(chunk, targets, ~held)
        return learner.finish()

    def write(self, encoder: Encoder, cache: Path) -> None:
        """Fill a new folder, for `open`."""
        train, valid = RowWriter(cache / TRAIN), RowWriter(cache / VALID)
        skipped, unlabelled = self._skipped(), 0
        for chunk, targets, held, blank in self._divided([*self.train, *self.valid], skipped):
            unlabelled += blank
            if len(chunk):
                rows = encoder.encode(chunk, targets)
                train.append(rows.take(np.flatnonzero(~held)))
                valid.append(rows.take(np.flatnonzero(held)))
        if not len(valid):
            raise UserError(
                f"No labelled row is left for validation, out of {len(train) + unlabelled}. Give "
                "more rows, raise data.valid_fraction, or pass --valid."
            )
        train.finish()
        valid.finish()
        encoder.save(cache)
        encoder.save_rare_ids(cache)
        write_text(cache / _LEFT_OUT, json.dumps([unlabelled, skipped.rows, skipped.first]))

    def open(self, cache: Path, encoder: Encoder | None = None) -> Prepared:
        """With no `encoder`, the cache is an old one: it is checked, and gives its own."""
        unlabelled, *skipped = json.loads((cache / _LEFT_OUT).read_bytes())
        train, valid = (Rows.open(cache / part, check=encoder is None) for part in (TRAIN, VALID))
        if encoder is None:
            encoder = Encoder.load(cache, self.columns, self.encoding)
            encoder.load_rare_ids(cache)
        return Prepared(encoder, train, valid, unlabelled, Skipped(True, *skipped))

    def _skipped(self) -> Skipped:
        return Skipped(self.skips_bad_rows)

    @cached_property
    def _holds_out(self) -> Split:
        def chunks() -> Iterator[Chunk]:
            return (part[0] for part in self._read(self.train, self._skipped()) if len(part[0]))

        return choose_split(self.split, self.encoding, self.columns, chunks)

    def _divided(
        self, sources: Sequence[Source], skipped: Skipped
    ) -> Iterator[tuple[Chunk, Targets, Mask, int]]:
        """Give labelled rows, their targets, which are held out, and how many had no label."""
        seen = 0  # only labelled rows are numbered, so blank ones cannot change the split
        for source in sources:
            for chunk, targets, blank in self._read([source], skipped):
                if self.valid or not len(chunk):
                    held = np.full(len(chunk), source in self.valid)
                else:
                    held = self._holds_out(chunk, seen)
                seen += len(chunk)
                yield chunk, targets, held, blank

    def _read(
        self, sources: Sequence[Source], skipped: Skipped
    ) -> Iterator[tuple[Chunk, Targets, int]]:
        roles = make_roles(self.columns, self.encoding, {})
        split_by = [self.split.split_by] if self.split.split_by else []
        names = list(dict.fromkeys([*roles, *self.targets.columns, *split_by]))

        def read_all(chunk: Chunk) -> None:
            for role in roles.values():
                role.read(chunk)

        def parts() -> Iterator[tuple[Chunk, Targets, int]]:
            for source in sources:
                for whole in source.chunks(names, skipped):
                    whole = skipped.readable(whole, read_all)
                    whole = skipped.readable(whole, self.targets.read)
                    chunk, targets = self.targets.read(whole)
                    yield chunk, targets, len(whole) - len(chunk)

        return ahead(parts())
