"""Loading a trained model, from a run folder or a bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from recloom.data.encoder import Encoder
from recloom.embedding import quantize
from recloom.errors import UserError, suggest
from recloom.job import run_files
from recloom.job.config import Config
from recloom.job.config_reader import check_reading_only, read_config
from recloom.job.model import build_model
from recloom.job.run_folder import read_encoder, read_weights, reading

# These describe the training files alone.
_UNSET = {"skip_lines": 0, "bad_rows": "error"}


@dataclass(frozen=True)
class SavedModel:
    config: Config
    encoder: Encoder
    model: nn.Module
    columns: list[str]  # of the first training file
    headerless: bool


def load_model(
    folder: Path, assignments: Sequence[str] = (), flags: Mapping[str, Any] | None = None
) -> SavedModel:
    """`assignments` and `flags` say how the rows to be scored are written, where that differs."""
    check_reading_only(assignments, flags or {})
    manifest, weights = run_files.read_any_manifest(folder), read_weights(folder)
    trained = read_config(folder / run_files.CONFIG)
    base = trained.model_dump()
    base["data"] |= _UNSET
    config = read_config(None, assignments, flags, base)
    for title in ("columns", "labels"):
        if unknown := getattr(config, title).keys() - (known := getattr(trained, title)).keys():
            name = min(unknown)
            raise UserError(f"The model has no {title[:-1]} {name!r}. {suggest(name, known)}")
    encoder = read_encoder(folder, config)
    with reading(folder):
        if config.labels.keys() != set(config.data.labels) or len(encoder.scales) != len(
            config.labels
        ):
            raise ValueError("its labels are not those that it was trained on")
        model = build_model(config, encoder.shape)
        if bits := manifest.get("bits"):
            model = quantize(model, bits)
        model.load_state_dict(weights)
    return SavedModel(config, encoder, model.eval(), manifest["columns"], manifest["headerless"])
