"""The folder that holds a trained model and all that is needed to use it."""

import json
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from recloom import __version__
from recloom._io.files import LOCK, atomic, claim, remove_partials, write_text
from recloom._torch import tensor_file
from recloom.data.encoder import Encoder
from recloom.data.preparation import Prepared
from recloom.data.rows import Rows
from recloom.data.sampling import shuffled
from recloom.errors import UserError
from recloom.job import run_files
from recloom.job.config import Config
from recloom.job.config_writer import config_text
from recloom.job.inputs import Inputs
from recloom.job.out_paths import check_run_folder
from recloom.job.report.facts import data_facts
from recloom.job.run_files import (
    CACHE,
    CHECKPOINTS,
    CONFIG,
    MANIFEST,
    SAMPLE,
    WEIGHTS,
    damaged_error,
)
from recloom.train.storage.folder import checkpoints_in

_BEFORE_TRAINING = (MANIFEST, CONFIG, SAMPLE, *Encoder.FILES)
_OUTPUTS = (CHECKPOINTS, run_files.HISTORY, run_files.PREDICTIONS, run_files.TENSORBOARD)
_WORTH_KEEPING = (WEIGHTS, run_files.TRACES, run_files.WORKLOAD)
_SAMPLE_ROWS, _SAMPLE_BYTES = 10_000, 4_000_000
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def has_checkpoint(folder: Path) -> bool:
    return bool(checkpoints_in(folder / CHECKPOINTS))


@contextmanager
def writing_to(folder: Path, resume: bool) -> Iterator[None]:
    """Lock the folder, and remove its cache afterwards. A job that saves nothing leaves none."""
    check_run_folder(folder, resume)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        held.callback(claim(folder).release)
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


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_config(folder: Path, config: Config, inputs: Inputs) -> None:
    write_text(folder / CONFIG, config_text(config, inputs.reasons))


def describe_run(folder: Path, inputs: Inputs, config: Config, data: Prepared) -> None:
    """Write all but the weights. The manifest goes last, and vouches for the rest."""
    write_config(folder, config, inputs)
    data.encoder.save(folder)
    _write_sample(folder, data.valid)
    first = inputs.train[0]
    manifest = {
        "format": run_files.FORMAT,
        "recloom": __version__,
        "columns": first.columns,
        "headerless": first.numbered,
        "data": inputs.digests,
        "facts": data_facts(config, data),
    }
    write_text(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def _write_sample(folder: Path, valid: Rows) -> None:
    """Some encoded validation rows, with which `export` checks its work without the files."""
    row_bytes = sum(array.nbytes for array in valid.arrays().values()) // len(valid)
    count = min(len(valid), _SAMPLE_ROWS, max(_SAMPLE_BYTES // row_bytes, 10))
    sample = valid.take(shuffled(np.arange(count), len(valid), (0,)))
    with atomic(folder / SAMPLE) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **sample.arrays())


def read_sample(folder: Path) -> Rows:
    with reading(folder), (folder / SAMPLE).open("rb") as file:
        return Rows.from_arrays(dict(np.load(file, allow_pickle=False)))


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} has no model yet. Let training reach its first validation.")
    with reading(folder):
        return tensor_file.read(folder / WEIGHTS)[0]


def read_encoder(folder: Path, config: Config) -> Encoder:
    with reading(folder):
        return Encoder.load(folder, config.data, config.columns)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, pa.ArrowException) as error:
        raise damaged_error(folder, error) from None
