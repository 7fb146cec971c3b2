"""Dividing files among the ranks of a job, in such a way that the result is that of one rank."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from recloom.data.cells.text import is_missing, read_text
from recloom.data.chunk import Skipped
from recloom.data.source import Source
from recloom.data.threads import ahead

T = TypeVar("T")
Memory = dict[str, Any]  # A rank keeps this from one call to the next.

SHARED_BYTES = 1_000_000  # Less than this is read sooner than it is divided.
_COMPARED_BYTES = 1 << 16


class CannotShare(Exception):
    """Some rank has failed or warned. Rank 0 then works alone, and can name the line."""


class Team(Protocol):
    @property
    def size(self) -> int: ...

    def each(self, calls: Sequence[Callable[[Memory], T]]) -> list[T]:
        """Run one call on each rank, from rank 0, or raise `CannotShare`."""


@dataclass
class Share:
    """Consecutive rows. The `firsts` say how many of each kind come before them."""

    train: list[Source] = field(default_factory=list)
    valid: list[Source] = field(default_factory=list)
    first_train: int = 0
    first_valid: int = 0
    first_labelled: int = 0


def shares_of(
    team: Team | None,
    train: Sequence[Source],
    valid: Sequence[Source],
    labels: Sequence[str],
    skips: bool,
) -> list[Share]:
    """Give each rank about as many bytes. If bad rows are skipped, files stay whole."""
    sizes = np.array([source.file.length or 0 for source in (*train, *valid)])
    if team is None or sizes.sum() < SHARED_BYTES:
        raise CannotShare
    shares, bounds = [Share() for _ in range(team.size)], np.linspace(0, sizes.sum(), team.size + 1)
    for number, (source, start) in enumerate(
        zip((*train, *valid), sizes.cumsum() - sizes, strict=True)
    ):
        cuts = ((bounds - start) / sizes[number]).clip(0, 1).tolist()
        spans = {
            rank: cuts[rank : rank + 2] for rank in range(team.size) if cuts[rank] < cuts[rank + 1]
        }
        parts = {} if skips or len(spans) == 1 else {x: source.portion(*spans[x]) for x in spans}
        if not (parts and all(parts.values())):
            parts = {max(spans, key=lambda rank: spans[rank][1] - spans[rank][0]): source}
        for rank, part in parts.items():
            assert part is not None
            (shares[rank].train if number < len(train) else shares[rank].valid).append(part)
    if sum(bool(share.train or share.valid) for share in shares) < 2:
        raise CannotShare
    # No row comes after the last rank's, so those need no counting.
    counted = [*shares[:-1], Share()]
    found = team.each(
        [partial(_survey, x, own, labels, skips) for x, own in zip(shares, counted, strict=True)]
    )
    if [marks for marks, _ in found] != [*map(_marks, shares)]:
        raise CannotShare
    set_firsts(shares, [counts for _, counts in found])
    return shares


def set_firsts(shares: Sequence[Share], counts: Sequence[Sequence[int]]) -> None:
    """Each share has so many rows for training, so many for validation, and so many labelled."""
    for share, firsts in zip(shares, np.cumsum(counts, 0) - counts, strict=True):
        share.first_train, share.first_valid, share.first_labelled = firsts.tolist()


def _marks(share: Share) -> list[int]:
    """Another host may have another file under the same name."""
    marks = []
    for source in (*share.train, *share.valid):
        if source.is_local:
            with source.path.open("rb") as file:
                marks.append(zlib.crc32(file.read(_COMPARED_BYTES)))
                file.seek(max((source.file.length or 0) - _COMPARED_BYTES, 0))
                marks.append(zlib.crc32(file.read(min(source.file.length or 0, _COMPARED_BYTES))))
    return marks


def _survey(
    share: Share, counted: Share, labels: Sequence[str], skips: bool, memory: Memory
) -> tuple[list[int], list[int]]:
    counts = [0, 0, 0]
    for kind, sources in enumerate((counted.train, counted.valid)):
        for source in sources:
            for chunk in ahead(source.chunks(labels, Skipped(skips))):
                missing = np.all([is_missing(read_text(chunk, name)) for name in labels], 0)
                counts[kind], counts[2] = (
                    counts[kind] + len(chunk),
                    counts[2] + int((~missing).sum()),
                )
    return _marks(share), counts
