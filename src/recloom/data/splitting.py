"""Which of the training files' rows are held out for validation."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pyarrow as pa

from recloom.data.cells.columns import amounts_of
from recloom.data.cells.ids import read_ids
from recloom.data.cells.text import as_numpy, as_text, decoded, is_missing
from recloom.data.cells.times import is_time
from recloom.data.chunk import Chunk, Mask
from recloom.data.hashing import wide_hash
from recloom.data.inference import times
from recloom.data.sampling import Reservoir, held_out
from recloom.data.settings import Column, DataSettings
from recloom.errors import UserError

Split = Callable[[Chunk, int], Mask]  # given a chunk and the number of its first row


def choose_split(
    settings: DataSettings, columns: Mapping[str, Column], chunks: Callable[[], Iterable[Chunk]]
) -> Split:
    """The training seed has no say, so that runs with different seeds can be compared."""
    name, fraction = settings.split_by, settings.valid_fraction
    if not name:
        return lambda chunk, first: held_out(first, len(chunk), fraction)
    column = columns[name]
    if column.role == "ignored":
        column = next((_as_read(chunk, name, column) for chunk in chunks()), column)
    if column.role == "list":
        raise UserError(f"data.split_by cannot be the list {name!r}. Name a time, number or id.")
    if column.role == "id":
        return lambda chunk, _: wide_hash(read_ids(chunk, name)) < np.uint64(fraction * 2**64)

    reservoir = Reservoir(200_000)
    for chunk in chunks():
        reservoir.add([pa.array(amounts_of(chunk, name, column)[reservoir.offer(len(chunk))])])
    sample = np.concatenate([[], *map(as_numpy, reservoir.columns())])
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if len(values) < 2:
        raise UserError(f"data.split_by: {name!r} has only one value. Name another column.")
    # Rows with the same value stay together, and rows without one are trained on.
    later = counts[::-1].cumsum()[::-1][1:] / len(sample)
    cutoff = values[1:][np.abs(later - fraction).argmin()]
    return lambda chunk, _: amounts_of(chunk, name, column) >= cutoff


def _as_read(chunk: Chunk, name: str, column: Column) -> Column:
    """A column that the model ignores has no role to go by."""
    values = decoded(chunk.batch[name])
    if is_time(values.type) or column.format != "auto":
        return column.model_copy(update={"role": "time"})
    text = as_text(values)
    if found := times.of_text(name, text.filter(~is_missing(text))):
        return found.column
    try:
        amounts_of(chunk, name, column)
    except UserError:
        return Column(role="id")
    return column
