"""Building a config's model and optimizers, and the loss that trains them."""

import re

import torch
from torch import nn
from torch.nn import functional

from recloom.data.encoder import Shape
from recloom.data.rows import Batch
from recloom.embedding import EmbeddingCollection, Table
from recloom.errors import UserError
from recloom.job.config import Config
from recloom.models import DLRM, DCNv2
from recloom.train import StepResult

SCORING_BATCH = 4096
DIVERGED = (
    "The model's output or gradient is no longer finite: training diverged. Lower training.lr and "
    "training.sparse_lr."
)

RankingModel = DCNv2 | DLRM


def table_name(number: int, column: str) -> str:
    """A column's name may be anything; a table's becomes a key of the saved weights."""
    return f"{number}_{re.sub(r'[^A-Za-z0-9]+', '_', column)}"


def table_names(shape: Shape) -> dict[str, str]:
    return {column: table_name(number, column) for number, column in enumerate(shape.table_rows)}


def build_model(config: Config, shape: Shape) -> RankingModel:
    settings, names, tables = config.model, table_names(shape), {}
    for column, rows in shape.table_rows.items():
        tables[column] = Table(
            names[column],
            rows,
            settings.dim,
            settings.list_pooling if column in shape.lists else "sum",
            dtype=getattr(torch, settings.table_dtype),
            init_scale=settings.init_scale,
        )
    embeddings = EmbeddingCollection(
        tables.values(),
        names,
        index_dtype=getattr(torch, config.data.index_dtype),
        offset_dtype=getattr(torch, config.data.offset_dtype),
    )
    sizes = embeddings, shape.numbers, len(config.data.labels)
    if settings.name == "dlrm":
        return DLRM(
            *sizes, bottom=settings.bottom, hidden=settings.hidden, dropout=settings.dropout
        )
    return DCNv2(
        *sizes,
        hidden=settings.hidden,
        cross_layers=settings.cross_layers,
        cross_rank=settings.cross_rank,
        dropout=settings.dropout,
    )


class Objective:
    """The tasks of a job: their loss, and what their metrics are given."""

    def __init__(self, labels: list[str]) -> None:
        self._labels = labels

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        """The mean log loss over rows and tasks. A missing label adds nothing to it."""
        logits = model(batch.dense, batch.sparse).float()
        present = ~batch.labels.isnan()
        loss = functional.binary_cross_entropy_with_logits(
            logits, batch.labels.nan_to_num(), present.float()
        )
        # Validation has no guard. Training's comes after the metrics, which on a CPU raise at once.
        if (loss.is_cpu or not model.training) and len(logits) and not loss.isfinite():
            raise UserError(DIVERGED)
        # In float32, every logit above 17 would become exactly 1.
        scores = logits.detach().double().sigmoid()
        return StepResult(loss, self._by_task(scores), self._by_task(batch.labels), len(logits))

    def _by_task(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(self._labels, values.unbind(1), strict=True))
