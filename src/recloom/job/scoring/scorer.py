"""Scoring rows with a trained model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recloom.data.chunk import BadRows, Chunk
from recloom.data.formats.objects import batches_of
from recloom.errors import UserError
from recloom.job.scoring.saved import SavedModel

_CHUNK_ROWS = 1 << 16


class Scorer:
    """A trained model with its preprocessing. It can be shared by threads, forked and pickled.

        scorer = Scorer("runs/first")
        scorer.score([{"user": 7, "item": "a12"}])  # {"click": array([0.31])}

    Args:
        path: A run folder, or a bundle from `recloom export`. It may be a URL.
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
        self._saved = SavedModel(os.fspath(path), (), settings, trust_code=trust_code)

    @property
    def labels(self) -> list[str]:
        return list(self._saved.config.data.labels)

    @property
    def columns(self) -> list[str]:
        """The columns that the model reads."""
        return [name for name in self._saved.config.columns if name in self._saved.encoder.columns]

    def score(self, rows: Any) -> dict[str, NDArray[np.float64]]:
        """By label, each row's probability or, for regression, its amount.

        Args:
            rows: A data frame, any Arrow table or stream, or a list of dicts. Columns that
                the model does not read may be there or not.
        """
        columns, first, parts = self.columns, 0, [np.empty((0, len(self.labels)))]
        is_listed = isinstance(rows, Sequence)
        for whole in batches_of(rows, columns, self._saved.config.data.id_spelling):
            count, missing = (
                len(rows) if is_listed else len(whole),
                set(columns) - {*whole.column_names},
            )
            # A record is often null or absent as a whole, and its fields are then unknown.
            if is_listed and whole.num_columns:
                for name in [name for name in missing if "." in name]:
                    whole, missing = whole.append_column(name, pa.nulls(count)), missing - {name}
            if missing and (count or not (is_listed or whole.num_columns)):
                raise UserError(
                    f"The rows have no column {min(missing)!r} for the model to read. Add it, with "
                    "None where a value is unknown."
                )
            for start in range(0, count, _CHUNK_ROWS):
                parts.append(self._scores(whole.slice(start, _CHUNK_ROWS), first + start))
            first += count
        return dict(zip(self.labels, np.concatenate(parts).T.copy(), strict=True))

    def _scores(self, batch: pa.RecordBatch, first: int) -> NDArray[np.float64]:
        try:
            return self._saved.scores(
                self._saved.encode(Chunk(batch, lambda x: f"Row {first + x}"))
            )
        except BadRows as error:  # No row can be skipped here.
            raise UserError(error.description) from None

    def unseen(self) -> dict[str, float]:
        """By column, the share of the ids scored so far that have no row of their own."""
        return self._saved.unseen()
