"""Scoring rows with a trained model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom.data.chunk import BadRows, Chunk
from recloom.data.formats.objects import table_of
from recloom.errors import UserError
from recloom.job.scoring.saved import SavedModel

_CHUNK_ROWS = 1 << 16


class Scorer:
    """A trained model with its preprocessing. It can be shared by threads, forked and pickled.

        scorer = Scorer("runs/first")
        scorer.score([{"user": 7, "item": "a12"}])  # {"click": array([0.31])}

    Args:
        path: A run folder, or a bundle from `recloom export`.
        settings: How the rows are written, where that differs from training, as in
            `{"columns.price.decimal": ","}`.
        trust_code: Allow the module of a model of your own to lie inside `path`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, Any] | None = None,
        *,
        trust_code: bool = False,
    ) -> None:
        self._saved = SavedModel(Path(path), (), settings, trust_code=trust_code)

    @property
    def labels(self) -> list[str]:
        return list(self._saved.config.data.labels)

    @property
    def columns(self) -> list[str]:
        """The columns that the model reads."""
        return [name for name in self._saved.config.columns if name in self._saved.encoder.roles]

    def score(self, rows: Any) -> dict[str, NDArray[np.float64]]:
        """By label, each row's probability or, for regression, its amount.

        Args:
            rows: A pandas or Polars DataFrame, an Arrow table, or a list of dicts. Columns that
                the model does not read may be there or not.
        """
        table = table_of(rows, columns := self.columns, self._saved.config.data.id_spelling)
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
                parts.append(self._saved.scores(self._saved.encode(chunk)))
            except BadRows as error:  # No row can be skipped here.
                raise UserError(error.description) from None
        return dict(zip(self.labels, np.concatenate(parts).T.copy(), strict=True))

    def unseen(self) -> dict[str, float]:
        """By column, the share of the ids scored so far that have no row of their own."""
        return self._saved.unseen()
