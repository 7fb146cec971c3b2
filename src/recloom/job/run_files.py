"""The names in a run folder, and its manifest. This loads nothing heavy."""

import json
from pathlib import Path
from typing import Any

from recloom.errors import UserError

FORMAT, BUNDLE_FORMAT = 1, 1
MANIFEST, CONFIG, WEIGHTS = "run.json", "config.toml", "model.safetensors"
CACHE, CHECKPOINTS = "cache", "checkpoints"
HISTORY, PREDICTIONS, TENSORBOARD = "history.jsonl", "predictions.parquet", "tensorboard"
BEST, REPORT, TRACES, WORKLOAD = "best.json", "report.html", "traces", "workload.json"
SAMPLE, BUNDLE, ONNX = "sample.npz", "bundle.json", "model.onnx"
# By the kind of label.
METRIC_TITLES = {
    "binary": {"auc": "AUC", "logloss": "Log loss", "ne": "NE", "calibration": "Calibration"},
    "regression": {"rmse": "RMSE", "mae": "MAE", "r2": "R2"},
}
HEADLINES = {"binary": "auc", "regression": "r2"}
_COMMON_FIELDS: dict[str, type] = {"columns": list, "headerless": bool}


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        problem = "is a bundle, which only scores" if (folder / BUNDLE).is_file() else problem
        raise UserError(f"{folder} {problem}. Give the --out folder of `recloom train`.")
    return _read(folder / MANIFEST, FORMAT, _COMMON_FIELDS | {"data": dict, "facts": dict})


def read_any_manifest(folder: Path) -> dict[str, Any]:
    """Of a run or a bundle."""
    if (folder / BUNDLE).is_file():
        return _read(folder / BUNDLE, BUNDLE_FORMAT, _COMMON_FIELDS)
    return read_manifest(folder)


def _read(path: Path, newest: int, fields: dict[str, type]) -> dict[str, Any]:
    folder = path.parent
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        newer = manifest["format"] > newest
    except (ValueError, LookupError, TypeError) as error:
        raise damaged_error(folder, error) from None
    if newer:
        raise UserError(
            f"{folder} has {path.stem} format {manifest['format']}. Upgrade Recloom to use it."
        )
    for name, kind in fields.items():
        if not isinstance(manifest.get(name), kind):
            raise damaged_error(folder, f"{path.name} lacks {name!r}")
    return manifest


def traces_of(path: Path) -> Path:
    return _part_of(path, TRACES, "--profile")


def workload_of(path: Path) -> Path:
    return _part_of(path, WORKLOAD, "--record-workload")


def _part_of(path: Path, name: str, flag: str) -> Path:
    """A run folder stands for that part of it, and any other path for itself."""
    if not (path / MANIFEST).is_file():
        return path
    if not (path / name).exists():
        raise UserError(f"{path} has no {name}. Train with {flag}.")
    return path / name


def damaged_error(folder: Path, cause: object) -> UserError:
    text = " ".join(str(cause).split())[:200]
    return UserError(
        f"{folder} is damaged, or its files were edited ({text}). Restore it or train again."
    )
