"""Keeping the best weights."""

import os
import warnings
from pathlib import Path

import torch

from recloom._torch import tensor_file
from recloom.profiler import annotate
from recloom.train.hooks.best import Best, Mode, TracksBest
from recloom.train.run import Run
from recloom.train.storage.weights import save_weights


class BestWeights(TracksBest):
    """Saves the model's weights as safetensors whenever validation gives the best `metric` yet.

    The file is replaced in one move, so it always holds a whole model. `state` has the `epoch`,
    `step` and `metrics` of that model.
    """

    def __init__(
        self, path: str | os.PathLike[str], metric: str = "loss", *, mode: Mode = "min"
    ) -> None:
        super().__init__(metric, mode)
        self._path = Path(path)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        run.claim(self._path)
        for name, value in run.model.state_dict().items():
            if not isinstance(value, torch.Tensor):
                raise TypeError(
                    f"BestWeights saves only tensors, and the model's {name!r} is not one. Have "
                    "get_extra_state return a tensor."
                )
        if self.state.epoch and not run.process_group.on_first(self._is_whole):
            self.state = Best()

    def _is_whole(self) -> bool:
        try:
            tensor_file.read(self._path)
        except (FileNotFoundError, tensor_file.DamagedFileError):
            warnings.warn(
                f"{self._path}, the best weights so far, is missing or damaged. The weights of "
                "the next validation will take its place.",
                stacklevel=1,
            )
            return False
        return True

    @annotate("recloom.checkpoint_best")
    def _on_best(self, run: Run) -> None:
        save_weights(run._setup.outer, self._path)
