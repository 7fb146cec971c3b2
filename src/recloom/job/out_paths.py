"""Refusing to write over what is there. It loads nothing heavy, so a refusal comes at once."""

from collections.abc import Sequence
from pathlib import Path

from recloom._io.files import LOCK
from recloom.data.files import expand
from recloom.errors import UserError
from recloom.job.run_files import CHECKPOINTS, MANIFEST, WEIGHTS


def check_run_folder(folder: Path, resume: bool = False) -> None:
    """A new run needs an empty folder or none. A resume also takes what a job has left."""
    if not (folder.exists() or folder.is_symlink()):
        return
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else None
    if names is not None and names <= {LOCK}:
        return
    if names is None or not names & {LOCK, MANIFEST}:
        problem = "is not a run" if resume else "already exists"
        raise UserError(f"{folder} {problem}. Choose another --out, or remove it first.")
    if not resume:
        raise UserError(
            f"{folder} already exists. Pass --resume to go on with it, or choose another --out."
        )
    if WEIGHTS in names and not (
        MANIFEST in names and any(folder.glob(f"{CHECKPOINTS}/step-*.safetensors"))
    ):
        raise UserError(
            f"{folder} has a model but has lost its {CHECKPOINTS} or {MANIFEST}, so it cannot be "
            "resumed. To train that model further, start a new run with --init-from."
        )


def check_scores_file(out: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise UserError(f"--out must end in .csv or .parquet, got {out}.")
    if out.is_dir() or (out.exists() and any(out.samefile(file.path) for file in expand(inputs))):
        raise UserError(f"{out} is a folder or one of the input files. Choose another --out.")
    if out.exists() and not overwrite:
        raise UserError(f"{out} already exists. Choose another --out, or pass --overwrite.")


def first_free(folder: Path) -> Path:
    """`folder` or, if it exists, the first of `folder-2`, `folder-3`, ... that does not."""
    candidate, number = folder, 1
    while candidate.exists():
        number += 1
        candidate = folder.with_name(f"{folder.name}-{number}")
    return candidate


def check_bundle_folder(out: Path) -> None:
    if (out.exists() or out.is_symlink()) and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose another --out, or remove it first.")
