"""Every choice that a job makes."""

from typing import Annotated, Literal

from pydantic import Field

from recloom.data.settings import Column, DataSettings, Section

CONFIG_VERSION = 1

Count = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(gt=0)]
Decay = Annotated[float, Field(ge=0)]


class ModelSettings(Section):
    name: Literal["dcn", "dlrm"] = "dcn"
    """dcn (DCN-v2) or dlrm."""
    dim: Count = 16
    """The width of every embedding."""
    hidden: list[Count] = Field(default=[128, 64])
    """The widths of the main MLP."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """The share of embedding values and MLP units dropped in training."""
    cross_layers: Annotated[int, Field(ge=0)] = 2
    """dcn: how many cross layers."""
    cross_rank: Count = 64
    """dcn: their inner width."""
    bottom: list[Count] = Field(default=[64])
    """dlrm: the widths of the MLP that reads the numbers."""
    list_pooling: Literal["mean", "sum"] = "mean"
    """How a list's embeddings combine: mean or sum."""
    init_scale: Rate = 0.01
    """Embeddings start uniform between plus and minus this."""
    table_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """How embeddings are stored: float32, bfloat16 or float16."""


class TrainingSettings(Section):
    epochs: Count = 30
    """The most passes over the training rows."""
    patience: Count = 2
    """Stop after this many epochs without a lower validation loss."""
    batch_size: Count | Literal["auto"] = "auto"
    """Rows per step; auto grows with the data, from 32 to 4096."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the held-out rows, the initial weights and the order."""
    lr: Rate = 0.001
    """The learning rate of AdamW, which trains all but the embeddings."""
    weight_decay: Decay = 0.0
    """AdamW's decay."""
    sparse_optimizer: Literal[
        "RowwiseAdagrad",
        "Adagrad",
        "SGD",
        "Adam",
        "PartialRowwiseAdam",
        "LAMB",
        "PartialRowwiseLAMB",
        "LARS",
    ] = "RowwiseAdagrad"
    """The optimizer of the embeddings, from recloom.embedding."""
    sparse_lr: Rate = 0.05
    """Its learning rate."""
    sparse_weight_decay: Decay = 0.0
    """Its decay, applied to the rows that a batch reads."""


class MetricsSettings(Section):
    extra: list[str] = Field(default=[])
    """Metrics to report beside auc, logloss, ne and calibration, such as "auprc"."""
    mode: Literal["fused_tasks_and_states", "fused_tasks", "unfused"] = "fused_tasks_and_states"
    """fused_tasks_and_states, fused_tasks or unfused; the values are the same."""


class Config(Section):
    version: Literal[1] = 1
    data: DataSettings = DataSettings()
    columns: dict[str, Column] = Field(default={})
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    metrics: MetricsSettings = MetricsSettings()
