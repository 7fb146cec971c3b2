"""From a job's files to encoded rows and a described run folder. Only rank 0 does this."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recloom.artifact import run_folder
from recloom.artifact.manifest import RunManifest
from recloom.errors import UserError
from recloom.features.dataset import TRAIN, VALID, Prepared
from recloom.features.encoder import Shape
from recloom.features.kinds import in_words
from recloom.features.roles.catalog import ROLES, make_roles
from recloom.features.rows import Rows
from recloom.job.config.continuing import check_resumable, stored_config
from recloom.job.config.stages import ResolvedConfig, StoredConfig
from recloom.job.config.writing import config_text
from recloom.job.importing import model_spec
from recloom.job.metrics import check_labels, constant_metrics, monitored
from recloom.job.report.facts import data_facts
from recloom.job.training.encoding import encode
from recloom.job.training.inputs import Inputs
from recloom.job.training.listener import Listener
from recloom.job.training.notes import tell_of_data
from recloom.job.training.warm_start import EarlierRun
from recloom.models.recipes import Size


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
    def open(cls, message: dict[str, Any], data: Prepared | None) -> "Ready":
        """`message` is from `prepare`. So is rank 0's `data`, which outlives the cache's files."""
        if data is not None:
            train, valid = data.train, data.valid
        elif ((cache := Path(message["cache"])) / TRAIN).is_dir():
            train, valid = Rows.open(cache / TRAIN), Rows.open(cache / VALID)
        else:
            raise UserError(
                f"This rank does not see {cache}. Put it on a shared file system or, if it has "
                "just been deleted, try again."
            )
        config, shape = StoredConfig.model_validate(message["config"]), Shape(*message["shape"])
        return cls(config, shape, train, valid, message["starts_warm"], message["mean_weight"])


def prepare(
    inputs: Inputs, folder: Path, many_hosts: bool, listener: Listener
) -> tuple[dict[str, Any], Prepared]:
    """Give the message from which every rank makes its `Ready`, and the encoded rows."""
    resolved = inputs.config
    _require_a_table(resolved)
    model_spec(resolved.model.name).arguments(resolved.columns)
    monitored(resolved, resolved.training.monitor)
    config = None
    if resumed := run_folder.is_run(folder):
        config = resolved.settled(stored_config(folder).choices)
        check_resumable(folder, config, inputs.digests)
    starts_warm = bool(resolved.training.init_from) and not run_folder.has_checkpoint(folder)
    earlier = EarlierRun(resolved).encoder() if starts_warm else None
    is_fresh = inputs.await_rows()
    data, rows_folder, reused = encode(inputs, folder, earlier, many_hosts)
    tell_of_data(listener, inputs, data, earlier, reused and not is_fresh)
    mean_weight = float(data.train.weights.mean(dtype=np.float64)) if resolved.data.weight else 1
    if not (len(data.train) and mean_weight):
        raise UserError("No training row has a label and a weight above 0. Give more rows.")
    size = Size(len(data.train), len(data.encoder.features))
    config = config or resolved.settled(model_spec(resolved.model.name).recipe(size))
    if not resumed:
        check_labels(config, data.valid.labels)
        _describe_run(folder, inputs, config, data)
    message = {
        "config": config.model_dump(),
        "shape": data.encoder.shape,
        "cache": str(rows_folder),
        "starts_warm": starts_warm,
        "mean_weight": mean_weight,
    }
    return message, data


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
        lengths={part: [x.file.length or 0 for x in pins] for part, pins in inputs.pins.items()},
        auto=[
            f"{title}.{key}"
            for title in ("training", "schedule")
            for key, value in getattr(inputs.config, title)
            if value == "auto"
        ],
        facts=data_facts(config.model, data) | {"constant": constant_metrics(config, data)},
    )
    text = config_text(config, inputs.reasons)
    run_folder.describe_run(folder, manifest, text, data.encoder, data.valid)
