"""Preparing files for training: learning the encoder, then encoding the rows."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from recloom.features.spool import Spool

TRAIN, VALID = "train", "valid"  # the folders of a cache
_LEFT_OUT = "left_out.json"


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    train: Rows
    valid: Rows
    unlabelled: int  # rows left out because every label is missing
    skipped: Skipped


@dataclass
class _LeftOut:
    skipped: Skipped
    unlabelled: int = 0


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

    def prepare(self, cache: Path, earlier: Encoder | None = None) -> Encoder:
        """Learn an encoder and fill a new folder, for `open`. As a rule, that takes one parse."""
        learner = Learner(self.columns, self.targets, self.encoding, earlier, self.split.refits)
        left_out, is_whole = _LeftOut(self._skipped()), True
        names: list[str] = []
        cache.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(Spool(cache)) as spool:
            for chunk, targets, held in self._divided(left_out):
                kept = learner.add(chunk, targets, ~held)
                if kept is None:
                    is_whole = False
                elif is_whole:
                    names = list(kept)
                    spool.append([[held, *targets], *kept.values()])
            encoder = learner.finish()

            def encoded() -> Iterator[tuple[Rows, Mask]]:
                for (held, *targets), *kept in ahead(spool):
                    by_name = dict(zip(names, kept, strict=True))
                    yield encoder.encode_kept(by_name, Targets(*targets)), held

            if is_whole:
                self._store(encoder, encoded(), left_out, cache)
                return encoder
        self.write(encoder, cache)
        return encoder

    def write(self, encoder: Encoder, cache: Path) -> None:
        """Fill a new folder with the rows as an existing encoder reads them."""
        left_out = _LeftOut(self._skipped())
        parts = self._divided(left_out)
        encoded = ((encoder.encode(chunk, targets), held) for chunk, targets, held in parts)
        self._store(encoder, encoded, left_out, cache)

    def _store(
        self, encoder: Encoder, parts: Iterator[tuple[Rows, Mask]], left_out: _LeftOut, cache: Path
    ) -> None:
        train, valid = RowWriter(cache / TRAIN), RowWriter(cache / VALID)
        for rows, held in ahead(parts):
            train.append(rows.take(np.flatnonzero(~held)))
            valid.append(rows.take(np.flatnonzero(held)))
        skipped, unlabelled = left_out.skipped, left_out.unlabelled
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

    def _divided(self, left_out: _LeftOut) -> Iterator[tuple[Chunk, Targets, Mask]]:
        """Give the labelled rows, their targets, and which are held out."""
        seen = 0  # Only labelled rows are numbered, so blank ones cannot change the split.
        for sources in (self.train, self.valid):
            for chunk, targets, blank in self._read(sources, left_out.skipped):
                left_out.unlabelled += blank
                if not len(chunk):
                    continue
                if self.valid:
                    held = np.full(len(chunk), sources is self.valid)
                else:
                    held = self._holds_out(chunk, seen)
                seen += len(chunk)
                yield chunk, targets, held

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
            first = 0
            for source in sources:
                for whole in source.chunks(names, skipped):
                    whole = replace(whole, numbers=np.arange(first, first := first + len(whole)))
                    whole = skipped.readable(whole, read_all)
                    whole = skipped.readable(whole, self.targets.read)
                    chunk, targets = self.targets.read(whole)
                    yield chunk, targets, len(whole) - len(chunk)

        return ahead(parts())
