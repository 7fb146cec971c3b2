"""The run's numbers as JSON Lines."""

import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

from recloom._io.files import naming
from recloom.train.hooks.records import Records
from recloom.train.run import Run


@dataclass
class _State:
    size: int | None = None  # of the file, in bytes


class History(Records):
    """Appends a JSON object to a file every so many steps, and at the end of each phase.

    A resume first drops the lines that came after its checkpoint, so none appears twice.
    """

    def __init__(self, path: str | os.PathLike[str], *, every: int = 100) -> None:
        super().__init__(every)
        self._path = Path(path)
        self.state: _State = _State()

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        run.claim(self._path, early=True)
        with self._path.open("ab+") as file:
            file.seek(0)
            kept = file.read(self.state.size) if run.resumed else b""
            self.state.size = file.truncate(kept.rfind(b"\n") + 1)

    def _write(self, run: Run, kind: str, values: dict[str, float]) -> None:
        record = {
            "kind": kind,
            "epoch": run.epoch,
            "step": run.step,
            "time": round(time.time(), 3),
            "values": {name: x if math.isfinite(x) else None for name, x in values.items()},
        }
        with naming(self._path), self._path.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
            self.state.size = file.tell()
