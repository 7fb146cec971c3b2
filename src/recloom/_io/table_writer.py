"""Writing rows as CSV or Parquet, by the file's extension."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recloom._io.files import atomic

SUFFIXES = (".csv", ".parquet")


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


@contextlib.contextmanager
def table_writer(path: Path, schema: Any) -> Iterator[Any]:
    """Yield a writer of Arrow batches and tables. The file appears only if the block succeeds."""
    # Arrow is slow to import, and most users of this package never write a table.
    import pyarrow.csv
    import pyarrow.parquet

    kind = pyarrow.csv.CSVWriter if is_csv(path) else pyarrow.parquet.ParquetWriter
    with atomic(path) as scratch, scratch.open("wb") as file, kind(file, schema) as writer:
        yield writer
