"""From a job's files to encoded rows and a described run folder. Only rank 0 does this."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recloom.artifact import layout, run_folder
from recloom.artifact.manifest import RunManifest
from recloom.artifact.stored import StoredModel
from recloom.data.cache import Cache, digest, discard
from recloom.data.names import setting
from recloom.errors import UserError
from recloom.features.dataset import TRAIN, VALID, Dataset, Prepared
from recloom.features.encoder import Encoder, Shape
from recloom.features.hashing import Buckets
from recloom.features.kinds import in_words
from recloom.features.roles.catalog import ROLES, make_roles
from recloom.features.rows import Rows
from recloom.job.analysis.leaks import find_leaks
from recloom.job.config.continuing import check_resumable, stored_config
from recloom.job.config.stages import ResolvedConfig, StoredConfig
from recloom.job.config.writing import config_text
from recloom.job.importing import model_spec
from recloom.job.report.facts import data_facts
from recloom.job.training.inputs import Inputs, origin
from recloom.job.training.listener import Listener
from recloom.job.training.warm_start import EarlierRun

_STEPS_PER_EPOCH = 100  # The automatic batch size aims for this.
_FEW_ROWS = 30_000  # With fewer, embeddings overfit within an epoch.


@dataclass(frozen=True)
class Ready:
    """All that a rank needs in order to train. It holds no vocabulary."""

    config: StoredConfig
    shape: Shape
    train: Rows
    valid: Rows
    starts_warm: bool
    mean_weight: float

    @classmethod
    def open(cls, message: dict[str, Any]) -> "Ready":
        """`message` is from `prepare`."""
        if not ((cache := Path(message["cache"])) / TRAIN).is_dir():
            raise UserError(f"This rank does not see {cache}. Put it on a shared file system.")
        return cls(
            StoredConfig.model_validate(message["config"]),
            Shape(*message["shape"]),
            Rows.open(cache / TRAIN),
            Rows.open(cache / VALID),
            starts_warm=message["starts_warm"],
            mean_weight=message["mean_weight"],
        )


def prepare(inputs: Inputs, folder: Path, many_hosts: bool, listener: Listener) -> dict[str, Any]:
    """Give the message from which every rank makes its `Ready`."""
    resolved = inputs.config
    _require_a_table(resolved)
    model_spec(resolved.model.name).arguments(resolved.columns)
    config = None
    if resumed := run_folder.is_run(folder):
        config = resolved.settled(**stored_config(folder).training.model_dump())
        check_resumable(folder, config, inputs.digests)
    starts_warm = bool(resolved.training.init_from) and not run_folder.has_checkpoint(folder)
    earlier = EarlierRun(resolved).encoder() if starts_warm else None
    data, rows_folder, reused = encode(inputs, folder, earlier, many_hosts)
    for text in _notes(resolved, data, reused):
        listener.note(text)
    for text in _leak_warnings(resolved, data):
        listener.warn(text)
    config = config or resolved.settled(**_suited_to(len(data.train)))
    if not resumed:
        _describe_run(folder, inputs, config, data)
    weights = data.train.weights
    return {
        "config": config.model_dump(),
        "shape": data.encoder.shape,
        "cache": str(rows_folder),
        "starts_warm": starts_warm,
        "mean_weight": float(weights.mean(dtype=np.float64)) if config.data.weight else 1,
    }


def encode(
    inputs: Inputs, folder: Path, earlier: Encoder | None, many_hosts: bool
) -> tuple[Prepared, Path, bool]:
    """Give the encoded rows, where they lie, and whether an earlier job had encoded them."""
    config, resumed = inputs.config, run_folder.is_run(folder)
    dataset = Dataset(
        inputs.train,
        inputs.valid,
        config.columns,
        config.targets,
        split=config.data,
        encoding=config.data,
        skips_bad_rows=config.data.skips_bad_rows,
    )

    def write(target: Path) -> Encoder:
        if resumed:
            stored = stored_config(folder)
            encoder = StoredModel(folder).encoder(stored.columns, stored.data)
        else:
            encoder = dataset.fit(earlier)
        dataset.write(encoder, target)
        return encoder

    # Another host sees the run folder, but not this one's usual cache.
    if inputs.cache is None or (many_hosts and not config.run.cache_dir):
        own = folder / layout.CACHE
        return dataset.open(own, write(own)), own, False
    entry = _entry(inputs, inputs.cache, folder if resumed else None)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, pa.ArrowException):
        return dataset.open(entry), entry, True
    discard(entry)
    with inputs.cache.adding(entry) as scratch:
        encoder = write(scratch)
    return dataset.open(entry, encoder), entry, False


def _entry(inputs: Inputs, cache: Cache, resumed: Path | None) -> Path:
    """A run that goes on with an encoder can reuse only the rows that this very encoder made."""

    def encoder_in(folder: Path) -> list[str]:
        return [digest(folder / name) for name in Encoder.FILES if (folder / name).is_file()]

    # The round trip makes every default count as given.
    config = ResolvedConfig.model_validate(inputs.config.model_dump())
    digests = [own for part in inputs.digests.values() for own in part.values()]
    made_from = origin(config, inputs.train + inputs.valid, digests), len(inputs.train)
    earlier = config.training.init_from
    entry = cache.entry("rows", made_from, earlier and encoder_in(Path(earlier)))
    if resumed is None or encoder_in(entry) == encoder_in(resumed):
        return entry
    return cache.entry("resumed", made_from, encoder_in(resumed))


def _suited_to(rows: int) -> dict[str, Any]:
    size = np.clip(2 ** (rows // _STEPS_PER_EPOCH).bit_length(), 32, 4096)
    return {"batch_size": int(size), "sparse_lr": 0.05 if rows < _FEW_ROWS else 0.1}


def _require_a_table(config: ResolvedConfig) -> None:
    if not (roles := make_roles(config.columns, config.data, {})):
        choices = in_words(name for name, role in ROLES.items() if role.is_input)
        raise UserError(
            "No column is left to learn from. `recloom init` shows why each is ignored, and "
            f"--set columns.NAME=ROLE overrules that, with {choices}."
        )
    if not any(role.is_embedded for role in roles.values()):
        raise UserError("With only numbers, the models need their bins. Set data.bins above 0.")


def _describe_run(folder: Path, inputs: Inputs, config: StoredConfig, data: Prepared) -> None:
    manifest = RunManifest(
        columns=inputs.train[0].columns,
        headerless=inputs.train[0].numbered,
        data=inputs.digests,
        facts=data_facts(config.model, data),
    )
    text = config_text(config, inputs.reasons)
    run_folder.describe_run(folder, manifest, text, data.encoder, data.valid)


def _notes(config: ResolvedConfig, data: Prepared, reused: bool) -> Iterator[str]:
    tables = data.encoder.shape.table_rows
    yield (
        f"{len(data.train):,} training and {len(data.valid):,} validation rows"
        f"{', from the cache' * reused}; {sum(tables.values()):,} embedding rows in "
        f"{len(tables)} tables."
    )
    if data.unlabelled:
        yield f"Left out {data.unlabelled:,} rows that have no label."
    if data.skipped.rows:
        yield data.skipped.summary()
    for name, table in data.encoder.tables.items():
        if isinstance(table, Buckets) and not config.columns[name].buckets:
            yield f"Hashed {name!r} into {table.rows:,} rows: it exceeds data.max_vocabulary."


def _leak_warnings(config: ResolvedConfig, data: Prepared) -> Iterator[str]:
    for column, task, headline in find_leaks(data.encoder, data.train, config.tasks):
        measured = f"{task.metrics[task.headline]} {headline:.3f}"
        yield (
            f"Column {column!r} alone all but gives away {task.column!r} ({measured}). If it is "
            f"not known when a row is scored, leave it out with {setting(column, 'ignored')}."
        )
