"""Scoring rows with a trained model."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.data.chunk import BadRows, Chunk
from recloom.data.formats.objects import table_of
from recloom.data.loader import Loader
from recloom.data.rows import Rows, Targets
from recloom.data.vocabulary import Vocabulary
from recloom.errors import UserError
from recloom.job.objective import SCORING_BATCH, Objective
from recloom.job.saved import SavedModel, load_model

_CHUNK_ROWS = 1 << 16


class Scorer:
    """A trained model with its preprocessing. Several threads may share one.

        scorer = Scorer("runs/first")
        scorer.score([{"user": 7, "item": "a12"}])  # {"click": array([0.31])}

    Args:
        path: A run folder, or a bundle from `recloom export`.
        settings: How the rows are written, where that differs from training, as in
            `{"columns.price.decimal": ","}`.
    """

    def __init__(
        self, path: str | os.PathLike[str], settings: Mapping[str, Any] | None = None
    ) -> None:
        with torch.random.fork_rng(devices=[]):  # building a model draws numbers
            self._adopt(load_model(Path(path), (), settings))

    @classmethod
    def _of(cls, saved: SavedModel) -> Self:
        scorer = cls.__new__(cls)
        scorer._adopt(saved)
        return scorer

    def _adopt(self, saved: SavedModel) -> None:
        self._saved, self._objective = saved, Objective(saved.config, saved.encoder.shape)
        self._lock, encoder = threading.Lock(), saved.encoder
        self._counts = np.zeros((2, len(encoder.features)), np.int64)  # ids read, and those known

    @property
    def labels(self) -> list[str]:
        return list(self._saved.config.data.labels)

    @property
    def columns(self) -> list[str]:
        """Those that the model reads."""
        return list(self._saved.encoder.columns)

    def score(self, rows: Any) -> dict[str, NDArray[np.float64]]:
        """By label, each row's probability or, for regression, its amount.

        Args:
            rows: A pandas or Polars DataFrame, an Arrow table, or a list of dicts. Columns that
                the model does not read may be there or not.
        """
        table = table_of(rows, columns := self.columns)
        if (missing := set(columns) - set(table.column_names)) and len(rows):
            raise UserError(
                f"The rows have no column {min(missing)!r} for the model to read. Add it, with "
                "None where a value is unknown."
            )
        parts = [np.empty((0, len(self.labels)))]
        for first in range(0, table.num_rows, _CHUNK_ROWS):
            [batch] = table.slice(first, _CHUNK_ROWS).combine_chunks().to_batches()
            chunk = Chunk(batch, lambda row, first=first: f"Row {first + row}")  # type: ignore[misc]
            try:
                parts.append(self._scores(self._encode(chunk)))
            except BadRows as error:  # there is no skipping here
                raise UserError(error.description) from None
        return dict(zip(self.labels, np.concatenate(parts).T.copy(), strict=True))

    def unseen(self) -> dict[str, float]:
        """By column, the share of the ids scored so far that have no row of their own."""
        return {name: unknown / read for name, (read, unknown) in self._id_counts().items()}

    def _id_counts(self) -> dict[str, tuple[int, int]]:
        encoder = self._saved.encoder
        counts = zip(encoder.features.values(), *self._counts.tolist(), strict=True)
        return {
            feature.column: (read, read - known)
            for feature, read, known in counts
            if read and isinstance(encoder.tables.get(feature.table), Vocabulary)
        }

    def _encode(self, chunk: Chunk, targets: Targets | None = None) -> Rows:
        rows = self._saved.encoder.encode(chunk, targets)
        read = [len(rows)] * rows.ids.shape[1] + [len(ids) for ids, _ in rows.lists]
        known = [*np.count_nonzero(rows.ids, 0), *(np.count_nonzero(ids) for ids, _ in rows.lists)]
        with self._lock:
            self._counts += np.array([read, known])
        return rows

    def _batches(self, rows: Rows) -> Loader:
        return Loader(rows, self._saved.encoder.shape, SCORING_BATCH)

    def _scores(self, rows: Rows) -> NDArray[np.float64]:
        with torch.no_grad():
            outputs = [self._objective.outputs(self._saved.model, x) for x in self._batches(rows)]
        return self._objective.scores(torch.cat(outputs)).numpy()
