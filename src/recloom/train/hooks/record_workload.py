"""Recording the embedding lookups of training steps."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from recloom.train.hook import Hook
from recloom.train.run import Run

if TYPE_CHECKING:
    from recloom.workload import WorkloadRecorder


class RecordWorkload(Hook):
    """Writes a workload file at the end of the run, also when it fails or is interrupted.

    Validation is left out. Whatever goes wrong with the recording is only a warning. With
    several ranks, it records rank 0's lookups, and multiplies the batch size by their number.

    Args:
        path: The JSON file.
        module: Holds the operator to record, if the model has more than one.

    The other arguments are those of `recloom.workload.WorkloadRecorder`. They count the operator's
    calls in training, which are the batches unless the model calls it more than once for each.
    """

    order = -20  # so that it lets go before other hooks run the model, as PreciseBatchNorm does
    every_rank = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        module: nn.Module | None = None,
        *,
        start: int = 0,
        end: int | None = None,
        interval: int = 2000,
        burst: int = 16,
    ) -> None:
        from recloom.workload.recorder import check_timing  # loads pydantic, which few runs need

        check_timing(start, end, interval, burst)
        self._path, self._module = Path(path), module
        self._timing: dict[str, Any] = {
            "start": start,
            "end": end,
            "interval": interval,
            "burst": burst,
        }
        self._recorder: WorkloadRecorder | None = None
        self._saved: Mapping[str, Any] | None = None

    def on_start(self, run: Run) -> None:
        from recloom.workload.recorder import WorkloadRecorder, restore_recorder

        saved, self._saved, self._recorder = self._saved, None, None
        try:
            run.claim(self._path, early=True)
            module = run.model if self._module is None else self._module
            recorder = WorkloadRecorder(module, **self._timing)
            if saved is not None:
                restore_recorder(recorder, saved)
        except Exception as error:
            if isinstance(error, FileExistsError) and self._path.exists():
                raise  # as other hooks do, before any training has been spent
            warnings.warn(f"No workload will be recorded: {error}", stacklevel=1)
        else:
            # A resume goes on in the middle of a phase, with no on_phase_start.
            self._recorder = recorder.attach()

    def on_phase_start(self, run: Run) -> None:
        if self._recorder is not None and run.phase == "train":
            self._recorder.attach()
        elif self._recorder is not None:
            self._recorder.detach()

    def on_phase_end(self, run: Run) -> None:
        if self._recorder is not None:
            self._recorder.detach()

    def on_end(self, run: Run) -> None:
        if self._recorder is None:
            return
        self._recorder.detach()
        try:
            self._recorder.workload().scaled(batch=run.ranks).save(self._path)
        except Exception as error:
            warnings.warn(f"{self._path} was not written: {error}", stacklevel=1)

    def on_exception(self, run: Run) -> None:
        if self._recorder is not None:
            self._recorder.detach()
            if self._recorder.recorded:
                self.on_end(run)

    def state_dict(self) -> dict[str, Any]:
        from recloom.workload.recorder import recorder_state

        return {} if self._recorder is None else {"recorder": recorder_state(self._recorder)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = state.get("recorder")
