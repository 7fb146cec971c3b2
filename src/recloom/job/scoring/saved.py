"""Loading a trained model, from a run folder or a bundle."""

import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from recloom._torch import tensor_file
from recloom.artifact.manifest import damaged_error, reading
from recloom.artifact.mirror import local_copy
from recloom.artifact.stored import StoredModel
from recloom.data.chunk import Chunk
from recloom.embedding import quantize
from recloom.embedding.kernels.interface import quantized_row_bytes
from recloom.embedding.store.base import unallocated
from recloom.errors import UserError
from recloom.features.encoder import Shape
from recloom.features.rows import Rows, Targets
from recloom.job import trust
from recloom.job.batches import SCORING_BATCH, Loader
from recloom.job.config.continuing import scoring_config
from recloom.job.config.stages import ScoringConfig
from recloom.job.forward import outputs_of
from recloom.job.model import build_model, dense_shapes, table_dim, table_names
from recloom.models.catalog import MODELS
from recloom.tasks.objective import Objective


class _Process:
    """The lock is here so that a model can be pickled, and so that a fork cannot leave it held."""

    lock, has_model = threading.Lock(), False

    @classmethod
    def after_fork(cls) -> None:
        cls.lock = threading.Lock()
        if cls.has_model:
            # A child has none of its parent's OpenMP threads, and would wait for them for ever.
            torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Process.after_fork)


def read_weights(stored: StoredModel) -> dict[str, torch.Tensor]:
    with reading(stored.folder):
        return tensor_file.read(stored.weights_file())[0]


class SavedModel:
    """A model with its encoder. It counts the ids that it encodes, and threads may share it.

    Args:
        assignments, flags: How the rows to be scored are written, where that differs.
        trust_code: Whether the model's module may lie inside the folder.
        announce: Whether to say that a user's module is imported.
    """

    def __init__(
        self,
        place: str | Path,
        assignments: Sequence[str] = (),
        flags: Mapping[str, Any] | None = None,
        *,
        trust_code: bool = False,
        announce: bool = True,
    ) -> None:
        _Process.has_model = True
        self.stored = StoredModel(folder := local_copy(place))
        weights = read_weights(self.stored)
        self.config = config = scoring_config(self.stored, assignments, flags or {})
        self.encoder = self.stored.encoder(config.columns, config.data)
        _check_shapes(self.stored, config, self.encoder.shape, weights)
        if config.model.name in MODELS:
            with reading(folder):
                self.model = self._built(weights)
        else:
            trust.announce(folder, [config.model.name] * announce)
            with trust.importing_for(folder, trust_code), _blaming(config.model.name):
                self.model = self._built(weights)
        self.objective = Objective(config.tasks, self.encoder.scales)
        self._ids: Counter[str] = Counter()
        self._unseen: Counter[str] = Counter()

    def _built(self, weights: Mapping[str, torch.Tensor]) -> nn.Module:
        config, bits = self.config, self.stored.bits
        # Building a model draws random numbers. Tables that will be quantized need no floats.
        with torch.random.fork_rng(devices=[]), unallocated() if bits else nullcontext():
            model = build_model(config.model, config.columns, self.encoder.shape)
        model = quantize(model, bits) if bits else model
        model.load_state_dict(weights)
        return model.eval()

    def encode(self, chunk: Chunk, targets: Targets | None = None) -> Rows:
        rows = self.encoder.encode(chunk, targets)
        counts = self.encoder.count_unseen(rows)
        with _Process.lock:
            for column, (ids, unseen) in counts.items():
                self._ids[column] += ids
                self._unseen[column] += unseen
        return rows

    def batches(self, rows: Rows) -> Loader:
        return Loader(rows, self.encoder.shape, SCORING_BATCH)

    def outputs(self, rows: Rows) -> torch.Tensor:
        _Process.has_model = True  # It may have come here by pickle.
        tasks = len(self.objective.labels)
        with torch.no_grad():
            return torch.cat([outputs_of(self.model, batch, tasks) for batch in self.batches(rows)])

    def scores(self, rows: Rows) -> NDArray[np.float64]:
        return self.objective.scores(self.outputs(rows)).numpy()

    def unseen(self) -> dict[str, float]:
        """Give, by column, the share of the ids so far that have no row of their own."""
        with _Process.lock:
            read = [column for column in self.config.columns if self._ids[column]]
            return {column: self._unseen[column] / self._ids[column] for column in read}

    def unfamiliar(self) -> dict[str, float]:
        """Give the columns in which nearly every id so far was unknown, and that share.

        Unless validation had a like share, the ids are probably spelt otherwise than in training.
        """
        shape, usual = self.encoder.shape, self.stored.manifest.unseen
        return {
            name: share
            for name, share in self.unseen().items()
            if self._ids[name] >= 20
            and share > max(0.9, usual.get(name, 0) + 0.2)
            and shape.table_rows[shape.features[name]] > 1
        }


def _check_shapes(
    stored: StoredModel, config: ScoringConfig, shape: Shape, weights: Mapping[str, torch.Tensor]
) -> None:
    """The settings decide how much is allocated, so they must be borne out by the weights."""
    if len(shape.scales) != len(config.labels) or stored.bits not in (None, 4, 8):
        raise damaged_error(stored.folder, "its labels or bits are not those of its weights")
    dim = table_dim(config.model, shape)
    width = quantized_row_bytes(dim, stored.bits) if stored.bits else dim
    names = table_names(shape)
    wanted = {f"operator.{names[x]}.weight": (rows, width) for x, rows in shape.table_rows.items()}
    # A model may keep its embeddings under any name, so tables go by the end of their keys.
    found = {
        end if (end := ".".join(key.split(".")[-3:])) in wanted else key: tuple(weight.shape)
        for key, weight in weights.items()
    }
    if not wanted.items() <= found.items():
        raise damaged_error(stored.folder, "its tables do not have the shapes that it states")
    dense = dense_shapes(config.model, config.columns, shape)
    if dense is None:
        return
    # An empty buffer takes the size of what is stored, as a forest's do.
    learnt = {key: found[key] for key, size in dense.items() if size == (0,) and key in found}
    if dense | learnt | wanted != found:
        raise damaged_error(stored.folder, "its layers do not have the shapes that it states")


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """The files have been checked, so what goes wrong now is the doing of the user's class."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "allocate memory" in str(error):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise UserError(
            f"Your model {name!r} could not be built and given its weights ({cause}). Check that "
            "its code is as it was in training."
        ) from error
