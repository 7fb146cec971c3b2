"""Writing the file of `recloom predict`."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from recloom._io.files import atomic
from recloom.errors import UserError


def write_scores(batches: Iterator[pa.RecordBatch], out: Path) -> int:
    """Returns how many rows."""
    as_csv, count = out.suffix.lower() == ".csv", 0
    kind = pyarrow.csv.CSVWriter if as_csv else pyarrow.parquet.ParquetWriter
    try:
        batches = map(_as_text, batches) if as_csv else batches
        if (first := next(batches, None)) is None:
            raise UserError("There is no row to score. Check the files.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic(out) as scratch, scratch.open("wb") as file, kind(file, first.schema) as writer:
            for batch in itertools.chain([first], batches):
                if batch.schema != first.schema:
                    raise pa.ArrowInvalid("their types differ between the files")
                writer.write_batch(batch)
                count += batch.num_rows
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(
            f"The kept columns cannot go into {out.name}: {error}. Score each file by itself, "
            f"write {'Parquet' if as_csv else 'CSV'}, or keep other columns."
        ) from None
    return count


def _as_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """CSV has no lists, so they become JSON. Scores stay numbers, which go without quotes."""

    def written(values: pa.Array) -> pa.Array:
        if not pa.types.is_nested(values.type):
            return values
        cells = (
            None if cell is None else json.dumps(cell, ensure_ascii=False, default=str)
            for cell in values.to_pylist()
        )
        return pa.array(cells, pa.large_string(), size=len(values))

    return pa.record_batch([*map(written, batch.columns)], batch.schema.names)
