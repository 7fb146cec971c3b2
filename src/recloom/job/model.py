"""Building a config's model."""

import re
from typing import Any

import torch
from torch import nn

from recloom import models
from recloom.data.encoder import Shape
from recloom.embedding import EmbeddingCollection, Table
from recloom.errors import UserError
from recloom.job.config import MODEL_TITLES, Config
from recloom.job.importing import built, users_class

_DEEP = ("hidden", "dropout")
# Each one's class, and the settings that it takes.
_MODELS: dict[str, tuple[type[nn.Module], tuple[str, ...]]] = {
    "lr": (models.LogisticRegression, ()),
    "deepfm": (models.DeepFM, _DEEP),
    "dlrm": (models.DLRM, (*_DEEP, "bottom")),
    "dcn": (models.DCNv2, (*_DEEP, "cross_layers", "cross_rank")),
    "din": (models.DIN, (*_DEEP, "history_length")),
    "shared-bottom": (models.SharedBottom, _DEEP),
    "mmoe": (models.MMoE, (*_DEEP, "experts")),
    "ple": (models.PLE, (*_DEEP, "experts", "levels")),
}


def table_name(number: int, column: str) -> str:
    """A column's name may be anything; a table's becomes a key of the saved weights."""
    return f"{number}_{re.sub(r'[^A-Za-z0-9]+', '_', column)}"


def table_names(shape: Shape) -> dict[str, str]:
    return {table: table_name(number, table) for number, table in enumerate(shape.table_rows)}


def table_dim(config: Config) -> int:
    return len(config.data.labels) if config.model.name == "lr" else config.model.dim


def model_class(config: Config) -> type[nn.Module]:
    name = config.model.name
    return _MODELS[name][0] if name in MODEL_TITLES else users_class(name, nn.Module, "model.name")


def build_model(config: Config, shape: Shape) -> nn.Module:
    settings, names = config.model, table_names(shape)
    listed = {shape.features[name] for name in shape.lists}
    embeddings = EmbeddingCollection(
        [
            Table(
                names[table],
                rows,
                table_dim(config),
                settings.list_pooling if table in listed else "sum",
                dtype=getattr(torch, settings.table_dtype),
                init_scale=settings.init_scale,
            )
            for table, rows in shape.table_rows.items()
        ],
        {feature: names[table] for feature, table in shape.features.items()},
        index_dtype=getattr(torch, config.data.index_dtype),
        offset_dtype=getattr(torch, config.data.offset_dtype),
    )
    keys = _MODELS[settings.name][1] if settings.name in _MODELS else ()
    args: dict[str, Any] = {key: getattr(settings, key) for key in keys}
    if settings.name == "din":
        args["histories"] = histories(config)
    where, sizes = f"model {settings.name!r}", (shape.numbers, len(config.data.labels))
    model = built(model_class(config), where, embeddings, *sizes, args=args | settings.args)
    if not any(module is embeddings for module in model.modules()):
        raise UserError(f"{where} must keep its first argument: add self.embeddings = embeddings.")
    return model


def histories(config: Config) -> dict[str, str]:
    columns = config.columns
    pairs = {
        name: column.table
        for name, column in columns.items()
        if column.role == "list" and column.table and columns[column.table].role == "id"
    }
    if not pairs:
        raise UserError(
            "DIN needs a list of earlier ids that shares the candidate's table. Name the two "
            "columns, as in --set columns.history.table=item_id, or choose another --model."
        )
    return pairs
