"""What a user should hear about the data before training starts."""

from collections.abc import Iterator

from recloom.data.chunk import Skipped
from recloom.data.hashing import Buckets
from recloom.data.leaks import find_leaks
from recloom.data.options import setting
from recloom.data.preparation import Prepared
from recloom.job.config import Config


def data_notes(config: Config, data: Prepared, reused: bool) -> Iterator[str]:
    tables = data.encoder.shape.table_rows
    yield (
        f"{len(data.train):,} training and {len(data.valid):,} validation rows"
        f"{', from the cache' * reused}; {sum(tables.values()):,} embedding rows in "
        f"{len(tables)} tables."
    )
    if data.unlabelled:
        yield f"Left out {data.unlabelled:,} rows that have no label."
    if data.skipped.rows:
        yield skipped_note(data.skipped)
    for name, table in data.encoder.tables.items():
        if isinstance(table, Buckets) and not config.columns[name].buckets:
            yield f"Hashed {name!r} into {table.rows:,} rows: it exceeds data.max_vocabulary."


def skipped_note(skipped: Skipped) -> str:
    if skipped.rows == 1:
        return f"Skipped 1 malformed row: {skipped.first}"
    return f"Skipped {skipped.rows:,} malformed rows, such as {skipped.first}"


def leak_warnings(config: Config, data: Prepared) -> Iterator[str]:
    for column, label, score in find_leaks(data.encoder, data.train, config.labels):
        measure = "AUC" if config.labels[label].kind == "binary" else "R2"
        yield (
            f"Column {column!r} alone all but gives away {label!r} ({measure} {score:.3f}). If it "
            f"is not known when a row is scored, leave it out with {setting(column, 'ignored')}."
        )
