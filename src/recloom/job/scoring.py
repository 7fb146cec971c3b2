"""Using a saved run on new files."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from numpy.typing import NDArray

from recloom._files import atomic
from recloom.data.cells import Chunk
from recloom.data.loader import Loader
from recloom.data.source import Source
from recloom.errors import UserError
from recloom.job.inputs import check_same_shape
from recloom.job.metrics import build_metrics
from recloom.job.model import SCORING_BATCH, Objective
from recloom.job.run_folder import SavedRun


class Scorer:
    """Runs a saved model over files."""

    def __init__(self, run: SavedRun) -> None:
        self._run = run
        # For each column of ids: how many were read, and how many the vocabulary lacked.
        self._ids = {name: np.zeros(2, np.int64) for name in run.encoder.vocabularies}

    def unfamiliar(self) -> dict[str, float]:
        """The columns in which nearly every id so far was unknown, and that share.

        It usually means that the ids are spelt differently than they were in training.
        """
        vocabularies = self._run.encoder.vocabularies
        return {
            name: unknown / read
            for name, (read, unknown) in self._ids.items()
            if read >= 20 and unknown > 0.9 * read and len(vocabularies[name])
        }

    def evaluate(self, files: Sequence[Path]) -> dict[str, float]:
        """The number of "rows" that have a label, and each "<label>/<metric>"."""
        labels = self._run.config.data.labels
        objective, metrics, count = Objective(labels), build_metrics(self._run.config), 0
        for chunk in _chunks(self._run, files, labels, "to use as a label"):
            for batch in self._batches(chunk, labels):
                count += int((~batch.labels.isnan()).any(1).sum())
                with torch.no_grad():
                    result = objective.step(self._run.model, batch)
                metrics.update(result.output, result.target)
        if not count:
            raise UserError(
                f"No row has a value for {labels}. For such rows, use `recloom predict`."
            )
        return {"rows": count, **metrics.compute()}

    def predict(self, files: Sequence[Path], out: Path, keep: Sequence[str]) -> int:
        """Write the kept columns and the scores of each row, in order. Returns how many rows."""
        keep = list(dict.fromkeys(keep))
        names = [f"{label}_score" for label in self._run.config.data.labels]
        if clash := set(keep) & set(names):
            raise UserError(f"--keep {min(clash)} has the name of a score column. Rename it.")
        batches = (
            pa.record_batch(
                [*chunk.batch.select(keep).columns, *self._scores(chunk).T], keep + names
            )
            for chunk in _chunks(self._run, files, keep, "to keep")
        )
        return _write(batches, out)

    def _scores(self, chunk: Chunk) -> NDArray[np.float64]:
        with torch.no_grad():
            logits = [
                self._run.model(batch.dense, batch.sparse) for batch in self._batches(chunk, [])
            ]
        return torch.cat(logits).double().sigmoid().numpy()

    def _batches(self, chunk: Chunk, labels: list[str]) -> Loader:
        encoder = self._run.encoder
        rows = encoder.encode(chunk, labels)
        columns = [*rows.ids.T, *(ids for ids, _ in rows.lists)]
        for name, ids in zip(encoder.table_rows, columns, strict=True):
            if name in self._ids:
                self._ids[name] += np.array([len(ids), np.count_nonzero(ids == 0)])
        return Loader(rows, encoder.shape, SCORING_BATCH)


def _write(batches: Iterator[pa.RecordBatch], out: Path) -> int:
    first, count = next(batches), 0
    kind = pyarrow.csv.CSVWriter if out.suffix.lower() == ".csv" else pyarrow.parquet.ParquetWriter
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic(out) as scratch, scratch.open("wb") as file, kind(file, first.schema) as writer:
            for batch in itertools.chain([first], batches):
                if batch.schema != first.schema:
                    raise pa.ArrowInvalid("their types differ between the files")
                writer.write_batch(batch)
                count += batch.num_rows
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(
            f"The kept columns cannot go into {out.name}: {error}. Score each file by itself to "
            "Parquet, or keep other columns."
        ) from None
    return count


def _chunks(
    run: SavedRun, files: Sequence[Path], extra: list[str], purpose: str
) -> Iterator[Chunk]:
    """The model's inputs and the `extra` columns. Every file is checked before any is read."""
    sources = [Source(file, run.config.data, run.columns) for file in files]
    for source in sources:
        check_same_shape(source, run.columns, run.headerless)
        source.require(run.encoder.columns, "for the model to read")
        source.require(extra, purpose)
    for source in sources:
        yield from source.chunks(list(dict.fromkeys([*run.encoder.columns, *extra])))
