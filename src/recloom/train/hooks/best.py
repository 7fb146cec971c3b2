"""Following the best validation so far, to stop after it or to keep its weights."""

import math
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from recloom._torch import tensor_file
from recloom.errors import suggest, whole_number
from recloom.profiler import annotate
from recloom.train.hook import Hook
from recloom.train.run import Run
from recloom.train.storage.weights import write_weights

Mode = Literal["min", "max"]


@dataclass
class Best:
    """The best validation so far. It has no metrics until there is one. Epoch 0 is the start."""

    epoch: int = 0
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    validations_since: int = 0


class TracksBest(Hook):
    """The base of the hooks that follow one validation metric. NaN is never the best."""

    state: Best

    def __init__(self, metric: str, mode: Mode) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}.")
        self._metric, self._sign = metric, 1 if mode == "min" else -1
        self.state = Best()

    def on_start(self, run: Run) -> None:
        if not run.validates:
            raise ValueError(f"{type(self).__name__} needs validation batches: fit(train, valid).")
        if not run.resumed:
            self.state = Best()

    def on_phase_end(self, run: Run) -> None:
        if run.phase != "valid":
            return
        if self._metric not in run.metrics:
            raise ValueError(
                f"{type(self).__name__} follows {self._metric!r}, which validation does not give. "
                + suggest(self._metric, run.metrics)
            )
        best = self.state.metrics.get(self._metric, self._sign * math.inf)
        if self._sign * run.metrics[self._metric] < self._sign * best:
            self._on_best(run)
            self.state = Best(run.epoch, run.step, dict(run.metrics))
        else:
            self.state.validations_since += 1

    def _on_best(self, run: Run) -> None:
        """This is called when a validation improves on all before it."""


class EarlyStopping(TracksBest):
    """Stops after `patience` validations in a row that do not improve on the best `metric`."""

    def __init__(self, metric: str = "loss", *, mode: Mode = "min", patience: int = 2) -> None:
        super().__init__(metric, mode)
        self._patience = whole_number("patience", patience)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._decide(run)

    def on_phase_end(self, run: Run) -> None:
        super().on_phase_end(run)
        self._decide(run)

    def _decide(self, run: Run) -> None:
        if self.state.validations_since >= self._patience:
            run.stop(resumable=True)  # a resume decides again, perhaps with more patience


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
        if self.state.metrics and not run.process_group.on_first(self._is_whole):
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
        write_weights(run.model, self._path, run.process_group)
