"""Refusing to write over what is there. It loads nothing heavy, so a refusal comes at once."""

from collections.abc import Sequence
from pathlib import Path

from recloom.errors import UserError


def taken_error(folder: Path) -> UserError:
    return UserError(f"{folder} already exists. Choose another --out, or remove it first.")


def check_free(folder: Path) -> None:
    """An empty folder is free."""
    if (folder.exists() or folder.is_symlink()) and not (
        folder.is_dir() and not any(folder.iterdir())
    ):
        raise taken_error(folder)


def check_scores_file(out: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise UserError(f"--out must end in .csv or .parquet, got {out}.")
    if out.is_dir() or (out.exists() and any(f.exists() and out.samefile(f) for f in inputs)):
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
