"""One process's part in a training job. PyTorch loads only once there is something to train."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from recloom.artifact.manifest import RunManifest
from recloom.artifact.run_folder import is_run
from recloom.job.config.stages import Config, StoredConfig
from recloom.job.training import launch
from recloom.job.training.inputs import Inputs, open_inputs
from recloom.job.training.listener import Listener


@dataclass(frozen=True)
class Outcome:
    config: StoredConfig
    epochs: int
    best_epoch: int
    metrics: Mapping[str, float]  # These are from the best validation.
    out_of_time: bool
    refitted: bool


class TrainingJob:
    """It is started here, and then trained by `session.train`."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        resume: bool,
        listener: Listener,
        trust_code: bool = False,
        config_file: Path | None = None,
    ) -> None:
        self.config_file = config_file
        self.config, self.folder, self.resume, self.listener = config, folder, resume, listener
        self.trust_code = trust_code
        self.place = launch.find_place(config.sharding.workers)

    @cached_property
    def inputs(self) -> Inputs:
        """Only rank 0 opens the files."""
        resumed = RunManifest.read(self.folder) if self.resume and is_run(self.folder) else None
        with self.listener.reading():
            inputs = open_inputs(self.config, resumed)
        self.listener.on_inputs(inputs)
        return inputs

    def open_early(self) -> None:
        """If no rank is waiting, a mistake in the files can show before anything is started."""
        if self.place.meeting is None:
            _ = self.inputs

    @contextmanager
    def started(self) -> Iterator[None]:
        """The workers that this process leads, if any, run for the length of the block."""
        with launch.with_workers(self.place) as self.place:
            yield
