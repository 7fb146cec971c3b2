"""The scores that a stream's rows got before they were learnt: their metrics, and their file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from recloom._io.files import atomic
from recloom.job.batches import Batch
from recloom.job.config.stages import StoredConfig
from recloom.job.metrics import JobMetrics, keeps_rows, wanted_metrics
from recloom.tasks.objective import Objective


class Scores:
    """A part of the file is hidden until the checkpoint that covers it has been saved."""

    def __init__(self, config: StoredConfig, objective: Objective, folder: Path) -> None:
        self._tasks, self._objective, self._folder = config.tasks, objective, folder
        wanted = wanted_metrics(config)
        bounded = {task: [x for x in own if not keeps_rows(x)] for task, own in wanted.items()}
        self._metrics = {
            "lifetime": JobMetrics({task: own for task, own in bounded.items() if own}),
            "window": JobMetrics(wanted, window=config.stream.window, lifetime=False),
        }
        self._batches: list[tuple[Any, ...]] = []
        self.rows = self.waiting = self._parts = 0

    def add(self, batch: Batch, outputs: torch.Tensor) -> None:
        self._batches.append(
            (outputs.cpu(), batch.labels, batch.weights, batch.groups, batch.places)
        )
        self.rows, self.waiting = self.rows + len(outputs), self.waiting + len(outputs)

    def _path(self, number: int, hidden: bool) -> Path:
        return self._folder / f"{'.' * hidden}part-{number:08}.parquet"

    def flush(self) -> None:
        if not self._batches:
            return
        *tensors, places = zip(*self._batches, strict=True)
        outputs, labels, weights, groups = (
            None if x[0] is None else torch.cat(x).cpu() for x in tensors
        )
        assert outputs is not None
        assert labels is not None
        scores = self._objective.scores(outputs)
        for metrics in self._metrics.values():
            own, known, logits = map(self._objective.by_label, (scores, labels, outputs))
            metrics.update(own, known, logits=logits, weights=weights, groups=groups)
        columns: dict[str, Any] = {"row": np.concatenate(places)}
        for kind, values in (("output", scores), ("target", labels)):
            names = (
                f"{x.column}_{kind}" + f"_{n}" * (x.outputs > 1)
                for x in self._tasks
                for n in range(x.outputs)
            )
            columns |= zip(names, values.T.contiguous().numpy(), strict=True)
        self._folder.mkdir(exist_ok=True)
        with atomic(self._path(self._parts, True)) as scratch, scratch.open("wb") as file:
            pq.write_table(pa.table(columns), file, use_dictionary=False)
        self._batches, self.waiting, self._parts = [], 0, self._parts + 1

    def commit(self) -> None:
        """Show the parts that the newest checkpoint covers, and remove any later ones."""
        for path in self._folder.glob(".*"):
            number = path.name.removeprefix(".part-").removesuffix(".parquet")
            if number.isdecimal() and int(number) < self._parts:
                path.rename(self._path(int(number), False))
            else:
                path.unlink()
        # A damaged checkpoint gives way to the one before it.
        for path in self._folder.glob("part-*.parquet"):
            if path.name >= self._path(self._parts, False).name:
                path.unlink()

    def metrics(self) -> dict[str, float]:
        return {key: x for own in self._metrics.values() for key, x in own.compute().items()}

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        own = {name: metrics.state_dict() for name, metrics in self._metrics.items()}
        return {"rows": self.rows, "parts": self._parts, **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows, self._parts = state["rows"], state["parts"]
        for name, metrics in self._metrics.items():
            metrics.load_state_dict(state[name])
