"""From a job's files to encoded rows and a described run folder. Only rank 0 does this."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recloom.data.cache import open_cache
from recloom.data.encoder import Shape
from recloom.data.preparation import TRAIN, VALID, Dataset, Prepared
from recloom.data.rows import Rows
from recloom.errors import UserError
from recloom.job import continuing, run_folder
from recloom.job.config import Config
from recloom.job.inputs import Inputs
from recloom.job.run_files import CACHE, MANIFEST
from recloom.job.warm_start import EarlierRun

_STEPS_PER_EPOCH = 200  # what the automatic batch size aims for


@dataclass(frozen=True)
class Ready:
    """All that a rank needs in order to train. It holds no vocabulary."""

    config: Config
    shape: Shape
    train: Rows
    valid: Rows
    starts_warm: bool
    log_odds: list[float]  # of each label

    @classmethod
    def open(cls, folder: Path, message: dict[str, Any]) -> "Ready":
        """`message` is from `prepare`."""
        if not (folder / CACHE / TRAIN).is_dir():
            raise UserError(f"This rank does not see {folder}. Put it on a shared file system.")
        return cls(
            Config.model_validate(message["config"]),
            Shape(*message["shape"]),
            open_cache(folder / CACHE / TRAIN),
            open_cache(folder / CACHE / VALID),
            starts_warm=message["starts_warm"],
            log_odds=message["log_odds"],
        )


def prepare(
    inputs: Inputs, folder: Path, on_prepared: Callable[[Prepared], None]
) -> dict[str, Any]:
    config = inputs.config
    _require_a_table(config)
    described, files = (folder / MANIFEST).exists(), continuing.fingerprints(config)
    if described:
        config = _with_batch_size(config, continuing.stored_config(folder).training.batch_size)
        continuing.check_resumable(folder, config, files)
    starts_warm = bool(config.training.init_from) and not run_folder.has_checkpoint(folder)
    earlier = EarlierRun(config).encoder() if starts_warm else None

    dataset = Dataset(inputs.train, inputs.valid, config.data, config.columns, config.training.seed)
    if described:
        encoder = run_folder.read_encoder(folder, continuing.stored_config(folder))
    else:
        encoder = dataset.fit(earlier)
    data = dataset.prepare(encoder, folder / CACHE)
    on_prepared(data)
    automatic = np.clip(2 ** (len(data.train) // _STEPS_PER_EPOCH).bit_length(), 32, 4096)
    config = _with_batch_size(config, int(automatic))
    if not described:
        run_folder.describe_run(folder, inputs, config, data, files)
    positives, negatives = (np.count_nonzero(data.train.labels == x, axis=0) for x in (1, 0))
    return {
        "config": config.model_dump(),
        "shape": encoder.shape,
        "starts_warm": starts_warm,
        "log_odds": np.log(positives / negatives).tolist(),
    }


def _with_batch_size(config: Config, automatic: int | str) -> Config:
    if config.training.batch_size != "auto":
        return config
    training = config.training.model_copy(update={"batch_size": automatic})
    return config.model_copy(update={"training": training})


def _require_a_table(config: Config) -> None:
    roles = {column.role for column in config.columns.values()} - {"ignored"}
    if not roles:
        raise UserError(
            "No column is left to learn from. `recloom init` shows why each is ignored, and "
            "--set columns.NAME=id (or number, or list) overrules that."
        )
    if roles == {"number"} and not config.data.bins:
        raise UserError("With only numbers, the models need their bins. Set data.bins above 0.")
