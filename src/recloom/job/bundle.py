"""Exporting a run as a bundle: all that scoring needs, and nothing else."""

import json
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from recloom import __version__
from recloom._io.files import write_text
from recloom._torch import tensor_file
from recloom.data.encoder import Encoder
from recloom.data.rows import Rows
from recloom.embedding import quantize
from recloom.errors import UserError
from recloom.job import run_files
from recloom.job.config import Config
from recloom.job.config_writer import config_text
from recloom.job.run_folder import read_sample
from recloom.job.saved import SavedModel, load_model
from recloom.job.scorer import Scorer
from recloom.metrics import MetricSet, Task

_SECTIONS = ("model", "metrics")
_EXACT, _ONNX_TOLERANCE = 1e-6, 1e-5


@dataclass(frozen=True)
class Exported:
    """How the bundle compares with the run. Differences are in units of a label's spread."""

    rows: int
    difference: float
    onnx_difference: float | None
    metrics: dict[str, tuple[float, float]]  # the run's, and the bundle's
    run_bytes: int  # of the weights
    bundle_bytes: int


def export(run: Path, out: Path, bits: int | None, onnx: bool) -> Exported:
    """`out` appears only once its scores have been checked."""
    run_files.read_manifest(run)
    if onnx:
        from recloom.job import onnx_graph

        onnx_graph.require_packages()
    saved, rows = load_model(run), read_sample(run)
    out = out.resolve()
    scratch = out.with_name(f".{out.name}.{secrets.token_hex(4)}.partial")
    scratch.mkdir(parents=True)
    try:
        _write(run, saved, scratch, bits)
        bundle, spreads = load_model(scratch), np.array(saved.encoder.scales)[:, 1]
        before, after = (Scorer._of(model)._scores(rows) for model in (saved, bundle))
        difference, onnx_difference = float(np.abs((after - before) / spreads).max()), None
        _require("The bundle", difference, np.inf if bits else _EXACT)
        if onnx:
            onnx_graph.write(bundle, scratch / run_files.ONNX)
            served = onnx_graph.scores(scratch / run_files.ONNX, rows)
            onnx_difference = float(np.abs((served - after) / spreads).max())
            _require("The ONNX graph", onnx_difference, _ONNX_TOLERANCE)
        scratch.replace(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    was, now = (_headlines(saved.config, scores, rows) for scores in (before, after))
    sizes = ((folder / run_files.WEIGHTS).stat().st_size for folder in (run, out))
    metrics = {name: (was[name], now[name]) for name in was}
    return Exported(len(rows), difference, onnx_difference, metrics, *sizes)


def _write(run: Path, saved: SavedModel, folder: Path, bits: int | None) -> None:
    for name in Encoder.FILES:
        shutil.copyfile(run / name, folder / name)
    data = saved.config.data.model_copy(update={"train": [], "valid": []})
    config = saved.config.model_copy(update={"data": data})
    write_text(folder / run_files.CONFIG, config_text(config, sections=_SECTIONS))
    try:
        model = quantize(saved.model, bits) if bits else saved.model
    except ValueError as error:
        raise UserError(str(error)) from None
    tensor_file.write(folder / run_files.WEIGHTS, model.state_dict(), {})
    manifest = {
        "format": run_files.BUNDLE_FORMAT,
        "recloom": __version__,
        "columns": saved.columns,
        "headerless": saved.headerless,
        "bits": bits,
    }
    write_text(folder / run_files.BUNDLE, json.dumps(manifest, indent=2) + "\n")


def _require(what: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise UserError(
            f"{what} scores differently from the run, by up to {difference:.2g}, so nothing was "
            "written. If the model is your own, check that it is not random in eval mode, and "
            "keeps all its state in parameters and buffers."
        )


def _headlines(config: Config, scores: NDArray[np.float64], rows: Rows) -> dict[str, float]:
    names = config.data.labels
    metrics = MetricSet(
        [Task(name, [run_files.HEADLINES[config.labels[name].kind]]) for name in names]
    )
    predictions, labels = (
        dict(zip(names, torch.tensor(values).unbind(1), strict=True))
        for values in (scores, rows.labels)
    )
    metrics.update(predictions, labels, torch.tensor(rows.weights.prod(1)))
    return dict(metrics.compute())
