"""Loading a trained model, from a run folder or a bundle."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recloom._torch import tensor_file
from recloom.artifact.manifest import reading
from recloom.artifact.stored import StoredModel
from recloom.data.chunk import Chunk
from recloom.embedding import quantize
from recloom.features.rows import Rows, Targets
from recloom.job.batches import SCORING_BATCH, Loader
from recloom.job.config.continuing import scoring_config
from recloom.job.forward import outputs_of
from recloom.job.model import build_model
from recloom.tasks.objective import Objective


def read_weights(stored: StoredModel) -> dict[str, torch.Tensor]:
    with reading(stored.folder):
        return tensor_file.read(stored.weights_file())[0]


class SavedModel:
    """A model with its encoder. It counts the ids that it encodes, and threads may share it.

    `assignments` and `flags` say how the rows to be scored are written, where that differs.
    """

    def __init__(
        self, folder: Path, assignments: Sequence[str] = (), flags: Mapping[str, Any] | None = None
    ) -> None:
        self.stored = StoredModel(folder)
        weights = read_weights(self.stored)
        self.config = config = scoring_config(self.stored, assignments, flags or {})
        self.encoder = self.stored.encoder(config.columns, config.data)
        with reading(folder):
            if len(self.encoder.scales) != len(config.labels):
                raise ValueError("its labels are not those that it was trained on")
            with torch.random.fork_rng(devices=[]):  # Building a model draws random numbers.
                model = build_model(config.model, config.columns, self.encoder.shape)
            if self.stored.bits:
                model = quantize(model, self.stored.bits)
            model.load_state_dict(weights)
        self.model, self.objective = model.eval(), Objective(config.tasks, self.encoder.scales)
        self._lock = threading.Lock()
        self._ids: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()

    def encode(self, chunk: Chunk, targets: Targets | None = None) -> Rows:
        rows = self.encoder.encode(chunk, targets)
        counts = self.encoder.count_unseen(rows)
        with self._lock:
            for column, (ids, unseen) in counts.items():
                self._ids[column] += ids
                self._unseen[column] += unseen
        return rows

    def batches(self, rows: Rows) -> Loader:
        return Loader(rows, self.encoder.shape, SCORING_BATCH)

    def scores(self, rows: Rows) -> NDArray[np.float64]:
        tasks = len(self.objective.labels)
        with torch.no_grad():
            outputs = [outputs_of(self.model, batch, tasks) for batch in self.batches(rows)]
        return self.objective.scores(torch.cat(outputs)).numpy()

    def unseen(self) -> dict[str, float]:
        """Give, by column, the share of the ids so far that have no row of their own."""
        with self._lock:
            read = [column for column in self.config.columns if self._ids[column]]
            return {column: self._unseen[column] / self._ids[column] for column in read}

    def unfamiliar(self) -> dict[str, float]:
        """Give the columns in which nearly every id so far was unknown, and that share.

        It usually means that the ids are spelt differently than they were in training.
        """
        shape = self.encoder.shape
        return {
            name: share
            for name, share in self.unseen().items()
            if self._ids[name] >= 20 and share > 0.9 and shape.table_rows[shape.features[name]] > 1
        }
