"""Starting a job from Python."""

import os
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch

from recloom.data.formats.objects import table_of
from recloom.errors import UserError
from recloom.job import launch, training
from recloom.job.config import Config
from recloom.job.continuing import job_config
from recloom.job.inputs import Inputs, open_inputs
from recloom.job.out_paths import check_run_folder
from recloom.job.scorer import Scorer
from recloom.sharding import Plan


def fit(
    data: Any,
    labels: str | Sequence[str],
    out: str | os.PathLike[str],
    *,
    valid: Any = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> Scorer:
    """Do what `recloom train` does, in this process, and return the best model.

        scorer = fit(frame, "click", "runs/first", settings={"model.name": "deepfm"})

    Args:
        data: What `Scorer.score` takes; or a file, folder or pattern, or a list of those.
        labels: The column or columns to predict.
        out: The run folder to create.
        valid: Like `data`. With none, rows are held out.
        settings: Values by the keys that `--set` takes.
        resume: Go on from the newest checkpoint in `out`.
    """
    folder = Path(out)
    check_run_folder(folder, resume)
    with tempfile.TemporaryDirectory(prefix="recloom-") as scratch:
        flags = {
            **(settings or {}),
            "data.train": _as_files(data, Path(scratch, "data")),
            "data.valid": None if valid is None else _as_files(valid, Path(scratch, "valid")),
            "data.labels": [labels] if isinstance(labels, str) else list(labels),
        }
        config = job_config(folder, resume, None, (), flags)
        place = launch.find_place(config.sharding.workers)
        if place.ranks > 1:
            raise UserError("fit() trains in one process. For several, use `recloom train`.")
        threads = torch.get_num_threads()
        try:
            with torch.random.fork_rng(devices=[]):
                training.train(config, folder, resume, place, _Frontend(config))
        except UserError as error:
            raise UserError(str(error).replace(scratch + os.sep, "")) from None
        finally:
            torch.set_num_threads(threads)
    return Scorer(folder)


def _as_files(data: Any, scratch: Path) -> list[str]:
    entries = data if isinstance(data, list | tuple) else [data]
    if entries and all(isinstance(entry, str | os.PathLike) for entry in entries):
        return [os.fspath(entry) for entry in entries]
    if not (table := table_of(data)).num_rows:
        raise UserError(f"`{scratch.name}` has no rows. Give it some.")
    pq.write_table(table, scratch)
    return [str(scratch)]


class _Frontend:
    def __init__(self, config: Config) -> None:
        self._config = config

    @cached_property
    def inputs(self) -> Inputs:
        inputs = open_inputs(self._config)
        for name, reason in inputs.reasons.items():
            column = inputs.config.columns.get(name)
            if column is None or column.role == "ignored":
                self.note(f"{'Left out' if column else 'Label'} {name!r}: {reason}.")
        return inputs

    def note(self, text: str) -> None:
        print(text, file=sys.stderr)

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=1)

    def on_planned(self, plan: Plan) -> None:
        """One process has no plan."""
