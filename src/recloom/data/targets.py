"""Reading what a row is judged by: its labels, weight and group."""

from collections.abc import Mapping

import numpy as np

from recloom.data.cells.ids import read_ids
from recloom.data.cells.labels import read_labels
from recloom.data.cells.numbers import read_weights
from recloom.data.chunk import Chunk
from recloom.data.hashing import wide_hash
from recloom.data.rows import Targets
from recloom.data.settings import DataSettings, Label


def target_columns(settings: DataSettings) -> list[str]:
    return [name for name in (*settings.labels, settings.weight, settings.group) if name]


def labelled(
    chunk: Chunk, settings: DataSettings, labels: Mapping[str, Label]
) -> tuple[Chunk, Targets]:
    """The rows that have a label, and their targets. Nothing else is read of the other rows."""
    values = read_labels(chunk, {name: labels[name] for name in settings.labels})
    kept = np.isnan(values).sum(1) < values.shape[1]
    chunk = chunk.only(kept)
    targets = Targets.none(len(chunk))._replace(labels=values[kept])
    if settings.weight:
        targets = targets._replace(weights=read_weights(chunk, settings.weight)[:, None])
    if settings.group:
        groups = wide_hash(read_ids(chunk, settings.group)).view(np.int64)
        targets = targets._replace(groups=groups[:, None])
    return chunk, targets
