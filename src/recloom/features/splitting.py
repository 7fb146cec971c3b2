"""Which of the training files' rows are held out for validation."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from recloom.data.cells.text import as_numpy, as_text, decoded
from recloom.data.cells.times import is_time
from recloom.data.chunk import Chunk, Mask
from recloom.errors import UserError
from recloom.features.hashing import wide_hash
from recloom.features.inference import as_column
from recloom.features.roles.amount import Amount
from recloom.features.roles.base import Role
from recloom.features.roles.catalog import Column
from recloom.features.roles.ids import Id
from recloom.features.roles.numbers import Number
from recloom.features.roles.times import Time
from recloom.features.sample import ColumnSample
from recloom.features.sampling import Reservoir, held_out
from recloom.features.settings import EncodingSettings, SplitSettings

Split = Callable[[Chunk, int], Mask]  # It is given a chunk, and the number of its first row.
Chunks = Callable[[], Iterable[Chunk]]


def choose_split(settings: SplitSettings, columns: Mapping[str, Column], chunks: Chunks) -> Split:
    """The training seed has no say, so that runs with different seeds can be compared."""
    name, fraction = settings.split_by, settings.valid_fraction
    if not name:
        return lambda chunk, first: held_out(first, len(chunk), fraction)
    column = columns[name]
    if column.kind.is_input:
        role = _reader(column.kind, name, column)
    else:
        guessed = (_guessed_reader(chunk, name, column) for chunk in chunks())
        role = next(guessed, _reader(Number, name, column))
    if isinstance(role, Id):
        return lambda chunk, _: wide_hash(role.read(chunk)) < np.uint64(fraction * 2**64)
    if isinstance(role, Amount):
        cutoff = _cutoff(role, fraction, chunks)
        return lambda chunk, _: role.read(chunk) >= cutoff
    raise UserError(f"data.split_by cannot be the {role.name} {name!r}. Name a time, number or id.")


def _cutoff(role: Amount[Any], fraction: float, chunks: Chunks) -> float:
    reservoir = Reservoir(200_000)
    for chunk in chunks():
        reservoir.add([role.sample(chunk, reservoir.offer(len(chunk)))])
    sample = np.concatenate([[], *map(as_numpy, reservoir.columns())])
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if len(values) < 2:
        raise UserError(f"data.split_by: {role.column!r} has only one value. Name another column.")
    # Rows with the same value stay together, and rows without one are trained on.
    later = counts[::-1].cumsum()[::-1][1:] / len(sample)
    return float(values[1:][np.abs(later - fraction).argmin()])


def _reader(kind: type[Role[Any]], name: str, column: Column) -> Role[Any]:
    """Make a role that only reads its cells, so the settings of encoding do not matter."""
    return kind(name, column, EncodingSettings(), {})


def _guessed_reader(chunk: Chunk, name: str, column: Column) -> Role[Any]:
    """A column that the model ignores has no role to go by."""
    values = decoded(chunk.batch[name])
    if is_time(values.type) or "format" in column.model_dump(exclude_defaults=True):
        return _reader(Time, name, column)
    if found := Time.guess(ColumnSample(name, as_text(values), len(values))):
        return _reader(Time, name, as_column(found))
    number = _reader(Number, name, column)
    try:
        number.read(chunk)
    except UserError:
        return _reader(Id, name, column)
    return number
