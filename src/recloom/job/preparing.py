"""From a job's files to encoded rows and a described run folder. Only rank 0 does this."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recloom.data import store
from recloom.data.cache import open_cache
from recloom.data.encoder import Encoder, Shape
from recloom.data.preparation import TRAIN, VALID, Dataset, Prepared
from recloom.data.rows import Rows
from recloom.errors import UserError
from recloom.job import continuing, run_folder
from recloom.job.config import Config
from recloom.job.inputs import Inputs, origin
from recloom.job.model import histories
from recloom.job.run_files import CACHE, MANIFEST
from recloom.job.warm_start import EarlierRun

_STEPS_PER_EPOCH = 100  # what the automatic batch size aims for
_FEW_ROWS = 30_000  # with fewer, embeddings overfit within an epoch


@dataclass(frozen=True)
class Ready:
    """All that a rank needs in order to train. It holds no vocabulary."""

    config: Config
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
            Config.model_validate(message["config"]),
            Shape(*message["shape"]),
            open_cache(cache / TRAIN),
            open_cache(cache / VALID),
            starts_warm=message["starts_warm"],
            mean_weight=message["mean_weight"],
        )


def prepare(
    inputs: Inputs, folder: Path, many_hosts: bool, on_prepared: Callable[[Prepared, bool], None]
) -> dict[str, Any]:
    """`on_prepared` also hears whether an earlier job's work was reused."""
    config = inputs.config
    _require_a_table(config)
    if config.model.name == "din":
        histories(config)
    if described := (folder / MANIFEST).exists():
        config = _settled(config, continuing.stored_config(folder).training.model_dump())
        continuing.check_resumable(folder, config, inputs.digests)
    starts_warm = bool(config.training.init_from) and not run_folder.has_checkpoint(folder)
    earlier = EarlierRun(config).encoder() if starts_warm else None
    dataset = Dataset(inputs.train, inputs.valid, config.data, config.columns, config.labels)

    def write(cache: Path) -> Encoder:
        if described:
            encoder = run_folder.read_encoder(folder, continuing.stored_config(folder))
        else:
            encoder = dataset.fit(earlier)
        dataset.write(encoder, cache)
        return encoder

    data, reused = None, False
    # Another host sees the run folder, but not this one's usual cache.
    if inputs.store is None or (many_hosts and not config.run.cache_dir):
        cache = folder / CACHE
        data = dataset.open(cache, write(cache))
    else:
        cache = _entry(inputs, inputs.store, folder if described else None)
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, pa.ArrowException):
            data, reused = dataset.open(cache), True
        if data is None:
            store.discard(cache)
            with inputs.store.adding(cache) as scratch:
                encoder = write(scratch)
            data = dataset.open(cache, encoder)
    on_prepared(data, reused)
    config = _settled(config, _suited_to(len(data.train)))
    if not described:
        run_folder.describe_run(folder, inputs, config, data)
    return {
        "config": config.model_dump(),
        "shape": data.encoder.shape,
        "cache": str(cache),
        "starts_warm": starts_warm,
        "mean_weight": float(data.train.weights.mean(dtype=np.float64))
        if config.data.weight
        else 1,
    }


def _entry(inputs: Inputs, kept: store.Store, resumed: Path | None) -> Path:
    """A run that goes on with an encoder can reuse only the rows that this very encoder made."""

    def encoder_in(folder: Path) -> list[str]:
        return [store.digest(folder / name) for name in Encoder.FILES if (folder / name).is_file()]

    config = Config.model_validate(inputs.config.model_dump())  # so that every default counts
    digests = [digest for part in inputs.digests.values() for digest in part.values()]
    made_from = origin(config, inputs.train + inputs.valid, digests), len(inputs.train)
    earlier = config.training.init_from
    entry = kept.entry("rows", made_from, earlier and encoder_in(Path(earlier)))
    if resumed is None or encoder_in(entry) == encoder_in(resumed):
        return entry
    return kept.entry("resumed", made_from, encoder_in(resumed))


def _suited_to(rows: int) -> dict[str, Any]:
    size = np.clip(2 ** (rows // _STEPS_PER_EPOCH).bit_length(), 32, 4096)
    return {"batch_size": int(size), "sparse_lr": 0.05 if rows < _FEW_ROWS else 0.1}


def _settled(config: Config, values: dict[str, Any]) -> Config:
    """With these in place of the training settings that are "auto"."""
    chosen = {key: x for key, x in values.items() if getattr(config.training, key) == "auto"}
    return config.model_copy(update={"training": config.training.model_copy(update=chosen)})


def _require_a_table(config: Config) -> None:
    roles = {column.role for column in config.columns.values()} - {"ignored"}
    if not roles:
        raise UserError(
            "No column is left to learn from. `recloom init` shows why each is ignored, and "
            "--set columns.NAME=id (or number, time, list) overrules that."
        )
    if roles == {"number"} and not config.data.bins:
        raise UserError("With only numbers, the models need their bins. Set data.bins above 0.")
