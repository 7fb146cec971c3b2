"""Keeping the best weights."""

import os
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError
from safetensors.torch import save_model

from recloom._files import atomic
from recloom.train.hooks.best import TracksBest
from recloom.train.run import Run


class Checkpoint(TracksBest):
    """Saves the model's weights as safetensors whenever validation gives the best `metric` yet.

    The file is replaced in one move, so it always holds a whole model.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        metric: str = "loss",
        *,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        super().__init__(metric, mode)
        self._path = Path(path)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if self._path.exists():
            raise FileExistsError(
                f"{self._path} already exists. Choose another path, or remove it."
            )
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def _on_validation(self, run: Run, improved: bool) -> None:
        if not improved:
            return
        try:
            with atomic(self._path) as scratch:
                save_model(run.model, str(scratch))
        except SafetensorError as error:
            raise OSError(f"Cannot write {self._path}: {error}") from None
