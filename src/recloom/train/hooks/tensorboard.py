"""The run's numbers for TensorBoard."""

import os
from pathlib import Path
from typing import Any

from recloom._io.files import naming
from recloom.errors import UserError
from recloom.train.hooks.records import Records
from recloom.train.run import Run


class TensorBoard(Records):
    """Writes what `History` does, as scalars under "step/", "train/" and "valid/"."""

    def __init__(self, folder: str | os.PathLike[str], *, every: int = 100) -> None:
        super().__init__(every)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError(
                "This needs the 'tensorboard' extra. Run: pip install tensorboard"
            ) from None
        self._kind, self._folder = SummaryWriter, Path(folder).absolute()
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        # TensorBoard then hides the points that came after the checkpoint.
        self._writer = self._kind(str(self._folder), purge_step=run.step + 1)

    def _write(self, run: Run, kind: str, values: dict[str, float]) -> None:
        with naming(self._folder):
            for name, value in values.items():
                self._writer.add_scalar(f"{kind}/{name}", value, run.step)
            self._writer.flush()

    def on_end(self, run: Run) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def on_exception(self, run: Run) -> None:
        self.on_end(run)
