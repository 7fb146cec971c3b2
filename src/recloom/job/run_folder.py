"""The folder that holds a trained model and all that is needed to use it."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from safetensors import SafetensorError
from safetensors.torch import load_model

from recloom import __version__
from recloom._files import write_text
from recloom.data.encoder import Encoder
from recloom.errors import UserError, suggest
from recloom.job.config import Config
from recloom.job.config_reader import check_reading_only, read_config
from recloom.job.config_writer import config_text
from recloom.job.inputs import Inputs
from recloom.job.model import RankingModel, build_model
from recloom.job.out_paths import taken_error

FORMAT = 1
MANIFEST, CONFIG, WEIGHTS = "run.json", "config.toml", "model.safetensors"


@contextmanager
def new_run_folder(folder: Path) -> Iterator[Path]:
    """Claim the folder, and yield a scratch folder in it. A job that saves no model leaves none."""
    scratch, existed = folder / "cache", folder.exists()
    try:
        scratch.mkdir(parents=True)  # of two jobs that race for the folder, one fails here
    except FileExistsError:
        raise taken_error(folder) from None
    if any(path != scratch for path in folder.iterdir()):
        scratch.rmdir()
        raise taken_error(folder)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if not (folder / WEIGHTS).exists():
            for name in (MANIFEST, CONFIG, *Encoder.FILES):
                (folder / name).unlink(missing_ok=True)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def describe_run(folder: Path, inputs: Inputs, config: Config, encoder: Encoder) -> None:
    """Write all but the weights. The manifest goes last, and vouches for the rest."""
    write_text(folder / CONFIG, config_text(config, inputs.reasons))
    encoder.save(folder)
    first = inputs.train[0]
    manifest = {
        "format": FORMAT,
        "recloom": __version__,
        "columns": first.columns,
        "headerless": first.headerless,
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
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}. Give the --out folder of `recloom train` first.")
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format"] > FORMAT:
            raise UserError(
                f"{folder} has run format {manifest['format']}. Upgrade Recloom to use it."
            )
        if not (folder / WEIGHTS).exists():
            raise UserError(f"{folder} has no model yet. Let training finish an epoch.")
        config = read_config(folder / CONFIG, assignments)
        if unknown := config.columns.keys() - read_config(folder / CONFIG).columns.keys():
            name = min(unknown)
            raise UserError(f"The run has no column {name!r}. {suggest(name, manifest['columns'])}")
        encoder = Encoder.load(folder, config.data, config.columns)
        model = build_model(config, encoder).eval()
        load_model(model, folder / WEIGHTS)
        return SavedRun(config, encoder, model, manifest["columns"], manifest["headerless"])
    except UserError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
        SafetensorError,
        pa.ArrowException,
    ) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"{folder} is damaged, or its files were edited ({cause}). Restore it or train again."
        ) from None
