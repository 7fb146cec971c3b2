"""Using a saved run on new files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

from recloom._files import atomic
from recloom.data.cells import Chunk
from recloom.data.loader import Loader
from recloom.data.source import Source
from recloom.errors import UserError
from recloom.job.inputs import check_same_shape
from recloom.job.model import SCORING_BATCH, Objective
from recloom.job.run_folder import SavedRun


def evaluate(run: SavedRun, files: Sequence[Path]) -> dict[str, float]:
    """The number of "rows" that have a label, and each "<label>/<metric>"."""
    labels = run.config.data.labels
    objective, count = Objective(labels), 0
    for chunk in _chunks(run, files, labels, "to use as a label"):
        rows = run.encoder.encode(chunk, labels)
        count += int((~np.isnan(rows.labels)).any(1).sum())
        with torch.no_grad():
            for batch in Loader(rows, run.encoder, SCORING_BATCH):
                result = objective.step(run.model, batch)
                objective.metrics.update(result.output, result.target)
    if not count:
        raise UserError(f"No row has a value for {labels}. Without labels, use `recloom predict`.")
    return {"rows": count, **objective.metrics.compute()}


def predict(run: SavedRun, files: Sequence[Path], out: Path, keep: Sequence[str]) -> int:
    """Write the kept columns and the scores of each row, in order. Returns how many rows."""
    keep = list(dict.fromkeys(keep))
    names = [f"{label}_score" for label in run.config.data.labels]
    if clash := set(keep) & set(names):
        raise UserError(f"--keep {min(clash)} has the name of a score column. Rename it.")
    out.parent.mkdir(parents=True, exist_ok=True)
    count, writer, schema = 0, None, None
    with atomic(out) as scratch, ExitStack() as stack:
        for chunk in _chunks(run, files, keep, "to keep"):
            columns = [*chunk.batch.select(keep).columns, *_scores(run, chunk).T]
            batch = pa.record_batch(columns, names=keep + names)
            try:
                if writer is None:
                    writer, schema = _open_writer(stack, scratch, out, batch.schema), batch.schema
                if batch.schema != schema:
                    raise pa.ArrowInvalid("their types differ from those in the first file")
                writer.write_batch(batch)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise UserError(
                    f"The kept columns of {chunk.path} cannot go into {out.name}: {error}. "
                    "Score the file by itself to Parquet, or keep other columns."
                ) from None
            count += len(chunk)
    return count


def _open_writer(
    stack: ExitStack, scratch: Path, out: Path, schema: pa.Schema
) -> pyarrow.csv.CSVWriter | pyarrow.parquet.ParquetWriter:
    file = stack.enter_context(scratch.open("wb"))
    if out.suffix.lower() == ".parquet":
        return stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
    return stack.enter_context(pyarrow.csv.CSVWriter(file, schema))


def _scores(run: SavedRun, chunk: Chunk) -> np.typing.NDArray[np.float64]:
    with torch.no_grad():
        batches = Loader(run.encoder.encode(chunk, []), run.encoder, SCORING_BATCH)
        logits = torch.cat([run.model(batch.dense, batch.sparse) for batch in batches])
    return logits.double().sigmoid().numpy()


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
