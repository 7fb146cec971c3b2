"""The folder that holds a trained model and all that is needed to use it."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch

from recloom import __version__
from recloom._files import LOCK, claim, remove_partials, write_text
from recloom.data.encoder import Encoder
from recloom.data.preparation import Prepared
from recloom.errors import UserError, suggest
from recloom.job import run_files
from recloom.job.config import Config
from recloom.job.config_reader import check_reading_only, read_config
from recloom.job.config_writer import config_text
from recloom.job.inputs import Inputs
from recloom.job.model import RankingModel, build_model
from recloom.job.out_paths import check_run_folder
from recloom.job.report.facts import data_facts
from recloom.job.run_files import CACHE, CHECKPOINTS, CONFIG, MANIFEST, WEIGHTS, damaged_error
from recloom.train.storage import tensor_file
from recloom.train.storage.folder import checkpoints_in

_BEFORE_TRAINING = (MANIFEST, CONFIG, *Encoder.FILES)
_OUTPUTS = (CHECKPOINTS, run_files.HISTORY, run_files.PREDICTIONS, run_files.TENSORBOARD)
_WORTH_KEEPING = (WEIGHTS, run_files.TRACES, run_files.WORKLOAD)


def has_checkpoint(folder: Path) -> bool:
    return bool(checkpoints_in(folder / CHECKPOINTS))


@contextmanager
def writing_to(folder: Path, resume: bool) -> Iterator[None]:
    """Lock the folder, and remove its cache afterwards. A job that saves nothing leaves none."""
    check_run_folder(folder, resume)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        check_run_folder(folder, resume)  # another job may have come and gone
        was_a_run = (folder / MANIFEST).exists()
        try:
            _remove(folder / CACHE)  # a killed job leaves these
            for name in _BEFORE_TRAINING:
                remove_partials(folder, name)
            yield
        finally:
            _remove(folder / CACHE)
            saved = any((folder / name).exists() for name in _WORTH_KEEPING)
            if not (was_a_run or saved or has_checkpoint(folder)):
                for name in (*_BEFORE_TRAINING, *_OUTPUTS, LOCK):
                    _remove(folder / name)
                if not existed:
                    with suppress(OSError):  # a user's hook has put something there
                        folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = claim(folder)
    try:
        yield
    finally:
        lock.release()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_config(folder: Path, config: Config, inputs: Inputs) -> None:
    write_text(folder / CONFIG, config_text(config, inputs.reasons))


def describe_run(
    folder: Path, inputs: Inputs, config: Config, data: Prepared, files: Mapping[str, list[str]]
) -> None:
    """Write all but the weights. The manifest goes last, and vouches for the rest."""
    write_config(folder, config, inputs)
    data.encoder.save(folder)
    first = inputs.train[0]
    manifest = {
        "format": run_files.FORMAT,
        "recloom": __version__,
        "columns": first.columns,
        "headerless": first.headerless,
        "data": files,
        "facts": data_facts(config, data),
    }
    write_text(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


@dataclass(frozen=True)
class SavedRun:
    config: Config
    encoder: Encoder
    model: RankingModel
    columns: list[str]  # of the first training file
    headerless: bool


def load_run(folder: Path, assignments: Sequence[str] = ()) -> SavedRun:
    """`assignments` say how the files to be scored are written, where that differs."""
    check_reading_only(assignments)
    manifest, weights = run_files.read_manifest(folder), read_weights(folder)
    config = read_config(folder / CONFIG, assignments)
    if unknown := config.columns.keys() - read_config(folder / CONFIG).columns.keys():
        name = min(unknown)
        raise UserError(f"The run has no column {name!r}. {suggest(name, manifest['columns'])}")
    encoder = read_encoder(folder, config)
    with _reading(folder):
        model = build_model(config, encoder.shape).eval()
        model.load_state_dict(weights)
    return SavedRun(config, encoder, model, manifest["columns"], manifest["headerless"])


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} has no model yet. Let training reach its first validation.")
    with _reading(folder):
        return tensor_file.read(folder / WEIGHTS)[0]


def read_encoder(folder: Path, config: Config) -> Encoder:
    with _reading(folder):
        encoder = Encoder.load(folder, config.data, config.columns)
        _ = encoder.table_rows  # which needs every column's part
    return encoder


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, pa.ArrowException) as error:
        raise damaged_error(folder, error) from None
